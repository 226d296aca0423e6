"""`--where`: an expression over a task's columns, measurements and pass rate, evaluated by simpleeval."""

import ast
import difflib
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import simpleeval  # type: ignore[import-untyped]

from ...errors import KcurError, UsageError
from ...findings.record_store import RecordStore, select_timing_hardware
from ...findings.rules import DEFECT_DESCRIPTIONS, NOTE_DESCRIPTIONS, TaskAssessment, evaluate_records
from .task_entries import TaskEntry
from .where_evaluator import FUNCTIONS, LIMIT_ERRORS, create_evaluator

_ValueGetter = Callable[[TaskEntry], Any]

# How to obtain a variable that no task has a value for, by the prefix of its name.
_MISSING_VALUE_HINTS = {
    "pass_rate": "Pass the pass rates of a training run with --difficulty.",
    **dict.fromkeys(["ops", "n_ops", "level"], "Use traced_ops or operators, which `kcur verify` measures."),
    "peak_memory": "Run `kcur verify --gpu`, and pass its records with --verified.",
    "eager": "Run `kcur verify --time`, and pass its records with --verified.",
    "compiled": "Run `kcur verify --compile`, and pass its records with --verified.",
}
_DEFAULT_MISSING_VALUE_HINT = "Run `kcur verify`, and pass its records with --verified."
_EVALUATION_ERRORS = (
    simpleeval.InvalidExpression,
    ArithmeticError,
    AttributeError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
)
_CODES_BY_VARIABLE = {"defects": DEFECT_DESCRIPTIONS, "notes": NOTE_DESCRIPTIONS}


