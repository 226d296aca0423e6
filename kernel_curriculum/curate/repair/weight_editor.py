"""Writes a `WeightEdit` at the end of the model's constructor."""

import json
import keyword
import re
from collections.abc import Iterator

import libcst as cst

from ...findings.perturbations import WEIGHT_NOISE_BOUND
from .edits import WeightEdit, WeightInit
from .parsed_source import NotEditableError, ParsedSource, find_assignments, to_indented_block

_DEFAULT_CONSTRUCTOR = "def __init__(self, *args, **kwargs):\n    super().__init__(*args, **kwargs)\n"


def edit_weights(source: ParsedSource, edit: WeightEdit) -> dict[cst.CSTNode, cst.BaseStatement]:
    """Return the new version of the class whose constructor builds the model.

    Raises:
        NotEditableError: `Model` is not a class of the program.
    """
    model_class = _find_constructed_class(source)
    members = list(to_indented_block(model_class.body).body)
    if (constructor := _find_constructor(model_class)) is None:
        constructor = cst.ensure_type(cst.parse_statement(_DEFAULT_CONSTRUCTOR), cst.FunctionDef)
        members.append(constructor.with_changes(leading_lines=[cst.EmptyLine(indent=False)]))
        constructor = cst.ensure_type(members[-1], cst.FunctionDef)
    parameters = [*constructor.params.posonly_params, *constructor.params.params]
    if not parameters:
        raise NotEditableError("the constructor of Model has no self parameter")
    formatter = _StatementFormatter(source, parameters[0].name.value)
    new_statements = [cst.parse_statement(code) for code in formatter.iter_statements(edit)]

    block = to_indented_block(constructor.body)
    statements = list(block.body)
    match statements[-1]:
        case cst.SimpleStatementLine(body=[cst.Return()]):
            statements[-1:-1] = new_statements
        case _:
            statements += new_statements
    members[members.index(constructor)] = constructor.with_changes(body=block.with_changes(body=statements))
    return {
        model_class: model_class.with_changes(
            body=to_indented_block(model_class.body).with_changes(body=members)
        )
    }


def _find_constructed_class(source: ParsedSource) -> cst.ClassDef:
    """Return the class of the program from which `Model` gets its constructor, or else `Model` itself."""
    alias = find_assignments(source.module.body).get("Model")
    model_class = source.definitions.get(alias.value if isinstance(alias, cst.Name) else "Model")
    if not isinstance(model_class, cst.ClassDef):
        raise NotEditableError("Model is not a top-level class")
    ancestors = [model_class]
    while not _find_constructor(ancestors[-1]):
        base = source.definitions.get("".join(source.get_code(base.value) for base in ancestors[-1].bases))
        if not isinstance(base, cst.ClassDef) or base in ancestors:
            return model_class
        ancestors.append(base)
    return ancestors[-1]


def _find_constructor(definition: cst.ClassDef) -> cst.FunctionDef | None:
    methods = [node for node in definition.body.body if isinstance(node, cst.FunctionDef)]
    return next((method for method in reversed(methods) if method.name.value == "__init__"), None)


class _StatementFormatter:
    def __init__(self, source: ParsedSource, self_name: str) -> None:
        self._source, self._self_name = source, self_name
        self._code = source.module.code

    def iter_statements(self, edit: WeightEdit) -> Iterator[str]:
        yield from dict.fromkeys(filter(None, map(self._format_materialization, edit.inits)))
        # Assigning to `data` leaves a tensor from `get_init_inputs` unchanged for the next constructor.
        rand_like = self._source.format_name("torch.rand_like")
        parameter_loop = f"for parameter in {self._self_name}.parameters():\n"
        if edit.perturbs_vectors:
            yield (
                f"{parameter_loop}    if parameter.requires_grad and parameter.dim() == 1:\n"
                f"        parameter.data = parameter.data + {rand_like}(parameter) - {WEIGHT_NOISE_BOUND:g}\n"
            )
        if edit.perturbs_statistics:
            yield (
                f"for name, buffer in {self._self_name}.named_buffers():\n"
                '    if "running_" in name:\n'
                f"        buffer.data = buffer + {rand_like}(buffer) - {WEIGHT_NOISE_BOUND:g}\n"
            )
        if edit.matrix_scale != 1:
            yield (
                f"{parameter_loop}    if parameter.requires_grad and parameter.dim() > 1:\n"
                f"        parameter.data = {edit.matrix_scale:g} * parameter.data\n"
            )
        uniform = self._source.format_name("torch.nn.init.uniform_")
        for init in edit.inits:
            low, high = init.interval
            yield f"{uniform}({self._format_access(init.name)}, {low:g}, {high:g})"

    def _format_materialization(self, init: WeightInit) -> str | None:
        """Return the call that creates a lazy module's weights, or None if the weight's module is not lazy.

        Weights that the first forward pass sampled would not follow from the seed of the constructor.
        """
        if not (init.input_shape and f"lazy{init.operator.replace('_', '')}" in self._code.lower()):
            return None
        module = self._format_access(init.name.rpartition(".")[0])
        sizes = [1] * len(init.input_shape)
        feature_dimension = -1 if init.operator == "linear" else 1
        sizes[feature_dimension] = init.input_shape[feature_dimension]
        return f"{module}.initialize_parameters({self._source.format_name('torch.empty')}{tuple(sizes)})"

    def _format_access(self, name: str) -> str:
        """Return the expression for a submodule or weight, such as `self.layers[0].bias`."""
        code = self._self_name
        # A number is an index, unless the program also names its modules.
        has_named_children = re.search(r"ModuleDict|ParameterDict|OrderedDict|add_module|setattr", self._code)
        for part in filter(None, name.split(".")):
            if part.isidentifier() and not keyword.iskeyword(part):
                code += f".{part}"
            elif part.isdecimal() and not has_named_children:
                code += f"[{part}]"
            else:
                code = f"getattr({code}, {json.dumps(part, ensure_ascii=False)})"
        return code
