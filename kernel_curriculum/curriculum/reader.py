"""Read access to a curriculum on disk."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from msgspec.structs import asdict

from ..errors import KcurError
from ..tasks.task import Task
from ..utils.files import hash_file
from .manifest import Manifest, read_manifest
from .metadata.attribution import get_inherited_attributions
from .metadata.card import Attribution, Card, parse_card, read_card_text
from .rows.jsonl_reader import JsonlRow
from .validate import create_scanner, find_config_problems


@dataclass(frozen=True)
class Curriculum:
    """A curriculum whose configs are read on demand and validated against the manifest."""

    directory: Path
    manifest: Manifest

    @cached_property
    def card(self) -> Card:
        return parse_card(read_card_text(self.directory, self.manifest))

    def iter_rows(self, config_name: str) -> Iterator[JsonlRow]:
        """Yield the rows of a config. The caller must exhaust the iterator before it trusts any row.

        Raises:
            KcurError: The config is invalid or differs from the manifest. This is raised after the last row.
        """
        entry = self.manifest.get_config(config_name)
        scanner = create_scanner(self.directory, config_name)
        for batch in scanner.iter_batches():
            yield from batch.iter_rows()
        if problems := find_config_problems(self.directory, scanner, asdict(entry)):
            if read_manifest(self.directory).configs.get(config_name) != entry:
                raise KcurError(
                    f"Another command changed the config {config_name} of {self.directory} while it was "
                    "being read. Run the command again."
                )
            raise KcurError(f"The config {config_name} of {self.directory} is not valid.", problems)

    def read_tasks(
        self, config_name: str, cache: dict[tuple[object, ...], list[Task]] | None = None
    ) -> list[Task]:
        """Read and validate the tasks of a config.

        Args:
            config_name: The config to read.
            cache: Previously read configs, keyed by their checksums. On a hit, the file is hashed but not
                parsed. On a miss, the tasks are added.
        """
        entry = self.manifest.get_config(config_name)
        cache_key = entry.rows, entry.jsonl_sha256, entry.rows_sha256, entry.ordered_task_ids_sha256
        if cache and cache_key in cache:
            path = create_scanner(self.directory, config_name).path
            if hash_file(path) == entry.jsonl_sha256:
                return cache[cache_key]
        tasks = [
            Task(row.values["_task_id"], row.values["code"], row.values)
            for row in self.iter_rows(config_name)
        ]
        if cache is not None:
            cache[cache_key] = tasks
        return tasks

    def get_attributions(self, config_name: str) -> list[Attribution | None]:
        """Return the value of `ConfigUpdate.attributions` for tasks that are copied from this config."""
        self.manifest.get_config(config_name)  # This raises an error for an unknown name.
        return get_inherited_attributions(config_name, self.manifest, self.card)


def open_curriculum(directory: str | Path) -> Curriculum:
    return Curriculum(Path(directory), read_manifest(Path(directory)))
