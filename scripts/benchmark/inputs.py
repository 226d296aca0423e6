"""The input files of the benchmark jobs, for any task count. Each file is generated on first access."""

import gzip
import json
import random
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import count, islice
from pathlib import Path
from typing import Any

import msgspec
import pyarrow.json
import pyarrow.parquet

from kernel_curriculum import add, build
from kernel_curriculum.curriculum.layout import CARD_FILE
from kernel_curriculum.findings.record_store import RECORDS_FILE, RecordStore, read_records
from kernel_curriculum.sources.reader import read_source
from kernel_curriculum.tasks.task import hash_code

from .programs import Sample, iter_synthetic_samples

CONFIG_NAME = "tasks"
SOURCE_FORMATS = ("json", "csv", "jsonl.gz", "saved", "verl.parquet")
"""`saved` is a `save_to_disk` directory, and `verl.parquet` has `arrow.json` columns."""
_EVALUATION_TASK_COUNT = 250
_CARD_YAML = """\
pretty_name: Benchmark
license: other
sources: [{title: Benchmark input, authors: its authors, license: other}]
"""


def format_task_id(index: int) -> str:
    return f"task-{index:07}"


@dataclass
class BenchmarkInputs:
    directory: Path
    task_count: int
    seed: int
    source: str | None
    """A source whose tasks are repeated up to `task_count`, or None for synthetic tasks."""
    source_records: Path | None
    include_floats: bool

    @cached_property
    def jsonl_path(self) -> Path:
        return self._write_jsonl(f"{CONFIG_NAME}.jsonl", (row for row, _ in self._iter_samples()))

    @cached_property
    def edited_jsonl_path(self) -> Path:
        """The same tasks, with 1% changed and 0.1% removed."""
        rows = (
            row | {"code": row["code"] + "# Edited.\n"} if index % 100 == 1 else row
            for index, (row, _) in enumerate(self._iter_samples())
            if index % 1000
        )
        return self._write_jsonl("edited.jsonl", rows)

    @cached_property
    def evaluation_path(self) -> Path:
        """A subset of the tasks, with one variable renamed."""
        samples = islice(self._iter_samples(), 0, None, max(self.task_count // _EVALUATION_TASK_COUNT, 10))
        rows = (row | {"code": row["code"].replace("batch_size", "batch")} for row, _ in samples)
        return self._write_jsonl("evaluation.jsonl", rows)

    @cached_property
    def records_path(self) -> Path:
        records = (msgspec.to_builtins(record) for _, record in self._iter_samples() if record)
        return self._write_jsonl("records.jsonl", records)

    @cached_property
    def parquet_path(self) -> Path:
        return _convert_to_parquet(self.jsonl_path)

    @cached_property
    def edited_parquet_path(self) -> Path:
        return _convert_to_parquet(self.edited_jsonl_path)

    def export_tasks(self, format_name: str) -> Path:
        """Write the tasks in one of `SOURCE_FORMATS`, and return the path."""
        from datasets import Dataset, Features, Json

        path = self.directory / f"exported.{format_name}"
        rows = [row for row, _ in self._iter_samples()]
        if format_name == "json":
            path.write_text(json.dumps(rows))
        elif format_name == "jsonl.gz":
            path.write_bytes(gzip.compress(self.jsonl_path.read_bytes(), compresslevel=6))
        elif format_name == "csv":
            Dataset.from_list(rows).to_csv(path)
        elif format_name == "saved":
            Dataset.from_list(rows).save_to_disk(path)
        else:
            verl_rows = [
                {
                    "reward_model": {"ground_truth": row["code"]},
                    "extra_info": {"uuid": row["_task_id"], "entry_point": "Model", "ops": row.get("ops")},
                }
                for row in rows
            ]
            Dataset.from_list(verl_rows, Features(reward_model=Json(), extra_info=Json())).to_parquet(path)
        return path

    @cached_property
    def patch_path(self) -> Path:
        path = self.directory / "repair.py"
        path.write_text(next(self._iter_samples())[0]["code"] + "# Repaired.\n", encoding="utf-8")
        return path

    @cached_property
    def curriculum_directory(self) -> Path:
        directory = self.directory / "curriculum"
        add(self.jsonl_path, directory)
        (directory / CARD_FILE).write_text(_CARD_YAML)
        return directory

    @cached_property
    def verified_curriculum_directory(self) -> Path:
        directory = self.directory / "verified"
        shutil.copytree(self.curriculum_directory, directory)
        shutil.copyfile(self.records_path, directory / RECORDS_FILE)
        return directory

    @cached_property
    def release_directory(self) -> Path:
        directory = self.directory / "built"
        shutil.copytree(self.curriculum_directory, directory)
        return build(directory).output

    def _iter_samples(self) -> Iterator[Sample]:
        rng = random.Random(self.seed)
        samples = self._iter_source_copies(self.source) if self.source else iter_synthetic_samples(rng)
        for index, (row, record) in enumerate(islice(samples, self.task_count)):
            row["_task_id"] = format_task_id(index)
            if self.include_floats:  # The range includes small values, which are written with an exponent.
                row["seconds"] = 10 ** rng.uniform(-6, 1)
            yield row, record and msgspec.structs.replace(record, task_ids=[row["_task_id"]])

    def _iter_source_copies(self, source: str) -> Iterator[Sample]:
        """Repeat the source's tasks indefinitely. Copies differ in one constant, as size variants would."""
        tasks = read_source(source).tasks
        random.Random(self.seed).shuffle(tasks)
        records = read_records(self.source_records) if self.source_records else RecordStore()
        for copy_index in count():
            for task in tasks:
                code = f"{task.code}\nvariant = {copy_index}\n"
                record = records.get_best_record(task.code_sha256)
                if record:
                    syntax_sha256 = hash_code(f"{record.syntax_sha256} {copy_index}")
                    record = msgspec.structs.replace(
                        record, code_sha256=hash_code(code), syntax_sha256=syntax_sha256
                    )
                yield task.row | {"code": code}, record

    def _write_jsonl(self, file_name: str, rows: Iterable[dict[str, Any]]) -> Path:
        path = self.directory / file_name
        with path.open("w") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)
        return path


def _convert_to_parquet(jsonl_path: Path) -> Path:
    parquet_path = jsonl_path.with_suffix(".parquet")
    pyarrow.parquet.write_table(pyarrow.json.read_json(jsonl_path), parquet_path)
    return parquet_path
