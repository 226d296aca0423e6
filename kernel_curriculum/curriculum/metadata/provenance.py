"""The optional `recipe` and `patches` of a manifest entry, which record how the config was created.

Both are published, so they identify a local file by its SHA-256 and never by its path. Unknown keys are
ignored, because later versions may add keys.
"""

from collections.abc import Iterable
from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from ...errors import KcurError
from ...tasks.task import Level

Sha256 = Annotated[str, Meta(pattern=r"^[0-9a-f]{64}$")]
TaskOrder = Literal["source", "drawn", "easy-first", "hard-first"]
"""The order of a config's tasks: as in the source, as sampled, or by ascending or descending difficulty."""
RepairKind = Literal["inputs", "weights", "inputs-and-weights"]
REPAIR_KIND_DESCRIPTIONS: dict[RepairKind, str] = {
    "inputs": "the distribution of the inputs",
    "weights": "the initial weights",
    "inputs-and-weights": "the distribution of the inputs and the initial weights",
}
_T = TypeVar("_T")


class SourceOrigin(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The identity of a source that `select` read.

    Attributes:
        sha256: The hash of the source's contents.
        tasks: The number of tasks that were read.
        repo_id: The Hub repository, if the source was read from the Hub.
        commit: The commit of the Hub repository.
        path: The path within the Hub repository.
        configs: The configs that were read, if the source has named configs.
        converted: The number of programs that were rewritten to define `Model` with plain init arguments.
        id_prefix: The prefix that was added to task ids that collided with those of another source.
    """

    sha256: Sha256
    tasks: int
    repo_id: str | None = None
    commit: str | None = None
    path: str | None = None
    configs: tuple[str, ...] = ()
    converted: int = 0
    id_prefix: str | None = None


class SelectOptions(Struct, frozen=True, kw_only=True):
    """The options of `kcur select`, except those that are file paths."""

    name: str
    configs: tuple[str, ...] = ()
    code_column: str | None = None
    levels: tuple[Level, ...] = ()
    where: str | None = None
    count: int | None = None
    seed: int
    order: TaskOrder
    holdout: int | None = None
    keep_duplicates: bool = False
    keep_defects: bool = False
    keep_repairable: bool | UnsetType = UNSET
    tolerance: float


class Recipe(Struct, frozen=True, kw_only=True):
    """The inputs of one `kcur select` run, and the number of tasks that its filters removed.

    Attributes:
        kcur: The version of kcur.
        sources: The sources that the tasks were selected from.
        options: The options of the run.
        exclude: The evaluation sets that were passed to `--exclude`.
        records_sha256: The hashes of the verification records that were used.
        difficulty_sha256: The hash of the `--difficulty` file.
        part: Whether this config is the main selection or its holdout.
        dropped: The number of removed tasks for each reason: `broken`, `skipped`, `defective`, `unanalyzed`,
            `duplicate`, `evaluation-match` or `holdout-match`.
        unverified: The number of selected tasks that had no verification record.
        partly_checked: The number of selected tasks whose record lacks the results of mutation testing.
        row_licenses: The number of tasks for each license that rows declare, as those of KernelBook do.
    """

    kcur: str
    sources: list[SourceOrigin]
    options: SelectOptions
    exclude: list[SourceOrigin] = []
    records_sha256: list[Sha256] = []
    difficulty_sha256: Sha256 | None = None
    part: Literal["main", "holdout"] = "main"
    dropped: dict[str, int] = {}
    unverified: int = 0
    partly_checked: int | UnsetType = UNSET
    row_licenses: dict[str, int] = {}


class Repair(Struct, frozen=True, kw_only=True):
    """The edit with which `kcur repair` removed a task's defects.

    Attributes:
        kind: What the edit changes.
        defects: The codes of the defects that the old code had.
        diff: A unified diff from the old code to the new code.
    """

    kind: RepairKind
    defects: list[str]
    diff: str


class Patch(Struct, frozen=True, kw_only=True):
    """One change that `kcur patch` or `kcur repair` made to a task.

    Attributes:
        task_id: The id of the task.
        action: `replace` if its code was replaced, or `drop` if the task was removed.
        reason: The explanation of the change.
        old_code_sha256: The hash of the code before the change.
        new_code_sha256: The hash of the code after the change, or None if the task was removed.
        old_jsonl_sha256: The hash of the config's file before the change.
        kcur: The version of kcur.
        repair: The details of the edit, if `kcur repair` replaced the code.
    """

    task_id: str
    action: Literal["replace", "drop"]
    reason: str
    old_code_sha256: Sha256
    new_code_sha256: Sha256 | None = None
    old_jsonl_sha256: Sha256
    kcur: str
    repair: Repair | UnsetType = UNSET


def parse_recipe(value: object) -> Recipe | None:
    """Convert the JSON value of a manifest entry's `recipe`, which is None if the key is absent."""
    return None if value is None else _convert_value(value, Recipe, "recipe")


def parse_patches(value: object) -> list[Patch]:
    """Convert the JSON value of a manifest entry's `patches`, which is None if the key is absent."""
    return [] if value is None else _convert_value(value, list[Patch], "patches")


def get_current_patches(patches: Iterable[Patch]) -> dict[str, list[Patch]]:
    """Return the patches of one config that are still in effect, oldest first, by task id.

    A repair edits the task's current code, so it adds to earlier patches. Any other patch supersedes them.
    """
    patches_by_task_id: dict[str, list[Patch]] = {}
    for patch in patches:
        earlier_patches = patches_by_task_id.get(patch.task_id, []) if patch.repair else []
        patches_by_task_id[patch.task_id] = [*earlier_patches, patch]
    return patches_by_task_id


def _convert_value(value: object, target_type: type[_T], manifest_key: str) -> _T:
    try:
        return msgspec.convert(value, target_type)
    except msgspec.ValidationError as error:
        raise KcurError(
            f"The manifest's `{manifest_key}` is malformed: {error}. Restore it from version control, "
            "or upgrade kcur if a later version wrote it."
        ) from None
