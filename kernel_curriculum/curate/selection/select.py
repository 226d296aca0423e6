"""`select`: create a config from any sources, and store the recipe that reproduces it."""

import random
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import get_args

import msgspec
from msgspec import UNSET, Struct, structs

from ...curriculum.layout import CARD_FILE, check_config_name
from ...curriculum.manifest import is_curriculum, read_manifest
from ...curriculum.metadata.provenance import (
    Patch,
    Recipe,
    SelectOptions,
    SourceOrigin,
    TaskOrder,
    parse_patches,
    parse_recipe,
)
from ...curriculum.validate import find_card_problems
from ...curriculum.writer import ConfigUpdate, WrittenConfig
from ...defaults import DEFAULT_CURRICULUM_DIRECTORY, DEFAULT_SEED, DEFAULT_TOLERANCE
from ...errors import KcurError, UsageError
from ...findings.record_store import RecordStore
from ...findings.rules import check_tolerance
from ...progress import ProgressCallback, ignore_progress
from ...sources.inputs import SourceInputs, list_sources
from ...sources.reader import check_code_column, check_configs, open_source
from ...sources.source import Source
from ...tasks.task import LEVELS, Level
from ...utils.arguments import PathOrPaths, ensure_list
from ...utils.files import hash_file
from ...utils.text_format import format_count
from ...version import __version__
from ..record_lookup import read_source_records
from ..record_merge import write_configs_with_records
from .difficulty import sort_by_difficulty
from .filters import Exclusion, FilterPipeline, FilterStep, UnanalyzedTask
from .notes import iter_analysis_notes, iter_repair_notes, iter_selection_notes
from .output_rows import (
    assign_task_ids,
    count_row_licenses,
    encode_rows,
    select_records,
)
from .pass_rates import assign_pass_rates
from .task_entries import TaskEntry, collect_entries, get_unique_source_names
from .where_expression import WhereExpression


class SelectResult(Struct, frozen=True, kw_only=True):
    """The result of `select`.

    Attributes:
        config: The name of the new config.
        configs: The configs that were written: the new config, then its holdout if one was requested.
        steps: The filters that were applied, each with the number of tasks that remained.
        excluded: The tasks that were dropped as invalid, as duplicates or as matches, with the reasons.
        unverified: The number of selected tasks, including the holdout, that have no verification record.
        partly_checked: The number of selected tasks whose record has no results of mutation testing.
        unanalyzed: The tasks whose programs `exclude` or `holdout` could not analyze.
        notes: Warnings about the selection, and the next steps.
        recipe: The recipe that was stored in the manifest for the new config.
    """

    config: str
    configs: list[WrittenConfig]
    steps: list[FilterStep]
    excluded: list[Exclusion]
    unverified: int
    partly_checked: int
    unanalyzed: list[UnanalyzedTask]
    notes: list[str]
    recipe: Recipe


