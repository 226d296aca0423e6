import pytest

from kernel_curriculum import Reward, UnavailableError, UsageError
from kernel_curriculum.grading.results import Grade
from kernel_curriculum.grading.trl import create_reward_function
from tests.serving.servers import encode_grade, make_correct_grade, run_scripted_server

UNJUDGEABLE_GRADE = Grade(outcome="unjudgeable", error="zeros pass")


@pytest.fixture(scope="module")
def server():
    with run_scripted_server() as scripted_server:
        yield scripted_server


def make_timed_grade(custom_us, library_us, reference_us=100):
    total_us = custom_us + library_us
    return make_correct_grade(speedup=reference_us / total_us, own_kernel_time_share=custom_us / total_us)


def compute_scores(server, grades, **options):
    with Reward(url=server.url, **options) as reward:
        return [reward.score_reply("reference", encode_grade(grade)).score for grade in grades]


def test_reward_ranks_rollouts_by_replaced_work_and_speed(server):
    grades = [
        make_timed_grade(custom_us=20, library_us=0),
        make_timed_grade(custom_us=100, library_us=0),
        make_timed_grade(custom_us=5, library_us=80),  # A fused epilogue after a library convolution.
        make_timed_grade(custom_us=500, library_us=80),  # The same, with a slow kernel.
        make_timed_grade(custom_us=5, library_us=100),  # A trivial kernel after the whole reference.
        make_timed_grade(custom_us=0, library_us=30),
        Grade(outcome="mismatch", error="too large"),
    ]
    expected_scores = [1, 2 / 3, 0.46 * (0.5 + 100 / 85 / 6), 0.46 * (0.5 + 100 / 580 / 6), 0.0659, 0, 0]
    scores = compute_scores(server, grades)
    assert scores == pytest.approx(expected_scores, abs=1e-4) and scores == sorted(scores, reverse=True)


@pytest.mark.parametrize(
    ("options", "expected_scores"),
    [
        ({"require_kernel": 0.5}, [0.75, 0, 0]),
        ({"require_kernel": None}, [0.75, 0.75, 0.75]),
        ({"require_kernel": 0, "speed_weight": 1, "speedup_cap": 6}, [0.25, 0.25, 0]),
    ],
)
def test_reward_is_not_scaled_with_explicit_kernel_requirement(server, options, expected_scores):
    grades = [make_correct_grade(own_kernel_time_share=fraction) for fraction in (0.6, 0.2, 0.0)]
    assert compute_scores(server, grades, **options) == expected_scores


def test_reward_retries_once_and_raises_on_infra_error(server):
    server.requests.clear()
    with pytest.raises(UnavailableError, match="the disk is full"):
        compute_scores(server, [Grade(outcome="infra-error", error="the disk is full")])
    assert len(server.requests) == 2


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"speed_weight": 2}, "speed_weight"),
        ({"speedup_cap": 0}, "speedup_cap"),
        ({"require_kernel": 2}, "fraction"),
        ({"require_kernel": "yes"}, "auto"),
        ({"gpus": "7"}, "'gpus'.*kcur serve"),
        ({"url": None, "gpu": "7"}, "'gpu'.*spelling"),
    ],
)
def test_reward_rejects_invalid_option(server, options, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        Reward(**{"url": server.url, **options})


def test_reward_function_ranks_rollouts_of_unjudgeable_task_equally_and_warns_once(server, caplog):
    grades = [make_correct_grade(), UNJUDGEABLE_GRADE, UNJUDGEABLE_GRADE, make_correct_grade()]
    completions = [[{"role": "assistant", "content": encode_grade(grade)}] for grade in grades]
    reward_function = create_reward_function(url=server.url)
    for _ in range(2):
        scores = reward_function(prompts=[""] * 4, completions=completions, code=["a", "a", "a", "b"])
        assert scores == [0, 0, 0, 0.75]
    assert len(caplog.records) == 1 and "zeros pass" in caplog.text


def test_reward_function_names_missing_code_column(server):
    with pytest.raises(UsageError, match="column `code`"):
        create_reward_function(url=server.url)(completions=["reply"], reference=["a"])
