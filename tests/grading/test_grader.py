import psutil
import pytest

from kernel_curriculum import Grader, UsageError
from kernel_curriculum.grading.extension_cache import get_cache_directory
from tests.grading.candidates import (
    CORRECT_CANDIDATES,
    CORRECT_OUTPUT,
    CPP_CANDIDATE,
    CUDA_CANDIDATE,
    FAILING_CANDIDATES,
    LINEAR_INIT,
    REFERENCE_CODE,
    STREAM_CANDIDATES,
    TRITON_CANDIDATE,
    make_candidate,
    make_cpp_candidate,
)
from tests.support import make_program

DROPOUT_REFERENCE = make_program("return F.dropout(x * 3, training=self.training)")


def get_cache_inodes():
    return {path: path.stat().st_ino for path in get_cache_directory().iterdir()}


@pytest.mark.parametrize("case_name", CORRECT_CANDIDATES)
def test_grade_passes_correct_candidate(grader, case_name):
    grade = grader.grade(REFERENCE_CODE, CORRECT_CANDIDATES[case_name])
    assert (grade.outcome, grade.error, grade.tolerance) == ("passed", None, 1e-2)
    reference_us = grader.baseline(REFERENCE_CODE).eager.cuda_us
    assert grade.speedup == pytest.approx(reference_us / grade.cuda_us, rel=1e-2)
    assert grade.own_kernel_time_share == 0


@pytest.mark.parametrize("case_name", FAILING_CANDIDATES)
def test_grade_rejects_incorrect_or_tampering_candidate(grader, case_name):
    code, expected_outcome, expected_message = FAILING_CANDIDATES[case_name]
    grade = grader.grade(REFERENCE_CODE, code)
    assert (grade.passed, grade.outcome, grade.speedup) == (False, expected_outcome, None), grade.error
    assert expected_message in grade.error


@pytest.mark.parametrize(
    "module_name", ["kernel_curriculum.worker.evaluation.transport", "kernel_curriculum.ipc.grading_jobs"]
)
def test_grade_returns_mismatch_when_candidate_modifies_protected_module(grader, module_name):
    code = make_candidate(preamble=f"import {module_name} as module\nmodule.NEW_ATTRIBUTE = 1")
    grade = grader.grade(REFERENCE_CODE, code)
    assert (grade.outcome, grade.error) == ("mismatch", f"the candidate replaced {module_name}.NEW_ATTRIBUTE")


def test_grader_remains_usable_after_candidate_times_out(grader):
    assert grader.grade(REFERENCE_CODE, make_candidate("while True: pass"), timeout=0.5).outcome == "timeout"
    assert grader.grade(REFERENCE_CODE, make_candidate()).passed


def test_grade_reports_low_speedup_for_slow_candidate(grader):
    code = make_candidate(f"time.sleep(0.02)\nreturn {CORRECT_OUTPUT}", preamble="import time")
    grade = grader.grade(REFERENCE_CODE, code)
    assert grade.cuda_us > 19_000
    assert grade.speedup < 0.5


def test_grade_lowers_tolerance_when_trivial_output_would_pass(grader):
    reference_code = make_program("return x * 1.004")
    assert grader.grade(reference_code, make_candidate("return x")).outcome == "mismatch"
    grade = grader.grade(reference_code, make_candidate("return x + x * 0.004"))
    assert grade.passed
    assert 1e-3 < grade.tolerance < 4e-3


@pytest.mark.parametrize(
    ("reference_code", "expected_message"),
    [
        (make_program("return x * 0"), "an all-zero output passes"),
        (DROPOUT_REFERENCE, "random-output"),
        (make_program("return x @ x[:3]"), "status is error"),
        (
            make_program("return torch.linalg.eigh(x + x.T).eigenvectors", inputs="[torch.randn(8, 8)]"),
            "ambiguous-output",
        ),
    ],
    ids=["zero output", "random output", "exception", "eigenvector signs"],
)
def test_grade_returns_unjudgeable_when_reference_is_defective(grader, reference_code, expected_message):
    grade = grader.grade(reference_code, f"{reference_code}\nModelNew = Model")
    assert (grade.passed, grade.outcome) == (False, "unjudgeable")
    assert expected_message in grade.error


def test_grader_restarts_fork_server_after_it_is_killed(device):
    existing_children = set(psutil.Process().children())
    with Grader(device, workers=1) as grader:
        (fork_server,) = set(psutil.Process().children()) - existing_children
        fork_server.kill()
        assert grader.grade(REFERENCE_CODE, make_candidate()).passed


def test_grade_passes_candidate_when_reference_has_lazy_weights(grader):
    reference_code = make_program(
        f"return {CORRECT_OUTPUT}", init="self.fc = nn.LazyLinear(128)", inputs="[torch.randn(64, 128)]"
    )
    assert grader.grade(reference_code, make_candidate(init=LINEAR_INIT)).passed