def select(
    sources: SourceInputs,
    name: str,
    *,
    folder: str | Path = DEFAULT_CURRICULUM_DIRECTORY,
    config: str | Sequence[str] = (),
    code_column: str | None = None,
    level: int | str | Sequence[int | str] = (),
    where: str | None = None,
    count: int | None = None,
    seed: int = DEFAULT_SEED,
    order: TaskOrder | None = None,
    holdout: int | None = None,
    exclude: SourceInputs = (),
    verified: PathOrPaths = (),
    difficulty: str | Path | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    keep_duplicates: bool = False,
    keep_defects: bool = False,
    keep_repairable: bool = False,
    replace: bool = False,
    progress: ProgressCallback = ignore_progress,
) -> SelectResult:
    """Filter, sample and order the tasks of `sources`, and write them to a curriculum as a new config.

    The same sources and arguments always produce the same bytes. No task's code is run.

    Args:
        sources: One or more sources: a curriculum, a table, a `.py` file, a directory of such files,
            `hf://datasets/OWNER/NAME@COMMIT[/PATH]`, or rows in memory (a `datasets.Dataset` or a list of
            dicts).
        name: The name of the new config.
        folder: The curriculum directory to write to. It is created if it does not exist.
        config: The configs to read from a source that has several. By default, all are read.
        code_column: The table column that contains the programs. By default, it is detected.
        level: The levels to keep, as 1, 2 or 3, or as `L1`, `L2` or `L3`. By default, all are kept.
        where: A Python expression over columns and measurements. Only tasks that satisfy it are kept.
        count: The number of tasks to sample at random. By default, all remaining tasks are selected.
        seed: The random seed for the sample and the holdout.
        order: `source`, `drawn` (sampling order), `easy-first` or `hard-first`. The default is `drawn` if
            `count` is given, and `source` otherwise.
        holdout: The number of additional tasks to write to the config `<name>_holdout`. No task of the main
            config performs the same computation as one of them.
        exclude: Evaluation sources. A task that performs the same computation as one of theirs is dropped,
            and so is a task whose program cannot be analyzed.
        verified: Records files from `verify`, used in addition to the sources' own records. Each must
            contain a record of at least one task.
        difficulty: A file of pass rates from a training run or from `grade`, used by `order` and `where`.
        tolerance: The tolerance at which the records are checked for defects.
        keep_duplicates: Keep programs that differ only in comments or formatting.
        keep_defects: Keep tasks that are broken, skipped or defective.
        keep_repairable: Keep defective tasks for `repair` to fix, but drop broken and skipped ones.
        replace: Overwrite an existing config named `name` that has different contents.
        progress: A callback that receives `(stage, done, total)`.

    Returns:
        The configs that were written, the number of tasks after each filter, and the excluded tasks.

    Raises:
        UsageError: An argument is invalid.
        KcurError: An input cannot be read, too few tasks pass the filters, or the config exists with
            different contents and `replace` is false.
        UnavailableError: The Hub cannot be reached, or a subprocess that compares programs fails.
    """
    options = SelectOptions(
        name=name,
        configs=tuple(ensure_list(config)),
        code_column=code_column,
        levels=tuple(sorted({_parse_level(value) for value in ensure_list(level)})),
        where=where,
        count=count,
        seed=seed,
        order=order or ("source" if count is None else "drawn"),
        holdout=holdout,
        keep_duplicates=keep_duplicates,
        keep_defects=keep_defects,
        keep_repairable=keep_repairable or UNSET,
        tolerance=tolerance,
    )
    curriculum_directory, source_inputs = Path(folder), list_sources(sources)
    expression = None if where is None else WhereExpression(where)
    _check_arguments(options, curriculum_directory, source_inputs)

    task_sources = [open_source(each, options.configs, code_column, progress) for each in source_inputs]
    evaluation_sources = [open_source(each, (), code_column, progress) for each in list_sources(exclude)]
    check_configs(task_sources, options.configs)
    check_code_column([*task_sources, *evaluation_sources], code_column)
    record_files, records = read_source_records(task_sources, verified)
    all_entries = collect_entries(task_sources, records)
    if difficulty is not None:
        assign_pass_rates(all_entries, Path(difficulty))

    pipeline = FilterPipeline(all_entries, progress)
    _apply_filters(pipeline, options, expression, records, evaluation_sources)
    entries_by_config = _sample_tasks(pipeline, options)
    # Ids are assigned before the entries are ordered, so that they do not depend on `order`.
    task_ids = assign_task_ids(entries_by_config)

    base_recipe = Recipe(
        kcur=__version__,
        sources=_get_source_origins(task_sources, task_ids),
        options=options,
        exclude=[source.origin for source in evaluation_sources],
        records_sha256=list(map(hash_file, record_files)),
        difficulty_sha256=None if difficulty is None else hash_file(Path(difficulty)),
        dropped=dict(Counter(exclusion.kind for exclusion in pipeline.exclusions)),
    )
    recipes, updates = {}, {}
    for config_name, entries in entries_by_config.items():
        recipes[config_name] = structs.replace(
            base_recipe,
            part="main" if config_name == name else "holdout",
            unverified=_count_unverified(entries),
            partly_checked=_count_partly_checked(entries) or UNSET,
            row_licenses=count_row_licenses(entries),
        )
        ordered_entries = _order_entries(entries, all_entries, options)
        updates[config_name] = _build_config_update(ordered_entries, task_ids, recipes[config_name])
    selected_records = select_records(records, task_ids)
    written_configs = write_configs_with_records(
        curriculum_directory, updates, selected_records, replace=replace, keep_existing_records=True
    )

    selected_entries = list(task_ids)
    notes = [
        *iter_selection_notes(selected_entries, options, expression, has_pass_rates=difficulty is not None),
        *iter_analysis_notes(pipeline.unanalyzed_tasks, has_exclude=bool(evaluation_sources)),
        *iter_repair_notes(selected_entries, pipeline.exclusions, curriculum_directory, tolerance),
    ]
    if find_card_problems(curriculum_directory):
        notes.append(f"Before `kcur build`, add the tasks' source to {curriculum_directory / CARD_FILE}.")
    return SelectResult(
        config=name,
        configs=written_configs,
        steps=pipeline.steps,
        excluded=pipeline.exclusions,
        unverified=_count_unverified(selected_entries),
        partly_checked=_count_partly_checked(selected_entries),
        unanalyzed=pipeline.unanalyzed_tasks,
        notes=notes,
        recipe=recipes[name],
    )


