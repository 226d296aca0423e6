"""Measure the recall, false positive rate and scaling of `kcur select --exclude`.

    python scripts/bench_exclude.py ops6k.parquet

Each evaluation set is an obfuscated sample of the source's rows. To check whether an excluded task does the
same computation as its match, both are run on the meta device without a sandbox. Use only trusted tasks.
"""

import argparse
import ast
import contextlib
import io
import json
import random
import tempfile
import time
import warnings
from functools import cache
from pathlib import Path

import obfuscate
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kernel_curriculum import select
from kernel_curriculum.sources.reader import read_source

# The keys seed the samples, so rewording one changes the results.
REWRITES_BY_STYLE = {
    "names, sizes, comments, imports": obfuscate.LEXICAL_REWRITES,
    "and temporaries, unused layers, methods": obfuscate.STATEMENT_REWRITES,
    "and keywords, inlining, a wrapper class": obfuscate.STRUCTURAL_REWRITES,
    "written-out and functional operators": [obfuscate.write_out_operators, *obfuscate.LEXICAL_REWRITES],
    "match, generators and other control flow": [obfuscate.add_control_flow, *obfuscate.LEXICAL_REWRITES],
}
# These only move or copy values, and torch selects among them by shape and memory layout.
_PASSTHROUGH_OPS = {"clone", "_to_copy", "_unsafe_view", "lift_fresh"}


class GraphHasher(TorchDispatchMode):
    """Assigns each tensor a hash of the ATen operators that produced it, ignoring non-tensor arguments."""

    def __init__(self):
        super().__init__()
        # Maps `id(tensor)` to `(tensor, hash)`. The reference prevents the id from being reused.
        self.entries = {}

    def get_hash(self, tensor):
        return self.entries.get(id(tensor), (None, 0))[1]

    def set_hash(self, tensor, graph_hash):
        self.entries[id(tensor)] = tensor, graph_hash

    def hash_recurrent_layer(self, layer, inputs, outputs):
        """Hash a recurrent layer as one operator, since its unrolled graph depends on the sequence length."""
        for index, tensor in enumerate(tree_leaves(outputs)):
            self.set_hash(tensor, hash((layer.mode, layer.bidirectional, index, self.get_hash(inputs[0]))))

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        name = operator.overloadpacket.__name__
        name = name if name in _PASSTHROUGH_OPS else name.rstrip("_")
        operand_hashes = [
            self.get_hash(leaf) for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)
        ]
        for index, tensor in enumerate(filter(torch.is_tensor, tree_leaves(result))):
            if operator.is_view or name in _PASSTHROUGH_OPS:
                self.set_hash(tensor, operand_hashes[0])
            else:
                self.set_hash(tensor, hash((name, index, *sorted(operand_hashes))))
        return result


@cache
def trace_program(code):
    """Return the graph hash of each output, or None if the program cannot run on the meta device."""
    namespace = {}
    with torch.device("meta"), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                exec(code, namespace)
                model = namespace["Model"](*namespace["get_init_inputs"]()).eval()
                inputs = namespace["get_inputs"]()
                if any(map(torch.nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
                    model(*inputs)  # Keeps the initialization of lazy weights out of the traced graph.
                with GraphHasher() as hasher:
                    for layer in model.modules():
                        if isinstance(layer, torch.nn.RNNBase):
                            layer.register_forward_hook(hasher.hash_recurrent_layer)
                    for leaf in tree_leaves(inputs):
                        hasher.set_hash(leaf, 1)
                    outputs = model(*inputs)
        except Exception:
            return None
    return [hasher.get_hash(leaf) for leaf in tree_leaves(outputs) if torch.is_tensor(leaf)]


def run_select(programs, evaluation_programs):
    """Return a mapping from each excluded program's index to its match's index, and the elapsed seconds."""
    with tempfile.TemporaryDirectory() as directory:
        train_path, test_path = Path(directory, "train.jsonl"), Path(directory, "test.jsonl")
        for path, codes in ((train_path, programs), (test_path, evaluation_programs)):
            path.write_text("".join(json.dumps({"code": code}) + "\n" for code in codes))
        start_time = time.perf_counter()
        result = select(
            train_path, "train", exclude=test_path, keep_duplicates=True, folder=Path(directory, "out")
        )
        matches = {int(item.task_id): int(item.match) for item in result.excluded if item.match is not None}
        return matches, time.perf_counter() - start_time


def measure_accuracy(programs, sample_size, seed_count):
    print(f"{'obfuscation':<42}{'recall':>16}{'false positives':>22}{'untraced':>11}")
    for style, rewrites in REWRITES_BY_STYLE.items():
        true_positive_count = false_positive_count = untraced_count = negative_count = 0
        # A program without such an operator would only measure the other rewrites.
        is_partial = rewrites[0] is obfuscate.write_out_operators
        indices = [index for index, code in enumerate(programs) if not is_partial or has_written_form(code)]
        for seed in range(seed_count):
            rng = random.Random(f"{style} {seed}")
            sample_indices = rng.sample(indices, sample_size)
            obfuscated = [
                obfuscate.obfuscate_program(programs[index], rewrites, rng) for index in sample_indices
            ]
            matches, _ = run_select(programs, obfuscated)
            true_positive_count += sum(index in matches for index in sample_indices)
            negative_count += len(programs) - len(matches)
            for index, match_index in matches.items():
                code, match_code = programs[index], programs[sample_indices[match_index]]
                if code == match_code:
                    continue
                graph, match_graph = trace_program(code), trace_program(match_code)
                if graph is None or match_graph is None:
                    untraced_count += 1
                    negative_count += 1
                elif graph != match_graph:
                    false_positive_count += 1
                    negative_count += 1
        recall = format_ratio(true_positive_count, sample_size * seed_count, ".1%")
        false_positive_rate = format_ratio(false_positive_count, negative_count, ".3%")
        print(f"{style:<42}{recall:>16}{false_positive_rate:>22}{untraced_count:>11}")


def has_written_form(code):
    tree = ast.parse(code)
    statement_count = len(tree.body)
    obfuscate.write_out_operators(tree, random.Random(0))
    return len(tree.body) > statement_count


def format_ratio(count, total, format_spec):
    return f"{count}/{total} {count / total:{format_spec}}"


def measure_scaling(programs, sample_size):
    print(f"\n{'tasks':>8}{'to exclude':>12}{'seconds':>8}")
    for copy_count, size_multiplier in ((1, 1), (2, 1), (4, 1), (1, 10), (4, 10)):
        # A comment makes each copy a distinct program, which prevents cache hits.
        copies = [f"{code}\n# {copy_index}" for copy_index in range(copy_count) for code in programs]
        sample = programs[: sample_size * size_multiplier]
        evaluation_programs = [f"{code}\n# {index}" for index, code in enumerate(sample, copy_count)]
        _, seconds = run_select(copies, evaluation_programs)
        print(f"{len(copies):>8}{len(evaluation_programs):>12}{seconds:>8.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", help="a source of trusted tasks")
    parser.add_argument("--size", type=int, default=300, help="the number of tasks in each evaluation set")
    parser.add_argument("--seeds", type=int, default=3, help="the number of evaluation sets per obfuscation")
    options = parser.parse_args()
    programs = [task.code for task in read_source(options.source).tasks]
    measure_scaling(programs, options.size)
    print()
    measure_accuracy(programs, options.size, options.seeds)


if __name__ == "__main__":
    main()
