import json

import pyarrow.parquet as pq
import pytest
from huggingface_hub import DatasetCard
from markdown_it import MarkdownIt
from msgspec.structs import replace

from kernel_curriculum import build
from kernel_curriculum.findings.record_store import encode_records, read_records
from kernel_curriculum.findings.records import Ambiguity, Environment, Failure
from kernel_curriculum.release.release_checks import check_up_to_date, validate_release
from tests.curricula import CARD_YAML, create_curriculum, make_task_rows, read_directory_files
from tests.support import make_mutant, make_record

GPU_ENVIRONMENT = Environment(device="cuda", gpu="NVIDIA H100", torch="2.11.0", python="3.12.0", kcur="0.1.0")
DRY_RUN_ENVIRONMENT = Environment(device="meta", torch="2.11.0", python="3.12.0", kcur="0.1.0")
STALE_CODE = "the code before an edit"


def build_card(curriculum):
    return DatasetCard.load(build(curriculum).output / "README.md")


def create_verified_curriculum(parent, rows, records, card_yaml=CARD_YAML):
    curriculum = create_curriculum(parent, card_yaml, main=rows)
    (curriculum / "verification.jsonl").write_bytes(encode_records(records))
    return curriculum


def tokenize_card_with_text(parent, user_text):
    """Build a card with `user_text` in all ten user-supplied fields, and return its Markdown tokens."""
    source = dict.fromkeys(["title", "authors", "license", "revision", "note"], user_text)
    card_fields = dict.fromkeys(["pretty_name", "description", "changes"], user_text) | {
        "license": "mit",
        "sources": [source | {"url": "https://example.org/a) <b>"}],
        "notes": {"main": user_text},
    }
    rows = [{"_task_id": user_text, "code": "x"}]
    records = [make_record(user_text, "x", margins={"zeros": 0.0})]
    card = build_card(create_verified_curriculum(parent, rows, records, json.dumps(card_fields)))
    assert (card.data.license, card.data.pretty_name) == ("mit", " ".join(user_text.split()))
    blocks = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(card.text)
    return [token for block in blocks for token in [block, *(block.children or ())]]


def test_card_contains_attribution_required_by_cc_by(tmp_path):
    card_yaml = CARD_YAML.replace("cc-by-4.0", "CC BY 4.0", 1) + "notes: {main: Start here.}"
    card = build_card(create_curriculum(tmp_path, card_yaml))
    assert card.data.license == "cc-by-4.0"
    for expected_text in (
        "[Test source](https://example.org/tasks), by Its authors",
        "(https://creativecommons.org/licenses/by/4.0/)",
        "Revision unknown",
        "- Some were chosen.",
        "| `main` | 3 | 3 | 0 | 0 | 0 |",
        "`main`: Start here.",
        'name="main", split="train", revision=',
        "Not verified",
    ):
        assert expected_text in card.text
    assert "overlap" not in card.text


def test_card_shows_checked_load_before_load_dataset(tmp_path):
    blocks = MarkdownIt().parse(build_card(create_curriculum(tmp_path)).text)
    first_example, second_example = (block.content for block in blocks if block.info == "python")
    assert 'kernel_curriculum.load("OWNER/NAME", "main", revision=' in first_example
    assert 'load_dataset("OWNER/NAME", name="main", split="train", revision=' in second_example


def test_card_lists_overlapping_configs(tmp_path):
    rows = make_task_rows(4)
    configs = {"a": rows, "b": rows[::-1], "c": rows[:2], "d": rows[:2], "e": make_task_rows(4, "u")}
    text = build_card(create_curriculum(tmp_path, **configs)).text
    section = text.partition("not a train and test split:**\n\n")[2].partition("\n\n")[0]
    assert section.splitlines() == [
        "- `a` and `b` are reorderings of one another: they contain the same tasks in a different order.",
        "- `c` and `d` contain the same programs in the same order.",
        "- `c` shares 2 programs with `a`.",
    ]


@pytest.mark.parametrize(
    "user_text",
    [
        "<img src=x> &amp; [a](b) ![c](d) `e` *f* _g_ ~~h~~ a|b \\",
        "x\n---\nlicense: mit\n# heading",
        "1. first 🙂",
        "- $x$ <!--",
        "> ===",
    ],
)
def test_card_escapes_markup_in_user_text(tmp_path, user_text):
    tokens = tokenize_card_with_text(tmp_path / "markup", user_text)
    expected_tokens = tokenize_card_with_text(tmp_path / "no_markup", "text")
    assert [token.type for token in tokens] == [token.type for token in expected_tokens]
    expected_text = " ".join(user_text.split())
    assert sum(token.content.count(expected_text) for token in tokens if token.type == "text") == 10


