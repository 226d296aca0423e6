"""Compares `cuda_us` with Triton's `do_bench`, while other candidates are being graded."""

from concurrent.futures import ThreadPoolExecutor

import kernel_curriculum

from .plain_loop import import_program

TASK_TEMPLATE = """import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return 3 * torch.sin(x)

def get_inputs():
    return [torch.randn({element_count})]
"""

TRITON_TEMPLATE = """import torch, triton, triton.language as tl

@triton.jit
def wave(x, y, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + offsets, offsets < n)
    extra_work = values
    for _ in range({iteration_count}):
        extra_work = tl.sin(extra_work)
    tl.store(y + offsets, 3 * tl.sin(values) + 1e-6 * extra_work, offsets < n)

class ModelNew(torch.nn.Module):
    def forward(self, x):
        y = torch.empty_like(x)
        wave[(triton.cdiv(x.numel(), 1024),)](x, y, x.numel(), 1024)
        return y
"""

# Each pair is an element count and a count of extra iterations. The kernels take about 10 µs to 10 ms.
KERNEL_WORKLOADS = [
    *((2**exponent, 0) for exponent in (21, 22, 23, 24)),
    *((2**24, iteration_count) for iteration_count in (8, 24, 64, 160, 400, 800)),
]


def run_baseline(task_code, candidate_code, directory):
    """Import, check and time a candidate without kcur, and return its median time in microseconds."""
    import torch
    from triton.testing import do_bench

    reference = import_program(task_code, directory)
    model = import_program(candidate_code, directory).ModelNew()
    with torch.device("cuda"):
        inputs = reference.get_inputs()
    torch.testing.assert_close(model(*inputs), reference.Model()(*inputs), atol=1e-2, rtol=1e-2)
    return 1000 * do_bench(lambda: model(*inputs), return_mode="median")


def grade_or_exit(grader, task_code, candidate_code):
    grade = grader.grade(task_code, candidate_code)
    if not grade.passed:
        raise SystemExit(f"{grade.outcome}: {grade.error}")
    return grade


def compare_timers(directory):
    pairs = [
        (
            TASK_TEMPLATE.format(element_count=element_count),
            TRITON_TEMPLATE.format(iteration_count=iteration_count),
        )
        for element_count, iteration_count in KERNEL_WORKLOADS
    ]
    with kernel_curriculum.Grader() as grader, ThreadPoolExecutor(len(pairs)) as executor:
        grades = list(executor.map(lambda pair: grade_or_exit(grader, *pair), pairs))
    print("| `do_bench`, µs | its range | `cuda_us` | difference |\n| ---: | ---: | ---: | ---: |")
    for pair, grade in zip(pairs, grades, strict=True):
        min_us, _, median_us, _, max_us = sorted(run_baseline(*pair, directory) for _ in range(5))
        baseline_cells = f"{median_us:,.1f} | {min_us:,.1f} to {max_us:,.1f}"
        print(f"| {baseline_cells} | {grade.cuda_us:,.1f} | {grade.cuda_us / median_us - 1:+.1%} |")