def _parse_level(value: int | str) -> Level:
    for level in LEVELS:
        if str(value).upper() in (level, level[1:]):
            return level
    raise UsageError(f"--level must be 1, 2 or 3, got {value}. To filter on a `level` column, use --where.")


def _get_holdout_name(config_name: str) -> str:
    return f"{config_name}_holdout"


def _check_arguments(options: SelectOptions, curriculum_directory: Path, sources: Sequence[object]) -> None:
    """Run every check that does not require reading a source."""
    check_tolerance(options.tolerance)
    if not sources:
        raise UsageError("`sources` is empty. Pass at least one source to select from.")
    if options.order not in get_args(TaskOrder):
        raise UsageError(f"--order must be one of {', '.join(get_args(TaskOrder))}, got {options.order!r}.")
    for flag, task_count in (("--count", options.count), ("--holdout", options.holdout)):
        if task_count is not None and task_count < 1:
            raise UsageError(f"{flag} must be at least 1, got {task_count}. A config cannot be empty.")
    check_config_name(options.name)
    holdout_name = _get_holdout_name(options.name)
    if options.holdout:
        check_config_name(holdout_name)
    elif curriculum_directory.is_dir() and is_curriculum(curriculum_directory):
        config_entry = read_manifest(curriculum_directory).configs.get(holdout_name)
        recipe = config_entry and parse_recipe(config_entry.extra.get("recipe"))
        if recipe and recipe.part == "holdout":
            raise KcurError(
                f"{holdout_name} was held out from {options.name}, and a new selection could include its "
                "tasks. Pass --holdout to select both configs again, or use another --name."
            )


def _apply_filters(
    pipeline: FilterPipeline,
    options: SelectOptions,
    expression: WhereExpression | None,
    records: RecordStore,
    evaluation_sources: Sequence[Source],
) -> None:
    pipeline.drop_empty_programs()
    if options.levels:
        if all(entry.task.ops is None for entry in pipeline.entries):
            raise KcurError(
                "--level requires an `ops` column, which these tasks do not have. Use --where instead: "
                "'traced_ops == 1' uses the operator count from `kcur verify`, "
                "and 'level == 1' uses a `level` column such as KernelBench's."
            )
        entries = [entry for entry in pipeline.entries if entry.task.level in options.levels]
        pipeline.retain_entries(f"--level {' or '.join(options.levels)}", entries)
    if expression and pipeline.entries:
        entries = expression.filter_entries(pipeline.entries, records, options.tolerance)
        pipeline.retain_entries(f"--where {expression.text}", entries)
    if not options.keep_defects and len(records):
        pipeline.drop_invalid_tasks(records, options.tolerance, keep_defective=bool(options.keep_repairable))
    if evaluation_sources:
        pipeline.drop_evaluation_matches(evaluation_sources)
    if not options.keep_duplicates:
        pipeline.drop_duplicates()


