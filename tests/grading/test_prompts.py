import pytest
from markdown_it import MarkdownIt

from kernel_curriculum import UsageError, build_prompt, format_feedback
from kernel_curriculum.grading.prompts import BACKENDS, EXAMPLE_REFERENCE
from kernel_curriculum.grading.results import Grade
from kernel_curriculum.ipc.grading_jobs import KernelProfile
from tests.serving.servers import make_correct_grade

CODE_WITH_MARKUP = 'TEXT = """\n```\n{reference} {0}\n"""\n'


def find_code_blocks(text):
    return [token.content for token in MarkdownIt().parse(text) if token.type == "fence"]


@pytest.mark.parametrize(("backend", "language"), [("triton", "Triton"), ("cuda", "CUDA"), ("cpp", "C++")])
def test_build_prompt_contains_backend_example_and_unchanged_task(backend, language):
    (message,) = build_prompt(CODE_WITH_MARKUP, backend, mode="eval")
    expected_blocks = [EXAMPLE_REFERENCE, BACKENDS[backend].example_candidate, CODE_WITH_MARKUP]
    assert message["role"] == "user" and find_code_blocks(message["content"]) == expected_blocks
    assert f"{language} kernels" in message["content"] and "in eval mode" in message["content"]


def test_build_prompt_rejects_unknown_backend():
    with pytest.raises(UsageError, match="triton, cuda, cpp, got 'hip'"):
        build_prompt("", "hip")


@pytest.mark.parametrize("backend", BACKENDS)
def test_prompt_example_passes_with_custom_kernel(request, device, backend):
    if (backend == "cpp") != (device == "cpu"):
        pytest.skip(f"the backend {backend} does not run on {device}")
    grade = request.getfixturevalue("grader").grade(EXAMPLE_REFERENCE, BACKENDS[backend].example_candidate)
    assert grade.passed and grade.own_kernel_time_share > 0.5, grade


def test_format_feedback_quotes_error():
    feedback = format_feedback(Grade(outcome="compile-error", error=CODE_WITH_MARKUP))
    assert feedback.startswith("The code did not compile.") and find_code_blocks(feedback) == [
        CODE_WITH_MARKUP
    ]


def test_format_feedback_reports_timing_without_seed():
    kernels = [
        KernelProfile(name="gemm", own=False, launches=1, cuda_us=900.0),
        KernelProfile(name="epilogue", own=True, launches=1, cuda_us=300.0),
    ]
    assert format_feedback(make_correct_grade(kernels=kernels)) == (
        "The outputs are correct.\n\nOne call takes 500.0 µs, a speedup of 1.50 over `Model`.\n"
        "- gemm (library): 75% of the time\n- epilogue (yours): 25% of the time"
    )
