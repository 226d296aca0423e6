from msgspec import to_builtins

from kernel_curriculum.curriculum.manifest import ConfigEntry, Manifest
from kernel_curriculum.curriculum.metadata.provenance import Patch, Repair
from kernel_curriculum.release.dataset_card.changelog import describe_patches
from kernel_curriculum.tasks.task import hash_code


def make_patch(task_id, reason="", *, action="replace", kind=None):
    hashes = {f"{name}_sha256": hash_code(f"{task_id}{reason}{kind}") for name in ("old_code", "old_jsonl")}
    details = {"repair": Repair(kind=kind, defects=["mutant-passes"], diff="")} if kind else {}
    return Patch(task_id=task_id, action=action, reason=reason, kcur="0.3.0", **hashes, **details)


def describe_two_configs(patches):
    hashes = dict.fromkeys(("jsonl_sha256", "rows_sha256", "ordered_task_ids_sha256"), "")
    entry = ConfigEntry(rows=1, jsonl_path="", **hashes, extra={"patches": to_builtins(patches)})
    return "\n".join(describe_patches(Manifest(configs={"first": entry, "second": entry})))


def test_describe_patches_stays_short_for_thousands_of_patches():
    patches = [make_patch(f"r{index}", kind="weights" if index % 3 else "inputs") for index in range(1500)]
    patches += [make_patch(f"d{index}", "It is random.", action="drop") for index in range(300)]
    patches += [make_patch(f"h{index}", f"Reason {index}.") for index in range(100)]
    text = describe_two_configs(patches)
    assert len(text.splitlines()) < 30
    for expected in (
        "code of 1,500 tasks",
        "inputs of 500 tasks (r0,",
        "weights of 1,000 tasks",
        "Dropped 300 tasks",
        "81 more tasks",
    ):
        assert text.count(expected) == 1


def test_describe_patches_omits_only_superseded_patches():
    text = describe_two_configs(
        [
            *(
                make_patch("a", "First edit."),
                make_patch("a", kind="inputs"),
                make_patch("a", "Second edit."),
            ),
            *(make_patch("b", "Kept edit."), make_patch("b", kind="inputs"), make_patch("b", kind="weights")),
        ]
    )
    assert [text.count(reason) for reason in ("First edit.", "Second edit.", "Kept edit.")] == [0, 1, 1]
    assert "code of 1 task with" in text and "inputs and the initial weights of 1 task (b)" in text
