"""Reads sources on the Hub, given as `hf://datasets/OWNER/NAME@COMMIT[/PATH]`."""

import re
import shutil
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from ..curriculum.layout import CARD_FILE, MANIFEST_FILE, README_FILE
from ..curriculum.manifest import Manifest
from ..curriculum.metadata.card import Attribution, infer_card_text, parse_card
from ..errors import KcurError, UsageError
from ..findings.record_store import RECORDS_FILE
from ..hub.snapshot import Snapshot
from ..progress import ProgressCallback
from ..utils.files import read_text
from .discovery import (
    SUPPORTED_FORMATS,
    find_task_files,
    group_shards_by_config,
    is_program,
    is_supported_file,
    strip_suffix,
)
from .local import read_curriculum, read_files, select_configs
from .source import ParseCache, Source

_URL_PATTERN = re.compile(
    r"hf://datasets/(?P<repo_id>[^/@]+/[^/@]+)(?:@(?P<commit>[^/]*))?(?:/(?P<path>.*))?"
)


def read_hub_source(
    url: str,
    requested_configs: Collection[str],
    code_column: str | None,
    progress: ProgressCallback,
    parse_cache: ParseCache | None,
) -> Source:
    """Download and read the source at `url`. The other arguments are those of `open_source`."""
    match = _URL_PATTERN.fullmatch(url)
    if not match:
        raise UsageError(f"{url} is not a Hub source. Use the form hf://datasets/OWNER/NAME@COMMIT[/PATH].")
    snapshot = Snapshot(match["repo_id"], match["commit"])
    path_in_repo = (match["path"] or "").strip("/")
    if not path_in_repo and MANIFEST_FILE in snapshot.files:
        source = _read_release(snapshot, requested_configs, progress, parse_cache)
    else:
        source = _read_repo_files(
            snapshot, path_in_repo, requested_configs, code_column, progress, parse_cache
        )
    return replace(
        source, repo_id=match["repo_id"], commit=snapshot.commit, path_in_repo=path_in_repo or None
    )


def _read_release(
    snapshot: Snapshot,
    requested_configs: Collection[str],
    progress: ProgressCallback,
    parse_cache: ParseCache | None,
) -> Source:
    manifest = snapshot.read_manifest()
    config_names = select_configs(manifest.configs, requested_configs, str(snapshot))
    paths = [path for path in (MANIFEST_FILE, CARD_FILE, README_FILE, RECORDS_FILE) if path in snapshot.files]
    paths += [manifest.configs[name].jsonl_path for name in config_names]
    cached_files = snapshot.fetch_files(paths, manifest_hashes=manifest.get_file_hashes(), progress=progress)
    # The Hub cache consists of symlinks, which the curriculum reader rejects, so the files are copied.
    with TemporaryDirectory() as temp_directory:
        for path in cached_files.keys() - {RECORDS_FILE}:
            Path(temp_directory, path).parent.mkdir(exist_ok=True)
            shutil.copyfile(cached_files[path], Path(temp_directory, path))
        source = read_curriculum(Path(temp_directory), config_names, parse_cache)
        attributions = {name: source.get_attributions(name) for name in config_names}
    return replace(
        source,
        name=snapshot.repo_name,
        curriculum_directory=None,
        records_path=cached_files.get(RECORDS_FILE),
        get_attributions=attributions.__getitem__,
    )


def _read_repo_files(
    snapshot: Snapshot,
    path_in_repo: str,
    requested_configs: Collection[str],
    code_column: str | None,
    progress: ProgressCallback,
    parse_cache: ParseCache | None,
) -> Source:
    is_file = path_in_repo in snapshot.files
    directory = path_in_repo.rpartition("/")[0] if is_file else path_in_repo
    prefix = f"{directory}/" if directory else ""
    file_name = path_in_repo.rpartition("/")[2]

    def fetch_files(paths: list[str]) -> dict[str, Path]:
        cached_files = snapshot.fetch_files([prefix + path for path in paths], progress=progress)
        return {path: cached_files[prefix + path] for path in paths}

    if is_file:
        relative_paths = [file_name] if is_supported_file(file_name) else []
    else:
        all_paths = [path.removeprefix(prefix) for path in snapshot.files if path.startswith(prefix)]
        relative_paths = find_task_files(all_paths, fetch_files, is_hub=True)
    if not relative_paths:
        location = f" at {path_in_repo}" if path_in_repo else ""
        raise KcurError(
            f"{snapshot} has no {SUPPORTED_FORMATS} file{location}. Check the path and the commit."
        )
    required_paths = relative_paths
    if not is_program(relative_paths[0]):
        shards_by_config = group_shards_by_config(relative_paths)
        if len(shards_by_config) > 1:
            config_names = select_configs(shards_by_config, requested_configs, str(snapshot))
            required_paths = [shard for name in config_names for shard in shards_by_config[name]]
    cached_files = fetch_files(required_paths)
    # The files of other configs are never opened, but config names are derived from all of the paths.
    files = {path: cached_files.get(path, Path(path)) for path in relative_paths}
    source_name = strip_suffix(file_name) or snapshot.repo_name
    root_url = f"{snapshot}/{directory}".rstrip("/")
    source = read_files(source_name, files, root_url, requested_configs, code_column, parse_cache)
    return replace(source, get_attributions=lambda config_name: [_infer_attribution(snapshot)])


def _infer_attribution(snapshot: Snapshot) -> Attribution | None:
    """Attribute the files to the repository's owner, if the README's header names exactly one license."""
    # A release has an attribution for each config, which often names someone other than the owner.
    if README_FILE not in snapshot.files or MANIFEST_FILE in snapshot.files:
        return None
    readme_path = snapshot.fetch_files([README_FILE])[README_FILE]
    manifest = Manifest(upstream_repo=snapshot.repo_id, upstream_revision=snapshot.commit)
    try:
        [attribution] = parse_card(infer_card_text(manifest, read_text(readme_path))).sources or []
    except KcurError:  # The header is malformed or lists several licenses, so the user must fill in the card.
        return None
    return attribution if attribution.license else None