def _sample_tasks(pipeline: FilterPipeline, options: SelectOptions) -> dict[str, list[TaskEntry]]:
    """Return the entries of each new config, in sampling order."""
    holdout_entries = pipeline.split_holdout(options.holdout, options.seed) if options.holdout else []
    entries = pipeline.entries
    if len(entries) < (options.count or 1):
        if options.count:
            message = (
                f"--count is {options.count:,}, but the filters leave {format_count(len(entries), 'task')}. "
                "Relax a filter or reduce --count."
            )
        else:
            message = "The filters leave no tasks, and a config cannot be empty. Relax a filter."
        if any(exclusion.kind == "defective" for exclusion in pipeline.exclusions):
            message += " --keep-repairable keeps the defective tasks, for `kcur repair` to fix."
        counts = "; ".join(f"{step.left:,} after {step.filter}" for step in pipeline.steps[1:])
        raise KcurError(
            f"{message} Task counts: {pipeline.steps[0].left:,} read; {counts}".rstrip("; ") + "."
        )
    if options.count is not None:
        entries = random.Random(options.seed).sample(entries, options.count)
    entries_by_config = {options.name: entries}
    if holdout_entries:
        entries_by_config[_get_holdout_name(options.name)] = holdout_entries
    return entries_by_config


def _order_entries(
    entries: list[TaskEntry], all_entries: Sequence[TaskEntry], options: SelectOptions
) -> list[TaskEntry]:
    """Return `entries` in `options.order`. `all_entries` defines the source order."""
    if options.order == "source":
        selected_entries = set(entries)
        return [entry for entry in all_entries if entry in selected_entries]
    if options.order == "drawn":
        return entries if options.count else random.Random(options.seed).sample(entries, len(entries))
    return sort_by_difficulty(entries, hard_first=options.order == "hard-first")


def _get_source_origins(sources: Sequence[Source], task_ids: Mapping[TaskEntry, str]) -> list[SourceOrigin]:
    """Return each source's origin, with `id_prefix` set if any of its task ids was prefixed."""
    used_prefixes = {
        entry.source_name
        for entry, task_id in task_ids.items()
        if task_id == f"{entry.source_name}/{entry.task.id}"
    }
    return [
        structs.replace(source.origin, id_prefix=source_name if source_name in used_prefixes else None)
        for source, source_name in zip(sources, get_unique_source_names(sources), strict=True)
    ]


def _build_config_update(
    entries: Sequence[TaskEntry], task_ids: Mapping[TaskEntry, str], recipe: Recipe
) -> ConfigUpdate:
    """Encode a new config, which inherits the attributions and patch history of its tasks."""
    entries_by_source_config: dict[tuple[str, str], dict[str, TaskEntry]] = {}
    for entry in entries:
        entries_by_source_config.setdefault((entry.source_name, entry.config), {})[entry.task.id] = entry
    attributions = []
    patches: list[Patch] = []
    for (_, config), entries_by_id in entries_by_source_config.items():
        source = next(iter(entries_by_id.values())).source
        attributions += source.get_attributions(config)
        if source.manifest:
            patches += [
                structs.replace(patch, task_id=task_ids[entries_by_id[patch.task_id]])
                for patch in parse_patches(source.manifest.configs[config].extra.get("patches"))
                if patch.task_id in entries_by_id
            ]
    provenance = {"recipe": recipe} | ({"patches": patches} if patches else {})
    provenance_json = msgspec.json.decode(msgspec.json.encode(provenance))
    return ConfigUpdate(encode_rows(entries, task_ids), provenance_json, attributions)


def _count_unverified(entries: Sequence[TaskEntry]) -> int:
    return sum(entry.record is None for entry in entries)


def _count_partly_checked(entries: Sequence[TaskEntry]) -> int:
    return sum(entry.is_partly_checked for entry in entries)
