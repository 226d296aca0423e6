"""The canonical names of PyTorch operators, for the similarity check and the `ops` label check.

Both checks resolve the aliases in `_ALIASES`. Each also merges a few distinct operators that the other
must keep apart. In every table, a key is a canonical name and its value lists the names that map to it,
in lower case and without underscores.
"""

import re
from functools import cache, lru_cache

_ALIASES = {
    "abs": "absolute",
    "acos": "arccos",
    "add": "+ plus",
    "affinegrid": "affinegridgenerator",
    "asin": "arcsin",
    "atan": "arctan",
    "atan2": "arctan2",
    "binarycrossentropy": "bce bceloss",
    "binarycrossentropywithlogits": "bcewithlogits bcewithlogitsloss",
    "bitwiseand": "& logicaland",
    "bitwisenot": "~ logicalnot",
    "bitwiseor": "| logicalor",
    "bitwisexor": "^ logicalxor",
    "cat": "concat concatenate",
    "clamp": "clip",
    "crossentropy": "crossentropyloss",
    "div": "/ divide truedivide",
    "eq": "==",
    "expand": "expandas broadcastto",
    "floordivide": "//",
    "fold": "col2im",
    "ge": ">= greaterequal",
    "gridsample": "gridsampler",
    "gt": "> greater",
    "interpolate": "upsample",
    "kldiv": "kldivloss",
    "le": "<= lessequal",
    "lt": "< less",
    "matmul": "@ mm bmm mv",
    "mul": "* multiply",
    "ne": "!= notequal",
    "neg": "negative",
    "pow": "**",
    "remainder": "% mod",
    "reshape": "view viewas reshapeas",
    "sigmoid": "expit",
    "silu": "swish",
    "split": "splitwithsizes",
    "sub": "- subtract",
    "transpose": "t mt swapaxes swapdims",
    "trunc": "fix",
    "unfold": "im2col",
}

# A dataflow graph has no sizes, so it cannot distinguish these from a reshape. The label check must: most
# programs dispatch a `view`, which would satisfy any `flatten` label.
_GRAPH_EQUIVALENTS = {
    "reshape": "flatten unflatten ravel",
    # The others are variants of an operator that a layer and a function name differently.
    "batchnorm": "syncbatchnorm",
    "channelshuffle": "nativechannelshuffle",
    "div": "truediv",
    "localresponsenorm": "crossmaplrn2d",
    "nllloss": "nllloss2d",
    "pad": "constantpadnd",
    "softmax": "softmax2d",
}

# A label names a family of related operators. A dataflow graph must distinguish the members, because they
# compute different results: `rsub` swaps its operands, and `max` reduces while `maximum` does not.
_LABEL_FAMILIES = {
    "batchnorm": "syncbatchnorm batchnormlegit batchnormlegitnotraining",
    "clamp": "clampmin clampmax",
    "eq": "equal",
    "interpolate": "upsamplebilinear upsamplenearest upsamplingbilinear upsamplingnearest",
    "localresponsenorm": "crossmaplrn",
    "matmul": "dot",
    "max": "amax maximum",
    "min": "amin minimum",
    "multiheadattention": "multiheadattentionforward",
    "norm": "vectornorm matrixnorm",
    "pad": "constantpad constantpadnd zeropad reflectionpad replicationpad circularpad",
    "pow": "power floatpower square",
    "scalartensor": "tensor",
    "split": "tensorsplit chunk",
    "sub": "rsub",
    # Verification records store these four operators under the `logical` names.
    "logicaland": "bitwiseand",
    "logicalnot": "bitwisenot",
    "logicalor": "bitwiseor",
    "logicalxor": "bitwisexor",
}

_AFFIX_PATTERN = re.compile(
    r"^(lazy|native|cudnn|linalg|special)(?=.)|(?<=.)(withindices|loss)$|(?<=sizes)copy$"
)
_RANK_SUFFIX_PATTERN = re.compile(r"(?<=[a-z]{3}):?([123]d)$")


def _invert_table(table: dict[str, str]) -> dict[str, str]:
    return {alias: canonical_name for canonical_name, aliases in table.items() for alias in aliases.split()}


_CANONICAL_NAME_BY_ALIAS = _invert_table(_ALIASES)
_GRAPH_OP_BY_NAME = _CANONICAL_NAME_BY_ALIAS | _invert_table(_GRAPH_EQUIVALENTS)
_LABEL_FAMILY_BY_NAME = _invert_table(_LABEL_FAMILIES)


@lru_cache(maxsize=4096)
def canonicalize_graph_op(name: str) -> str:
    """Return the dataflow graph operator for an unqualified function, method or layer name.

    For example, `true_divide` becomes `div` and `LazyConv2d` becomes `conv2d`.
    """
    normalized_name = name.replace("_", "").lower().removeprefix("lazy").removesuffix("withindices")
    return _GRAPH_OP_BY_NAME.get(normalized_name, normalized_name)


@cache
def canonicalize_op_label(name: str) -> str:
    """Return the operator family of a label, a Python operator symbol or an ATen operator name.

    A spatial rank is appended after a colon: `nn.LazyBatchNorm2d` becomes `batchnorm:2d`. The function is
    idempotent, so it also accepts the names in the `uses` field of a verification record.
    """
    normalized_name = _AFFIX_PATTERN.sub("", name.strip().rpartition(".")[2].replace("_", "").lower())
    rank_match = _RANK_SUFFIX_PATTERN.search(normalized_name)
    # Removing the rank can expose another affix.
    base_name = _AFFIX_PATTERN.sub("", _RANK_SUFFIX_PATTERN.sub("", normalized_name))
    canonical_name = _CANONICAL_NAME_BY_ALIAS.get(base_name, base_name)
    family = _LABEL_FAMILY_BY_NAME.get(canonical_name, canonical_name)
    return f"{family}:{rank_match[1]}" if rank_match else family
