"""Shrinks a task until a CPU can grade it in seconds.

Every integer literal outside the task's classes is halved until it is at most a limit. The limit is the
largest power of two at which the task still runs and creates at most `MAX_ELEMENT_COUNT` tensor elements.
"""

import ast
import functools

import torch

from ..check_mutants import suppress_program_errors
from ..plain_mutation import CallHook, PlainTask, list_tensors

MAX_ELEMENT_COUNT = 2**20
LIMITS = [2**exponent for exponent in range(3, 14)]


class _LiteralHalver(ast.NodeTransformer):
    def __init__(self, limit):
        self.limit = limit

    def visit_ClassDef(self, node):
        return node

    def visit_Constant(self, node):
        while type(node.value) is int and node.value > self.limit:
            node.value //= 2
        return node


@functools.lru_cache
def _compile_program(code):
    return compile(code, "<program>", "exec")


def load_program(code):
    namespace = {"__name__": "builtins"}
    exec(_compile_program(code), namespace)
    return namespace


def shrink_task(code, max_element_count=MAX_ELEMENT_COUNT):
    """Return the code of a small version of the task, or None if no limit gives one that runs."""
    small_code, element_count = None, 0

    def count_elements(name, occurrence, function, args, kwargs):
        nonlocal element_count
        result = function(*args, **kwargs)
        tensors = [each for each in list_tensors(result) if not torch.nn.parameter.is_lazy(each)]
        element_count += sum(tensor.numel() for tensor in tensors if not tensor._is_view())
        if element_count > max_element_count:
            raise MemoryError
        return result

    for limit in LIMITS:
        element_count, limited_code = 0, ast.unparse(_LiteralHalver(limit).visit(ast.parse(code))) + "\n"
        with suppress_program_errors(), CallHook(count_elements):
            task = PlainTask(load_program(limited_code), "train", "cpu")
            task.build_model(0)(*task.generate_inputs(0))
            small_code = limited_code
        if element_count > max_element_count:
            break
    return small_code
