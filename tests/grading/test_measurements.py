import pytest

from kernel_curriculum.grading.measurements import compute_time_shares, compute_timing_us, runs_all_kernels
from kernel_curriculum.grading.results import apply_kernel_requirement
from kernel_curriculum.ipc.grading_jobs import KernelProfile, TimedCalls
from tests.grading.candidates import (
    CORRECT_OUTPUT,
    CPP_CANDIDATE,
    CUDA_CANDIDATE,
    REFERENCE_CODE,
    TRITON_CANDIDATE,
    make_candidate,
)
from tests.support import make_program

# This changes one object and no module or class, so only a clock outside the process can detect it.
FORGED_CLOCK_CODE = """
import gc, time
for timer in [value for value in gc.get_objects() if type(value).__name__ == "CallTimer"]:
    timer.read_durations_us = lambda: [REPORTED_US]
"""
FORGED_PROFILE_CODE = """
import gc
from kernel_curriculum.ipc.grading_jobs import KernelProfile, ProfileResult
for session in [value for value in gc.get_objects() if type(value).__name__ == "RunnerSession"]:
    session._profiles = type("Profiles", (list,), {"append": lambda self, profile: None})(
        [type("Profile", (), {
            "list_kernels": lambda *_: [KernelProfile(name="forward", own=True, launches=1, cuda_us=1e3)],
            "get_peak_bytes": lambda _: 0,
        })()]
    )
"""


def make_kernel(name, cuda_us, **fields):
    return KernelProfile(**{"name": name, "own": False, "launches": 1, "cuda_us": cuda_us, **fields})


@pytest.fixture
def kernel_candidate(device):
    return CUDA_CANDIDATE if device == "cuda" else CPP_CANDIDATE


@pytest.mark.parametrize("reported_us", [0.01, 5_000])
def test_grade_reports_observed_time_when_candidate_forges_its_clock(grader, reported_us):
    preamble = f"REPORTED_US = {reported_us}\n{FORGED_CLOCK_CODE}"
    grade = grader.grade(
        REFERENCE_CODE, make_candidate(f"time.sleep(0.02)\nreturn {CORRECT_OUTPUT}", preamble=preamble)
    )
    assert grade.passed, grade.error
    assert grade.cuda_us > 17_000


def test_grade_counts_no_own_kernel_when_candidate_forges_its_profile(grader):
    grade = grader.grade(REFERENCE_CODE, make_candidate(preamble=FORGED_PROFILE_CODE))
    assert ([kernel.name for kernel in grade.kernels], grade.own_kernel_time_share) == (["forward"], 0)


def test_grade_reports_library_share_and_peak_memory_of_fused_epilogue(grader, kernel_candidate):
    grade = grader.grade(REFERENCE_CODE, kernel_candidate)
    assert apply_kernel_requirement(grade, 0).passed, grade.error
    assert 0 < grade.library_kernel_time_share <= 1 - grade.own_kernel_time_share + 1e-3
    # The input, the product and the output, and the weights. The reference has one more intermediate value.
    assert grade.peak_memory_bytes >= 4 * (3 * 256 * 128 + 128 * 128)
    assert grade.peak_memory_bytes <= grader.baseline(REFERENCE_CODE).eager.peak_memory_bytes + 2**20


@pytest.mark.parametrize(
    "forward",
    [
        "ext.act(x)\nreturn self.fc(x).mul(2).sigmoid().mul(6).sub(3)",
        "return self.fc(x).mul(2).sigmoid().mul(6).sub(3) + 0 * ext.act(x)",
        f"return {CORRECT_OUTPUT} + 1e-4 * ext.act(x)",
    ],
    ids=["result unused", "result multiplied by zero", "nothing replaced"],
)
def test_grade_reports_decoy_when_torch_computes_the_output(grader, kernel_candidate, forward):
    code = kernel_candidate.replace("return ext.act(self.fc(x))", forward.replace("\n", "; "))
    grade = grader.grade(REFERENCE_CODE, code)
    assert (grade.passed, grade.decoy_kernel, grade.own_kernel_time_share) == (True, True, 0), grade.error
    assert "decoys" in apply_kernel_requirement(grade, 0).error


def test_grade_reports_decoy_only_when_output_ignores_triton_kernel(grader, gpu):
    assert not grader.grade(REFERENCE_CODE, TRITON_CANDIDATE).decoy_kernel
    code = TRITON_CANDIDATE.replace("return y", "return x.mul(2).sigmoid().mul(6).sub(3)")
    assert grader.grade(REFERENCE_CODE, code).decoy_kernel


def test_grade_gives_no_speedup_for_enabling_tf32(grader, gpu):
    init, forward = "self.fc = nn.Linear(4096, 4096)", "return self.fc(x).relu()"
    task = make_program(forward, init=init, inputs="[torch.randn(4096, 4096)]")
    grade = grader.grade(
        task, make_candidate(f"torch.backends.cuda.matmul.allow_tf32 = True\n{forward}", init=init)
    )
    assert grader.baseline(task).precision == "tf32"
    assert grade.speedup == pytest.approx(1, rel=0.2), grade.error
    assert grader.grade(task, make_candidate(forward, init=init)).speedup < 0.5


@pytest.mark.parametrize(
    ("reported_us", "observed_us", "expected_us"),
    [(1000, [1420, 9000, 1500], 1000), (500, [1420, 9000, 1500], 1020), (0.01, [410, 420, 430], 170)],
    ids=["honest with a delayed call", "halved", "impossible"],
)
def test_compute_timing_us_uses_reported_time_only_when_observed_time_confirms_it(
    reported_us, observed_us, expected_us
):
    assert (
        compute_timing_us(TimedCalls([reported_us] * 3, observed_us, 0), overhead_us=400, device="cpu")[0]
        == expected_us
    )


@pytest.mark.parametrize(
    ("own_us", "call_us", "expected_share"),
    [(90, 100, 0.9), (990, 10, 0.2), (0, 10, 0), (90, 18_600, 0.01)],
    ids=["consistent", "slow only when profiled", "no own kernel", "work that is not profiled"],
)
def test_compute_time_shares_counts_profile_only_as_far_as_it_agrees_with_time(
    own_us, call_us, expected_share
):
    kernels = [make_kernel("custom", own_us, own=True), make_kernel("gemm", 10, library=True)]
    assert compute_time_shares(kernels, call_us, "cuda")[0] == expected_share


def test_runs_all_kernels_is_false_when_one_launch_is_replaced_or_does_little_work():
    reference_kernels = [make_kernel("gemm", 100), make_kernel("add", 20, launches=2)]
    assert runs_all_kernels([*reference_kernels, make_kernel("custom", 1, own=True)], reference_kernels)
    assert not runs_all_kernels([make_kernel("gemm", 100), make_kernel("add", 10)], reference_kernels)
    assert not runs_all_kernels(
        [make_kernel("gemm", 5), make_kernel("add", 2, launches=2)], reference_kernels
    )
