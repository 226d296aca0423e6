"""The sentences with which the dataset card describes a config's `recipe` and `patches`."""

from collections import Counter
from collections.abc import Iterable, Iterator

from ...curriculum.manifest import Manifest
from ...curriculum.metadata.provenance import (
    REPAIR_KIND_DESCRIPTIONS,
    Patch,
    Recipe,
    RepairKind,
    SourceOrigin,
    get_current_patches,
    parse_patches,
    parse_recipe,
)
from ...utils.text_format import format_count, format_truncated_list

_MAX_DISPLAYED_TASK_IDS = 5
_MAX_DISPLAYED_REASONS = 20
# The keys are those of `Recipe.dropped`. Each value completes the phrase "3 tasks that ...".
_DROP_REASON_PHRASES = {
    "broken": "failed to run",
    "skipped": "could not be verified",
    "defective": "had a defect",
    "unanalyzed": "could not be compared with the evaluation tasks",
    "duplicate": "duplicated another task",
    "evaluation-match": "matched an evaluation task",
    "holdout-match": "matched a held-out task",
}
_ORDER_PHRASES = {
    "source": "as in the source",
    "drawn": "as they were sampled",
    "easy-first": "easy first",
    "hard-first": "hard first",
}


def describe_recipe(recipe: object) -> list[str]:
    """Return plain-text sentences for the JSON value of a config's `recipe`, which may be None."""
    parsed_recipe = parse_recipe(recipe)
    return list(_describe_recipe(parsed_recipe)) if parsed_recipe else []


def describe_patches(manifest: Manifest) -> list[str]:
    """Return plain-text sentences that summarize the current patches. Each counts once for all configs."""
    distinct_patches = {
        (patch.task_id, patch.old_code_sha256, patch.new_code_sha256): patch
        for entry in manifest.configs.values()
        for patches in get_current_patches(parse_patches(entry.extra.get("patches"))).values()
        for patch in patches
    }.values()
    sentences = [
        *_describe_repairs([patch for patch in distinct_patches if patch.repair]),
        *_describe_other_patches([patch for patch in distinct_patches if not patch.repair]),
    ]
    if sentences:
        sentences.append("The patches in manifest.json give each change's task, reason and code hashes.")
    return sentences


def _describe_repairs(patches: list[Patch]) -> Iterator[str]:
    if not patches:
        return
    # A task that was repaired twice counts once, with the changes of both repairs.
    kinds_by_task_id: dict[str, RepairKind] = {}
    defects_by_task_id: dict[str, set[str]] = {}
    for patch in patches:
        if repair := patch.repair:
            is_same_kind = kinds_by_task_id.get(patch.task_id, repair.kind) == repair.kind
            kinds_by_task_id[patch.task_id] = repair.kind if is_same_kind else "inputs-and-weights"
            defects_by_task_id.setdefault(patch.task_id, set()).update(repair.defects)
    defect_counts = Counter(code for defects in defects_by_task_id.values() for code in sorted(defects))
    versions = " and ".join(sorted({patch.kcur for patch in patches}))
    yield (
        f"Modified the code of {_format_task_count(len(kinds_by_task_id))} with kcur repair "
        f"(version {versions}), to remove these defects: "
        f"{', '.join(f'{code} ({count:,})' for code, count in defect_counts.most_common())}. "
        "Their forward methods, shapes and dtypes are unchanged."
    )
    for kind, description in REPAIR_KIND_DESCRIPTIONS.items():
        if task_ids := [task_id for task_id, task_kind in kinds_by_task_id.items() if task_kind == kind]:
            yield f"Changed {description} of {_format_task_ids(task_ids)}."


