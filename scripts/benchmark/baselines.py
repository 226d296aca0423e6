"""The scripts that a user would write without kcur. None does more work than the corresponding command.

Each imports its libraries lazily, so that its time excludes the imports of the others. The benchmark prints
the docstrings of the public functions, so each must be one line.
"""

import hashlib
import json
from pathlib import Path
from typing import Any

JsonObject = dict[str, Any]

_TASK_SCHEMA_PATH = Path(__file__).parents[2] / "kernel_curriculum/curriculum/schemas/task.json"
_TOLERANCE = 1e-2


def _parse_jsonl(data: bytes) -> list[JsonObject]:
    return [json.loads(line) for line in data.splitlines()]


def _hash_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _hash_json(value: object) -> str:
    return _hash_bytes(json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode())


def _compute_checksums(data: bytes, rows: list[JsonObject]) -> JsonObject:
    return {
        "rows": len(rows),
        "jsonl_sha256": _hash_bytes(data),
        "rows_sha256": _hash_json(rows),
        "ordered_task_ids_sha256": _hash_json([row["_task_id"] for row in rows]),
    }


def _validate_rows(rows: list[JsonObject]) -> None:
    from jsonschema import Draft202012Validator

    validator = Draft202012Validator(json.loads(_TASK_SCHEMA_PATH.read_bytes()))
    if not all(map(validator.is_valid, rows)) or len({row["_task_id"] for row in rows}) < len(rows):
        raise SystemExit("A row violates the task schema or has a duplicate _task_id.")


def _read_config(directory: str) -> tuple[bytes, list[JsonObject], JsonObject]:
    """Return the bytes, rows and checksums of a curriculum's only config, checked against the manifest."""
    [entry] = json.loads(Path(directory, "manifest.json").read_bytes())["configs"].values()
    data = Path(directory, entry["jsonl_path"]).read_bytes()
    rows = _parse_jsonl(data)
    checksums = _compute_checksums(data, rows)
    if not checksums.items() <= entry.items():
        raise SystemExit(f"The checksums of {entry['jsonl_path']} differ from the manifest.")
    return data, rows, checksums


def _write_config(directory: str, data: bytes, checksums: JsonObject) -> None:
    Path(directory, "original").mkdir(parents=True, exist_ok=True)
    Path(directory, "original/tasks.jsonl").write_bytes(data)
    Path(directory, "manifest.json").write_text(json.dumps(checksums))


def _read_assessments(records_path: str | Path) -> dict[str, JsonObject]:
    """Return each program's status, passing trivial outputs and profile, keyed by code hash."""
    assessments = {}
    for record in _parse_jsonl(Path(records_path).read_bytes()):
        mode_margins = record["audit"]["margins"].values() if record["audit"] else ()
        profile = record["profile"] or {}
        assessments[record["code_sha256"]] = {
            "status": record["status"],
            "defects": [
                name
                for name in ("zeros", "constant", "input")
                if any(margins[name] <= _TOLERANCE for margins in mode_margins)
            ],
            **{name: profile.get(name) for name in ("flops", "parameters", "operators")},
        }
    return assessments


def add_config(jsonl_path: str, directory: str) -> None:
    """Parse with json, check with jsonschema, check that ids are unique, hash and copy."""
    data = Path(jsonl_path).read_bytes()
    rows = _parse_jsonl(data)
    _validate_rows(rows)
    _write_config(directory, data, _compute_checksums(data, rows))


def validate_curriculum(directory: str) -> None:
    """Parse with json, check the hashes, check with jsonschema, and check that ids are unique."""
    _validate_rows(_read_config(directory)[1])


def build_release(directory: str, output_directory: str) -> None:
    """Check the hashes, write Parquet with `Dataset`, and read it back. No schema check, card or index."""
    from datasets import Dataset
    from pyarrow.parquet import read_table

    data, rows, checksums = _read_config(directory)
    tables = {"tasks": rows}
    if (records_path := Path(directory, "verification.jsonl")).exists():
        assessments = _read_assessments(records_path)
        tables["verification"] = [assessments[_hash_bytes(row["code"].encode())] for row in rows]
        Path(output_directory).mkdir()
        Path(output_directory, records_path.name).write_bytes(records_path.read_bytes())
    for name, table in tables.items():
        parquet_path = Path(output_directory, f"{name}.parquet")
        Dataset.from_list(table).to_parquet(parquet_path)
        if read_table(parquet_path).to_pylist() != table:
            raise SystemExit(f"{parquet_path} does not contain the rows that were written.")
        checksums[name] = _hash_bytes(parquet_path.read_bytes())
    _write_config(output_directory, data, checksums)


