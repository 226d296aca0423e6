"""`load`: read a config as a `datasets.Dataset`, verified against the manifest of its release."""

from pathlib import Path

import pyarrow.parquet as pq
from datasets import Dataset, DatasetInfo, Split
from pyarrow import ArrowInvalid, Table

from ..curriculum.manifest import ConfigEntry, DerivedConfigEntry, Manifest, is_curriculum, read_manifest
from ..curriculum.transaction import read_consistently
from ..errors import KcurError, UsageError
from ..progress import ProgressCallback, ignore_progress
from ..utils.files import hash_file, resolve_safe_path
from .snapshot import Snapshot

_BATCH_ROW_COUNT = 2048


def load(
    repo_id: str | Path,
    name: str,
    *,
    revision: str | None = None,
    progress: ProgressCallback = ignore_progress,
) -> Dataset:
    """Load one config of a release, on the Hub or on disk, into memory. A cached config loads offline.

    Args:
        repo_id: The dataset repo, as `OWNER/NAME`. If `revision` is None, a local release directory.
        name: The name of a config, or one of the derived configs `task_index` and `verification`.
        revision: A full commit id. It is required for a repo.
        progress: Called as `progress(stage, done, total)` during the download.

    Returns:
        The config's rows, in their published order.

    Raises:
        UsageError: `repo_id` is malformed, or is a `Path` although `revision` is set.
        UnavailableError: The config is not cached and the Hub cannot be reached.
        KcurError: `revision` is not a full commit id, the release or config does not exist, or the Parquet
            file does not match the manifest.
    """
    if revision is None:
        return read_consistently(Path(repo_id), lambda: _load_local_release(Path(repo_id), name))
    if not isinstance(repo_id, str):
        raise UsageError(f"`revision` applies only to a Hub repo, but {repo_id} is a path. Omit `revision`.")
    snapshot = Snapshot(repo_id, revision)
    entry = _get_entry(snapshot.read_manifest(), name)
    if not entry.parquet_path or not entry.parquet_sha256:
        raise KcurError(f"{snapshot} has no Parquet file for {name}. Use `kcur download` to get its JSONL.")
    # `load_dataset` is not used: when the Hub fails, it returns the cached rows of another revision.
    hashes = {entry.parquet_path: entry.parquet_sha256}
    [parquet_path] = snapshot.fetch_files(hashes, manifest_hashes=hashes, progress=progress).values()
    location, hint = f"{snapshot}/{entry.parquet_path}", "Ask the repo's owner to build and publish again."
    table = _read_parquet(parquet_path, entry.rows, location, hint)
    return _create_dataset(table, snapshot.repo_name, name, entry.parquet_sha256)


def _load_local_release(directory: Path, name: str) -> Dataset:
    if not directory.is_dir() or not is_curriculum(directory):
        raise KcurError(
            f"There is no release in {directory.absolute()}. Pass the output directory of `kcur build`, "
            "or pass `revision` to load a Hub repo."
        )
    entry = _get_entry(read_manifest(directory), name)
    if not entry.parquet_path or not entry.parquet_sha256:
        raise KcurError(
            f"{directory} has no Parquet file for {name}. Run `kcur build`, and load its output directory."
        )
    parquet_path = resolve_safe_path(directory, entry.parquet_path)
    hint = "Build or download the release again."
    if not parquet_path.exists():
        raise KcurError(f"{parquet_path} is missing. {hint}")
    if hash_file(parquet_path) != entry.parquet_sha256:
        raise KcurError(f"The SHA-256 of {parquet_path} differs from the manifest. {hint}")
    table = _read_parquet(parquet_path, entry.rows, str(parquet_path), hint)
    return _create_dataset(table, directory.resolve().name, name, entry.parquet_sha256)


def _get_entry(manifest: Manifest, name: str) -> ConfigEntry | DerivedConfigEntry:
    return manifest.derived_configs.get(name) or manifest.get_config(name)


def _read_parquet(parquet_path: Path, expected_row_count: int, location: str, hint: str) -> Table:
    try:
        with pq.ParquetFile(parquet_path) as parquet_file:
            # Reading a long text column in batches is several times faster than reading it at once.
            table = Table.from_batches(parquet_file.iter_batches(_BATCH_ROW_COUNT), parquet_file.schema_arrow)
    except (ArrowInvalid, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            raise  # A file system error. Arrow's OSError for a corrupt page has no errno.
        raise KcurError(f"{location} is not a valid Parquet file. {hint}") from None
    if table.num_rows != expected_row_count:
        raise KcurError(
            f"{location} has {table.num_rows:,} rows, but the manifest lists {expected_row_count:,}. {hint}"
        )
    return table


def _create_dataset(table: Table, dataset_name: str, config_name: str, parquet_sha256: str) -> Dataset:
    info = DatasetInfo(dataset_name=dataset_name, config_name=config_name)
    return Dataset(table, info=info, split=Split.TRAIN, fingerprint=parquet_sha256[:16])
