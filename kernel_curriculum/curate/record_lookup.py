"""Locating the verification records of sources."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from ..errors import KcurError
from ..findings.record_store import RecordStore, read_records
from ..sources.source import Source
from ..utils.arguments import PathOrPaths, ensure_list


class SourceRecords(NamedTuple):
    """The records that apply to some sources, and the files that they were read from."""

    files: list[Path]
    records: RecordStore


def read_source_records(sources: Sequence[Source], verified: PathOrPaths) -> SourceRecords:
    """Read the sources' own records, then the `verified` files, whose records take precedence.

    Raises:
        KcurError: A file is invalid, or a `verified` file does not exist or has no record of any task.
    """
    own_paths = [source.records_path for source in sources if source.records_path]
    verified_paths = [Path(path) for path in ensure_list(verified)]
    stores = [*map(read_records, own_paths), *(_read_verified_file(path, sources) for path in verified_paths)]
    records = stores[0] if len(stores) == 1 else RecordStore(chain.from_iterable(stores))
    return SourceRecords([*own_paths, *verified_paths], records)


def _read_verified_file(path: Path, sources: Sequence[Source]) -> RecordStore:
    if not path.is_file():
        raise KcurError(
            f"The records file {path} does not exist. Create it with `kcur verify SOURCE -o FILE`."
        )
    records = read_records(path)
    tasks = [task for source in sources for task in source.tasks]
    if any(records.get_records(task.code_sha256) for task in tasks):
        return records
    if not len(records):
        cause = "it contains no records"
    elif any(records.has_task_id(task.id) for task in tasks):
        cause = "its records have these tasks' ids, but were made for different code"
    else:
        cause = "its records were made for other programs"
    raise KcurError(
        f"The records file {path} matches no task of {' or '.join(source.name for source in sources)}: "
        f"{cause}. Correct --verified, or run `kcur verify SOURCE -o {path}`."
    )