class WhereExpression:
    """A `--where` expression. It is parsed on creation, so a syntax error is reported before any I/O.

    Attributes:
        text: The expression.
        variable_names: The columns and measurements that the expression reads.
        missing_value_counts: After `filter_entries`, the number of tasks without a value, by variable.
        timing_hardware: After `filter_entries`, the hardware whose timings were compared, if any were.
    """

    def __init__(self, text: str) -> None:
        self.text = text.strip()
        try:
            self._tree = ast.parse(self.text, mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise UsageError(
                f"Cannot parse --where {text!r}: {getattr(error, 'msg', 'the expression is too complex')}. "
                "Write a Python comparison, such as \"flops > 1e9 and 'nn.LSTM' not in ops\"."
            ) from None
        name_nodes = [node for node in ast.walk(self._tree) if isinstance(node, ast.Name)]
        bound_names = {node.id for node in name_nodes if isinstance(node.ctx, ast.Store)}
        self.variable_names = sorted({node.id for node in name_nodes} - bound_names - FUNCTIONS.keys())
        self.missing_value_counts: dict[str, int] = {}
        self.timing_hardware: str | None = None

    def filter_entries(
        self, entries: Sequence[TaskEntry], records: RecordStore, tolerance: float
    ) -> list[TaskEntry]:
        """Return the entries for which the expression is true.

        Args:
            entries: The entries to filter.
            records: The records that provide the timing variables.
            tolerance: The tolerance at which `defects` and `notes` are evaluated.

        Raises:
            UsageError: The expression reads an unknown variable, or fails on a task.
            KcurError: No entry has a value for one of the variables.
        """
        hardware = select_timing_hardware(records)
        getters = _create_value_getters(entries, records, hardware, tolerance)
        self._check_variable_names(getters)
        self._check_finding_codes(entries)
        values_by_name = {name: list(map(getters[name], entries)) for name in self.variable_names}
        self.missing_value_counts = {
            name: missing_count
            for name, values in values_by_name.items()
            if (missing_count := values.count(None))
        }
        for name, missing_count in self.missing_value_counts.items():
            if missing_count == len(entries):
                hints = (hint for prefix, hint in _MISSING_VALUE_HINTS.items() if name.startswith(prefix))
                hint = next(hints, _DEFAULT_MISSING_VALUE_HINT)
                raise KcurError(f"--where uses `{name}`, but no task has a value for it. {hint}")
        if any(name.startswith(("eager_", "compiled_")) for name in self.variable_names):
            self.timing_hardware = hardware
        evaluator = create_evaluator()
        matching_entries = []
        for index, entry in enumerate(entries):
            evaluator.names = {name: values[index] for name, values in values_by_name.items()}
            if self._is_satisfied(evaluator, entry):
                matching_entries.append(entry)
        return matching_entries

    def _check_variable_names(self, getters: Mapping[str, _ValueGetter]) -> None:
        for name in self.variable_names:
            if name not in getters:
                close_matches = difflib.get_close_matches(name, getters, 1)
                suggestion = f"Did you mean {close_matches[0]}? " if close_matches else ""
                raise UsageError(
                    f"--where uses `{name}`, which is not a column or measurement. {suggestion}"
                    f"A string literal needs quotes. The available names are: {', '.join(getters)}."
                )

    def _check_finding_codes(self, entries: Sequence[TaskEntry]) -> None:
        """Reject a misspelled code, as in `'mutant-pass' not in defects`, which would keep every task."""
        for node in ast.walk(self._tree):
            match node:
                case ast.Compare(ast.Constant(code), [ast.In() | ast.NotIn()], [ast.Name(name)]):
                    codes = _CODES_BY_VARIABLE.get(name)
                    if codes and code not in codes and not any(name in entry.task.row for entry in entries):
                        raise UsageError(
                            f"--where looks for {code!r} in `{name}`, whose codes are: {', '.join(codes)}."
                        )

    def _is_satisfied(self, evaluator: Any, entry: TaskEntry) -> bool:
        try:
            return bool(evaluator.eval(self.text, previously_parsed=self._tree))
        except simpleeval.FeatureNotAvailable as error:
            raise UsageError(f"--where {self.text!r} uses an unsupported feature: {error}") from None
        except LIMIT_ERRORS as error:
            cause = str(error).rstrip(".") or "there is not enough memory"
            raise UsageError(
                f"--where {self.text!r} exceeds a size limit on task {entry.task.id}: {cause}. "
                "Use smaller values."
            ) from None
        except _EVALUATION_ERRORS as error:
            if None in evaluator.names.values():
                return False
            raise UsageError(
                f"--where {self.text!r} fails on task {entry.task.id}: {str(error).rstrip('.')}. "
                "Correct the expression."
            ) from None


def _create_value_getters(
    entries: Sequence[TaskEntry], records: RecordStore, hardware: str | None, tolerance: float
) -> dict[str, _ValueGetter]:
    """Return a getter for each variable. A column shadows a measurement, except `ops` and `pass_rate`."""

    def create_profile_getter(field: str) -> _ValueGetter:
        return lambda entry: getattr(entry.profile, field, None)

    def create_timing_getter(kind: Any) -> _ValueGetter:
        return lambda entry: records.get_median_time_us(entry.task.code_sha256, hardware, kind)

    @cache
    def assess_entries() -> dict[TaskEntry, TaskAssessment]:
        assessments = evaluate_records((entry.task for entry in entries), records, tolerance)
        return dict(zip(entries, assessments, strict=True))

    def create_safe_range_getter(bound: str) -> _ValueGetter:
        return lambda entry: getattr(assess_entries()[entry].safe_range, bound, None)

    def create_column_getter(column: str) -> _ValueGetter:
        return lambda entry: entry.task.row.get(column)

    def scale_getter(getter: _ValueGetter, divisor: float) -> _ValueGetter:
        return lambda entry: None if (value := getter(entry)) is None else value / divisor

    def create_finding_getter(name: str) -> _ValueGetter:
        return lambda entry: entry.record and [each.code for each in getattr(assess_entries()[entry], name)]

    profile_fields = ("traced_ops", "operators", "flops", "parameters", "peak_memory_bytes")
    getters: dict[str, _ValueGetter] = {
        "task_id": lambda entry: entry.task.id,
        "level": lambda entry: entry.task.level,
        "n_ops": lambda entry: None if (ops := entry.task.ops) is None else len(ops),
        "status": lambda entry: entry.record and entry.record.status,
        **{name: create_finding_getter(name) for name in _CODES_BY_VARIABLE},
        **{field: create_profile_getter(field) for field in profile_fields},
        "peak_memory_gb": scale_getter(create_profile_getter("peak_memory_bytes"), 1e9),
        **{f"{kind}_us": create_timing_getter(kind) for kind in ("eager", "compiled")},
        **{f"{kind}_ms": scale_getter(create_timing_getter(kind), 1e3) for kind in ("eager", "compiled")},
        **{f"safe_{bound}": create_safe_range_getter(bound) for bound in ("low", "high")},
    }
    columns = dict.fromkeys(column for entry in entries for column in entry.task.row)
    getters |= {column: create_column_getter(column) for column in columns}
    # `ops` is the parsed list, not the column's text, in which 'nn.ReLU' would be a substring of 'nn.ReLU6'.
    return getters | {"ops": lambda entry: entry.task.ops, "pass_rate": lambda entry: entry.pass_rate}
