"""Calls of kcur on sources in memory. Each first creates its source in the same way as its baseline."""

import json
from pathlib import Path

from kernel_curriculum.sources.reader import read_source


def read_dataset(source: str) -> None:
    from datasets import load_from_disk

    read_source(load_from_disk(source))


def read_list(source: str) -> None:
    read_source([json.loads(line) for line in Path(source).read_bytes().splitlines()])
