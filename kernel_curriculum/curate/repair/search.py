"""The search for one program's repair. It requests audits and receives their records, but runs nothing.

The search depends only on those records, so replaying them resumes it.
"""

import itertools
from collections.abc import Generator, Iterator
from dataclasses import dataclass

from msgspec import Struct

from ...curriculum.metadata.provenance import RepairKind
from ...findings.records import MODES, Record
from ...ipc.jobs import AuditJob
from .diagnosis import Diagnoser, Diagnosis, get_search_tolerance
from .edits import Edit, WeightEdit
from .fixed_inputs import resample_inputs
from .input_editor import edit_inputs
from .obstacles import Obstacle, find_obstacle, is_discontinuous
from .parsed_source import NotEditableError, ParsedSource
from .proposals import propose_edits
from .weight_editor import edit_weights

_MAX_EDIT_COUNT = 8
_MAX_EDIT_COUNT_WITHOUT_PROGRESS = 4
# After a sound edit without headroom, this many more edits are tried before it is accepted.
_MAX_HEADROOM_EDIT_COUNT = 1


class RepairedProgram(Struct, frozen=True):
    """A program's new code, and the record of the audit that confirmed it."""

    code: str
    kind: RepairKind
    record: Record


SearchOutcome = RepairedProgram | Obstacle
Search = Generator[AuditJob, Record, SearchOutcome]


@dataclass
class _Version:
    """An audited version of the program, and the edits that are still to be tried after it."""

    edit: Edit
    code: str
    diagnosis: Diagnosis
    proposals: Iterator[Edit]


def search_repair(code: str, record: Record, tolerance: float) -> Search:
    """Search for an edit of the defective program `code`, starting from its `record`."""
    if obstacle := find_obstacle(record, tolerance):
        return obstacle
    try:
        source = ParsedSource(code)
    except NotEditableError as error:
        return Obstacle("not-editable", str(error))
    return (yield from _BestFirstSearch(source, record, tolerance).run_search(code))


def apply_edit(source: ParsedSource, edit: Edit) -> str:
    """Return the code of `source` with `edit` written into it.

    Raises:
        NotEditableError: The source has no place for a part of `edit`.
    """
    if edit.resamples_inputs:
        source = ParsedSource(resample_inputs(source))
    replacements = edit_inputs(source, edit.inputs) if edit.inputs else {}
    if edit.weights != WeightEdit():
        replacements |= edit_weights(source, edit.weights)
    return source.render_code(replacements)


class _BestFirstSearch:
    """Tries the next proposal of the version that has the best rank, or of the earliest among equals."""

    def __init__(self, source: ParsedSource, original: Record, tolerance: float) -> None:
        self._source, self._original, self._tolerance = source, original, tolerance
        self._diagnoser = Diagnoser(original, tolerance)
        self._versions: list[_Version] = []
        self._tried_codes: set[str] = set()
        self._failure: Obstacle | None = None
        self._refuted_count = 0
        self._has_jump = False
        used_seeds = (
            [original.seed, *(seed for seed, _ in original.audit.other_seeds)] if original.audit else []
        )
        self._unused_seeds = (seed % 2**32 for seed in itertools.count(max(used_seeds, default=0) + 1))

    def run_search(self, code: str) -> Search:
        search_seed, search_tolerance = next(self._unused_seeds), get_search_tolerance(self._tolerance)
        self._tried_codes.add(code)
        self._add_version(Edit(), code, self._original)
        sound_versions: list[_Version] = []
        headroom_edit_count = stalled_count = 0
        for edit, code in itertools.islice(self._iter_untried_edits(), _MAX_EDIT_COUNT):
            headroom_edit_count += bool(sound_versions)
            record = yield AuditJob(code, search_seed, MODES, search_tolerance)
            version = self._add_version(edit, code, record)
            if version and not version.diagnosis.obstacle:
                sound_versions.append(version)
            stalled_count = 0 if version is self._rank_versions()[0] else stalled_count + 1
            has_headroom = any(not each.diagnosis.problem_count for each in sound_versions)
            if has_headroom or headroom_edit_count >= _MAX_HEADROOM_EDIT_COUNT:
                if repaired := (yield from self._confirm_best_version(sound_versions)):
                    return repaired
                sound_versions, headroom_edit_count = [], 0
            # Another edit could avoid the jump only by chance.
            if self._has_jump:
                return Obstacle("discontinuous")
            if stalled_count == _MAX_EDIT_COUNT_WITHOUT_PROGRESS:
                break
        return (yield from self._confirm_best_version(sound_versions)) or self._get_obstacle()

    def _confirm_best_version(
        self, versions: list[_Version]
    ) -> Generator[AuditJob, Record, RepairedProgram | None]:
        """Audit the best of `versions` with unused seeds, and return it if it stays sound."""
        if not versions or self._has_jump:
            return None
        version = min(versions, key=lambda each: each.diagnosis.rank)
        # Each sign that the findings depend on the seed adds an audit, so that no edit passes by chance.
        has_rounding_defect = self._versions[0].diagnosis.correct_margin > self._tolerance
        lacks_headroom, audit_count = bool(version.diagnosis.problem_count), 0
        while audit_count < 1 + lacks_headroom + has_rounding_defect + self._refuted_count:
            record = yield AuditJob(version.code, next(self._unused_seeds), MODES, self._tolerance)
            confirmed = self._add_version(version.edit, version.code, record)
            if confirmed is None or confirmed.diagnosis.obstacle:
                self._versions = [each for each in self._versions if each.code != version.code]
                self._versions += filter(None, [confirmed])
                self._refuted_count += 1
                return None
            lacks_headroom |= bool(confirmed.diagnosis.problem_count)
            audit_count += 1
        return RepairedProgram(version.code, version.edit.kind, record)

    def _add_version(self, edit: Edit, code: str, record: Record) -> _Version | None:
        self._has_jump |= is_discontinuous(record, self._tolerance)
        if (diagnosis := self._diagnoser.diagnose_record(record)) is None:
            detail = (
                f"{record.status} in {record.failure}" if record.failure else "its shapes or dtypes changed"
            )
            self._failure = Obstacle(
                "not-editable" if record.status in ("ok", "error") else "unverified", detail
            )
            return None
        self._versions.append(
            _Version(edit, code, diagnosis, propose_edits(edit, diagnosis, self._tolerance))
        )
        return self._versions[-1]

    def _iter_untried_edits(self) -> Iterator[tuple[Edit, str]]:
        while edit := next(itertools.chain(*(version.proposals for version in self._rank_versions())), None):
            try:
                code = apply_edit(self._source, edit)
            except NotEditableError as error:
                self._failure = self._failure or Obstacle("not-editable", str(error))
                continue
            if code not in self._tried_codes:
                self._tried_codes.add(code)
                yield edit, code

    def _rank_versions(self) -> list[_Version]:
        return sorted(self._versions, key=lambda version: version.diagnosis.rank)

    def _get_obstacle(self) -> Obstacle:
        """Return what is wrong with the best edited version, or else why no edited version ran."""
        obstacles = (
            version.diagnosis.obstacle for version in self._rank_versions() if version.edit != Edit()
        )
        return next(filter(None, obstacles), self._failure or Obstacle("defect-remains"))
