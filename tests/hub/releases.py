"""Small releases to publish and download."""

import io
import json

import pyarrow as pa
import pyarrow.parquet as pq

import kernel_curriculum as kc
from kernel_curriculum.utils.files import hash_bytes
from tests.support import make_program, write_jsonl

REPO_ID = "ada/tasks"
CARD_YAML = """\
pretty_name: Test tasks
license: apache-2.0
sources:
  - {title: Test tasks, authors: The test suite, url: "https://example.org/tasks", license: apache-2.0}
changes: [None.]
"""


def make_tasks(*scales):
    return [
        {"_task_id": f"t{scale}", "ops": '["mul"]', "code": make_program(f"return x * {scale}")}
        for scale in scales
    ]


def build_release(directory, **configs):
    kc.add(
        [write_jsonl(directory / "new" / f"{name}.jsonl", rows) for name, rows in configs.items()], directory
    )
    (directory / "dataset_card" / "card.yaml").write_text(CARD_YAML)
    kc.build(directory)
    return directory / "release"


def get_requested_routes(hub):
    return [request.route for request in hub.requests]


def make_kernel_rlm_files(**configs):
    """Return a release in Kernel RLM's format, built without kcur. It has no card.yaml and no README hash."""
    files, entries = {"README.md": b"---\nlicense: cc-by-4.0\n---\n# Tasks\n"}, {}

    def hash_canonical_json(value):
        return hash_bytes(
            json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode()
        )

    for name, rows in configs.items():
        jsonl_path, parquet_path, parquet_buffer = (
            f"original/{name}.jsonl",
            f"data/{name}/train.parquet",
            io.BytesIO(),
        )
        pq.write_table(pa.Table.from_pylist(rows), parquet_buffer)
        files[jsonl_path] = "".join(json.dumps(row) + "\r\n" for row in rows).encode()
        files[parquet_path] = parquet_buffer.getvalue()
        entries[name] = {
            "rows": len(rows),
            "jsonl_path": jsonl_path,
            "jsonl_sha256": hash_bytes(files[jsonl_path]),
            "parquet_path": parquet_path,
            "parquet_sha256": hash_bytes(files[parquet_path]),
            "rows_sha256": hash_canonical_json(rows),
            "ordered_task_ids_sha256": hash_canonical_json([row["_task_id"] for row in rows]),
        }
    manifest = {
        "schema_version": 1,
        "upstream_repo": "lab/ops",
        "upstream_revision": None,
        "configs": entries,
    }
    return {**files, "manifest.json": json.dumps(manifest).encode()}