def test_release_reports_every_verification_status(tmp_path):
    rows = make_task_rows(7)
    programs = [row["code"] for row in rows]
    records = [
        make_record("t0", programs[0], environment=GPU_ENVIRONMENT),
        make_record("t1", programs[1], margins={"zeros": 0.005}),
        make_record("t2", programs[2], status="error", failure=Failure("forward", "no '/home/me/data/w.pt'")),
        make_record("t3", programs[3], status="skipped"),
        make_record("t4", STALE_CODE),
        make_record("t5", programs[5], environment=DRY_RUN_ENVIRONMENT, audit=None),
        make_record("private", "a task of another curriculum"),
    ]
    curriculum = create_verified_curriculum(tmp_path, rows, records)
    text = build_card(curriculum).text
    assert "| `main` | 1 | 1 | 1 | 0 | 1 | 1 | 2 |" in text
    assert "| `zeros-pass` | an all-zero output passes | 1 | t1 |" in text
    assert "A different tolerance removes the defects of 1 of the 1 defective task" in text
    assert "1 task ran on NVIDIA H100" in text
    assert "3 tasks ran on **a CPU, not a GPU**" in text

    release = curriculum / "release"
    columns = pq.read_table(release / "data/verification/train.parquet").to_pydict()
    assert columns["status"] == ["ok", "ok", "error", "skipped", "stale", "missing", "missing"]
    assert columns["defects"] == [[], ["zeros-pass"], *[None] * 5]
    assert (columns["safe_tolerance_low"][1], columns["safe_tolerance_high"][1]) == (1e-4, 0.005)
    assert columns["result"] == ["sound", "defective", "broken", *["unverified"] * 4]
    assert columns["failure"][2] == "forward: no '…/w.pt'"
    release_records = read_records(release / "verification.jsonl")
    assert sorted(record.task_ids[0] for record in release_records) == ["t0", "t1", "t2", "t3"]
    assert b"/home" not in (release / "verification.jsonl").read_bytes()
    check_up_to_date(validate_release(release))


def test_release_reports_findings_and_counts_of_mutation_testing(tmp_path):
    variants_by_code = {
        "mutant-passes": {"mutants": [make_mutant()], "mutant_count": 200, "tested_mutant_count": 64},
        "exact-answer-fails": {"exact": 0.05},
        "ambiguous-output": {"ambiguity": Ambiguity("eigh", 3, 1.0), "exact": None},
        "no-compute": {"only_views": True, "mutant_count": 0, "tested_mutant_count": 0},
        "redundant-op": {"mutants": [make_mutant(exposed_by=None, perturbed_margin=0.0)]},
        "partly-checked": None,
    }
    rows = make_task_rows(len(variants_by_code))
    records = [
        make_record(row["_task_id"], row["code"], variants=variants, profile={"uses": ["abs"]})
        for row, variants in zip(rows, variants_by_code.values(), strict=True)
    ]
    curriculum = create_verified_curriculum(tmp_path, rows, records)
    text = build_card(curriculum).text
    for expected_text in (
        "| `main` | 1 | 4 | 0 | 1 | 0 | 0 | 0 |",
        "Trivial outputs, on 6 tasks",
        "Mutants, on 5 tasks: 73 of 209 mutants tested, with only a sample for 1 task.",
        "For 4 of them, a more accurate result",
        "were not tested on 1 task",
        *(f"| `{code}` |" for code in variants_by_code),
    ):
        assert expected_text in text

    columns = pq.read_table(curriculum / "release/data/verification/train.parquet").to_pydict()
    assert [finding["code"] for [finding] in columns["findings"]] == list(variants_by_code)
    assert "tanh on line 12 is skipped" in columns["findings"][0][0]["detail"]
    assert columns["result"] == [*["defective"] * 4, "sound", "unverified"]
    assert columns["fully_checked"] == [*[True] * 5, False]
    assert columns["mutant_count"] == [200, 3, 3, 0, 3, None]
    assert columns["tested_mutant_count"] == [64, 3, 3, 0, 3, None]


def test_build_warns_when_samples_were_taken_for_another_tolerance(tmp_path):
    rows = make_task_rows(1)
    record = make_record("t0", rows[0]["code"], environment=GPU_ENVIRONMENT)
    record = replace(record, audit=replace(record.audit, tolerance=1e-4, undersampled=[(0.005, 1.0)]))
    result = build(create_verified_curriculum(tmp_path, rows, [record]))
    [warning] = result.notes
    assert "for another tolerance" in warning
    assert "The findings of 1 task rest on too few input samples" in (result.output / "README.md").read_text()


def test_card_reports_stale_task_when_all_records_are_stale(tmp_path):
    curriculum = create_verified_curriculum(tmp_path, make_task_rows(1), [make_record("t0", STALE_CODE)])
    assert "| `main` | 0 | 0 | 0 | 0 | 0 | 1 | 0 |" in build_card(curriculum).text
    assert not (curriculum / "release/verification.jsonl").exists()
    check_up_to_date(validate_release(curriculum / "release"))


def test_build_warns_when_verified_on_cpu_in_one_mode(tmp_path):
    rows = make_task_rows(1)
    records = [make_record("t0", rows[0]["code"], modes=("eval",))]
    curriculum = create_verified_curriculum(tmp_path, rows, records)
    assert "in eval mode only" in build_card(curriculum).text
    cpu_warning, mode_warning = build(curriculum).notes
    assert "on a CPU, not a GPU" in cpu_warning
    assert "in eval mode only" in mode_warning


@pytest.mark.parametrize("has_current_record", [False, True])
def test_build_preserves_stale_status_when_rebuilding_release(tmp_path, has_current_record):
    rows = make_task_rows(3)
    records = [make_record("t0", STALE_CODE)]
    if has_current_record:
        records.append(make_record("t1", rows[1]["code"]))
    release = build(create_verified_curriculum(tmp_path, rows, records)).output
    result = build(release, tmp_path / "rebuilt")
    assert result.verification["main"].statuses["stale"] == 1
    assert read_directory_files(result.output) == read_directory_files(release)