def test_grade_compares_each_leaf_of_nested_output(grader):
    forward = (
        "return x.sort(), {'mask': x > 0, 'z': torch.complex(x, x).conj()}, x.half()[0, 0], None, x[:0], 3"
    )
    reference_code = make_program(forward)
    assert grader.grade(reference_code, make_candidate(forward)).passed
    grade = grader.grade(reference_code, make_candidate(forward.replace("x > 0", "x > 0.1")))
    assert grade.error.count("output 2") == 1


def test_grade_preserves_requires_grad_strides_and_layout_of_inputs(grader):
    inputs = "[torch.randn(9, 9).requires_grad_(), torch.randn(9).expand(9, 9), torch.eye(9).to_sparse_csr()]"
    forward = "with torch.enable_grad():\n    (gradient,) = torch.autograd.grad((x**3).sum(), x)\n"
    forward += "return {'b': gradient + rest[0] + rest[1].to_dense(), 'a': 'text'}"
    reference_code = make_program(forward, inputs=inputs)
    assert grader.grade(reference_code, make_candidate(forward)).passed
    assert "'other'" in grader.grade(reference_code, make_candidate(forward.replace("text", "other"))).error


def test_grader_applies_mode_and_seed_until_closed(device):
    with Grader(device, mode="eval", seed=5, workers=1) as grader:
        assert grader.grade(DROPOUT_REFERENCE, make_candidate("return x * 3")).passed
        first_grade, second_grade = (
            grader.grade(DROPOUT_REFERENCE, make_candidate("return x * 2")) for _ in range(2)
        )
        assert first_grade.error == second_grade.error
    with pytest.raises(UsageError, match="closed"):
        grader.grade(DROPOUT_REFERENCE, make_candidate())


@pytest.fixture
def extension_candidate(device):
    return CUDA_CANDIDATE if device == "cuda" else CPP_CANDIDATE


def test_grade_counts_extension_as_custom_kernel(grader, device, extension_candidate):
    grade = grader.grade(REFERENCE_CODE, extension_candidate, timeout=5)
    assert grade.passed, grade.error
    assert 0.05 < grade.own_kernel_time_share < 1
    if device == "cuda":
        assert (grade.n_regs > 0, grade.n_spills, grade.shared_bytes) == (True, 0, 1024)


def test_grade_reuses_cached_extension_when_only_python_code_differs(grader, extension_candidate):
    assert grader.grade(REFERENCE_CODE, extension_candidate).passed
    original_inodes = get_cache_inodes()
    assert grader.grade(REFERENCE_CODE, f"# A comment.\n{extension_candidate}").passed
    assert get_cache_inodes() == original_inodes


def test_grade_denies_candidate_write_access_to_extension_cache(grader, extension_candidate):
    assert grader.grade(REFERENCE_CODE, extension_candidate).passed
    entry_path = next(get_cache_directory().iterdir())
    code = make_candidate(preamble=f"open({str(entry_path)!r}, 'w')")
    assert "PermissionError" in grader.grade(REFERENCE_CODE, code).error


def test_grade_reports_compiler_errors_without_command_lines(grader):
    grade = grader.grade(REFERENCE_CODE, make_cpp_candidate("#include <no_such_header.h>", name="broken"))
    assert grade.outcome == "compile-error"
    assert "fatal error: no_such_header.h" in grade.error
    assert "-isystem" not in grade.error


def test_grade_blames_candidate_when_it_needs_gpu_on_cpu(grader, device):
    if device == "cuda":
        pytest.skip("KCUR_TEST_DEVICE is cuda")
    assert grader.grade(REFERENCE_CODE, CUDA_CANDIDATE).outcome in ("compile-error", "runtime-error")
    assert grader.grade(REFERENCE_CODE, make_candidate("return x.cuda()")).outcome == "runtime-error"


def test_grade_reports_resources_of_triton_kernel(grader, gpu):
    grade = grader.grade(REFERENCE_CODE, TRITON_CANDIDATE)
    assert grade.passed, grade.error
    assert [kernel.name for kernel in grade.kernels if kernel.own] == ["act"]
    assert (grade.n_regs > 0, grade.n_spills) == (True, 0)


def test_grade_returns_compile_error_for_invalid_triton_kernel(grader, gpu):
    grade = grader.grade(REFERENCE_CODE, TRITON_CANDIDATE.replace("tl.sigmoid", "tl.no_such"))
    assert grade.outcome == "compile-error"
    assert "no_such" in grade.error


@pytest.mark.parametrize("case_name", STREAM_CANDIDATES)
def test_grade_passes_second_stream_only_when_synchronized(grader, gpu, case_name):
    grade = grader.grade(REFERENCE_CODE, STREAM_CANDIDATES[case_name])
    assert grade.outcome == ("passed" if case_name == "synchronized" else "mismatch"), grade.error