def _describe_other_patches(patches: list[Patch]) -> Iterator[str]:
    groups: dict[tuple[str, str], list[Patch]] = {}
    for patch in patches:
        groups.setdefault((patch.action, patch.reason), []).append(patch)
    for first, *others in list(groups.values())[:_MAX_DISPLAYED_REASONS]:
        action = "Dropped" if first.action == "drop" else "Replaced the code of"
        subject = f"{first.task_id} (old code SHA-256 {first.old_code_sha256})"
        if others:
            subject = _format_task_ids([patch.task_id for patch in (first, *others)])
        yield f"{action} {subject}: {first.reason}"
    if omitted_count := sum(map(len, list(groups.values())[_MAX_DISPLAYED_REASONS:])):
        yield f"Dropped or replaced {format_count(omitted_count, 'more task')} for other reasons."


def _format_task_ids(task_ids: list[str]) -> str:
    return f"{_format_task_count(len(task_ids))} ({format_truncated_list(task_ids, _MAX_DISPLAYED_TASK_IDS)})"


def _describe_recipe(recipe: Recipe) -> Iterator[str]:
    options = recipe.options
    yield f"Selected by kcur {recipe.kcur} from {_describe_origins(recipe.sources)}."
    if converted_count := sum(source.converted for source in recipe.sources):
        yield (
            f"Rewrote the code of {_format_task_count(converted_count)} in the source "
            "to define Model with plain init arguments."
        )
    if options.levels:
        yield f"Kept the tasks of level {' or '.join(options.levels)}."
    if options.where:
        yield f"Kept the tasks where {options.where}."
    if recipe.exclude:
        yield f"Checked against the evaluation tasks of {_describe_origins(recipe.exclude)}."
    if recipe.records_sha256 and not options.keep_defects:
        yield f"Checked against verification records, at a tolerance of {options.tolerance:g}."
    if options.keep_repairable:
        yield "Kept the defective tasks, so that they can be repaired."
    if recipe.partly_checked:
        yield f"The records of {_format_task_count(recipe.partly_checked)} lacked mutation testing."
    if recipe.dropped:
        phrases = (
            f"{_format_task_count(count)} that {_DROP_REASON_PHRASES.get(reason, reason)}"
            for reason, count in recipe.dropped.items()
        )
        yield f"Excluded {', '.join(phrases)}."
    if recipe.part == "holdout":
        yield (
            f"Held out from {options.name}, with seed {options.seed}. "
            f"No task in this config has a near-duplicate in {options.name}."
        )
    elif options.count is not None:
        yield f"Sampled {_format_task_count(options.count)} with seed {options.seed}."
    if recipe.part == "main" and options.holdout:
        yield f"Held out {_format_task_count(options.holdout)} as {options.name}_holdout."
    if recipe.row_licenses:
        licenses = (f"{name} ({_format_task_count(count)})" for name, count in recipe.row_licenses.items())
        yield f"Rows keep the licenses that their source gave them: {', '.join(licenses)}."
    yield _describe_order(recipe)


def _describe_order(recipe: Recipe) -> str:
    sentence = f"The tasks are ordered {_ORDER_PHRASES[recipe.options.order]}"
    if recipe.options.order not in ("easy-first", "hard-first"):
        return f"{sentence}."
    if recipe.difficulty_sha256:
        return f"{sentence}, by the pass rates in the file with SHA-256 {recipe.difficulty_sha256}."
    return f"{sentence}, by their number of labeled ops, then traced operators, then FLOPs."


def _describe_origins(origins: Iterable[SourceOrigin]) -> str:
    return " and ".join(map(_describe_origin, origins))


def _describe_origin(origin: SourceOrigin) -> str:
    location = f"the source with SHA-256 {origin.sha256}"
    if origin.repo_id:
        location = f"{'/'.join(filter(None, (origin.repo_id, origin.path)))} at commit {origin.commit}"
    configs = f" in {', '.join(origin.configs)}" if origin.configs else ""
    return f"{location} ({_format_task_count(origin.tasks)}{configs})"


def _format_task_count(count: int) -> str:
    return format_count(count, "task")