def select_tasks(source: str, records_path: str, directory: str, exclude: str | None = None) -> None:
    """Read with pyarrow, deduplicate by `ast.dump`, and exclude by AST node types. No schema check."""
    import ast

    from pyarrow.parquet import read_table

    def compute_signature(tree: ast.AST) -> str:
        return " ".join(getattr(node, "attr", type(node).__name__) for node in ast.walk(tree))

    evaluation_rows = _parse_jsonl(Path(exclude).read_bytes()) if exclude else []
    excluded_signatures = {compute_signature(ast.parse(row["code"])) for row in evaluation_rows}
    assessments, rows_by_syntax = _read_assessments(records_path), {}
    for row in read_table(source).to_pylist():
        assessment = assessments[_hash_bytes(row["code"].encode())]
        if assessment["status"] == "ok" and not assessment["defects"]:
            tree = ast.parse(row["code"])
            if not (excluded_signatures and compute_signature(tree) in excluded_signatures):
                rows_by_syntax.setdefault(ast.dump(tree), row)
    data = "".join(json.dumps(row) + "\n" for row in rows_by_syntax.values()).encode()
    _write_config(directory, data, _compute_checksums(data, list(rows_by_syntax.values())))


def patch_task(directory: str, task_id: str, code_path: str) -> None:
    """Check the old hashes, replace one line, check with jsonschema, and compute the new hashes."""
    data, rows, _ = _read_config(directory)
    index = [row["_task_id"] for row in rows].index(task_id)
    rows[index]["code"] = Path(code_path).read_text(encoding="utf-8")
    _validate_rows(rows)
    lines = data.splitlines(keepends=True)
    lines[index] = json.dumps(rows[index]).encode() + b"\n"
    data = b"".join(lines)
    _write_config(directory, data, _compute_checksums(data, rows))


def _print_changes(old_rows: list[JsonObject], new_rows: list[JsonObject]) -> None:
    import difflib

    old, new = ({row["_task_id"]: row for row in rows} for rows in (old_rows, new_rows))
    print("added:", new.keys() - old.keys(), "removed:", old.keys() - new.keys())
    common_ids = [task_id for task_id in new if task_id in old]
    print("reordered:", common_ids != [task_id for task_id in old if task_id in new])
    for task_id in common_ids:
        if old[task_id] != new[task_id]:
            old_lines, new_lines = old[task_id]["code"].split("\n"), new[task_id]["code"].split("\n")
            print(*difflib.unified_diff(old_lines, new_lines), sep="\n")


def diff_jsonl(old_path: str, new_path: str) -> None:
    """Parse with json, and compare with dicts and difflib. No validation, and no list of moved tasks."""
    _print_changes(_parse_jsonl(Path(old_path).read_bytes()), _parse_jsonl(Path(new_path).read_bytes()))


def diff_parquet(old_path: str, new_path: str) -> None:
    """Read with pyarrow, and compare with dicts and difflib. No validation, and no list of moved tasks."""
    from pyarrow.parquet import read_table

    _print_changes(read_table(old_path).to_pylist(), read_table(new_path).to_pylist())


def write_report(source: str, records_path: str, output_path: str) -> None:
    """Join the tasks and records in pandas, and call `to_html`. No charts, search or tolerance curve."""
    import pandas

    tasks, assessments = pandas.read_parquet(source), _read_assessments(records_path)
    assessment_table = pandas.DataFrame([assessments[_hash_bytes(code.encode())] for code in tasks.code])
    tasks.join(assessment_table).to_html(output_path)


def read_rows(source: str) -> list[JsonObject]:
    """Call `Dataset.from_json`, `from_csv`, `from_parquet` or `load_from_disk`, and `to_list`. No checks."""
    from datasets import Dataset, load_from_disk

    suffix = Path(source).suffix
    if suffix == ".saved":
        return load_from_disk(source).to_list()
    reader = {".csv": Dataset.from_csv, ".parquet": Dataset.from_parquet}.get(suffix, Dataset.from_json)
    return reader(source, cache_dir="out").to_list()


def convert_rows(source: str) -> None:
    """Parse with json, and call `Dataset.from_list`. No checks."""
    from datasets import Dataset

    Dataset.from_list(_parse_jsonl(Path(source).read_bytes()))


def load_local_config(repo_id: str, name: str) -> None:
    """Call `load_dataset` on the directory, with an empty cache. No hash check."""
    from datasets import load_dataset

    load_dataset(repo_id, name=name, split="train", cache_dir="out")


def publish_release(release_directory: str, repo_id: str) -> None:
    """Call `create_repo` and `upload_folder`. No checks before or after."""
    from huggingface_hub import create_repo, upload_folder

    create_repo(repo_id, repo_type="dataset", private=True, exist_ok=True)
    upload_folder(repo_id=repo_id, repo_type="dataset", folder_path=release_directory)


def download_release(repo_id: str, revision: str, output: str, config: str | None = None) -> None:
    """Call `snapshot_download` for all files, or for one JSONL file and the manifest. No hash check."""
    from huggingface_hub import snapshot_download

    patterns = ["manifest.json", f"original/{config}.jsonl"] if config else None
    snapshot_download(
        repo_id, repo_type="dataset", revision=revision, local_dir=output, allow_patterns=patterns
    )


def load_config(repo_id: str, name: str, revision: str) -> None:
    """Call `load_dataset`. No hash check."""
    from datasets import load_dataset

    load_dataset(repo_id, name=name, split="train", revision=revision)
