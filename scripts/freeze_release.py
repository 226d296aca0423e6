"""Build a small release with this version of kcur, and save it in tests/fixtures for later versions to open.

    python scripts/freeze_release.py

Run it once for each version that changes a stored format. It needs the `verify` extra, and never overwrites a
frozen release. The release covers every part of the formats: a recipe, patches, each kind of attribution,
nested columns, and records with a defect and a failure.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from kernel_curriculum import __version__

REPOSITORY_ROOT = Path(__file__).parent.parent
CARD_YAML = """\
pretty_name: Frozen release
license: apache-2.0
description: A test fixture. Its tasks are model-written, and some are faulty on purpose.
sources:
  - title: Faulty examples
    authors: [the kernel-curriculum project]
    url: null
    license: apache-2.0
    revision: null
    configs: [faulty]
changes: Nothing else.
notes:
  faulty: Saved with CRLF, and with columns of every type.
"""
PROGRAM_TEMPLATE = """\
import torch


class Model(torch.nn.Module):
    def forward(self, x):
        return {}


def get_inputs():
    return [torch.randn(64, 64)]


def get_init_inputs():
    return []
"""
DEFECTIVE_ROWS = [
    {
        "_task_id": "tiny",
        "code": PROGRAM_TEMPLATE.format("torch.tanh(x) / 1000"),
        "seconds": 1e-05,
        "tags": ["é"],
    },
    {
        "_task_id": "raises",
        "code": PROGRAM_TEMPLATE.format("x @ x[:3]"),
        "seconds": 2,
        "meta": {"day": "2024-01-02"},
    },
    {"_task_id": "repaired", "code": PROGRAM_TEMPLATE.format("x"), "seed": 2**64 - 1, "kept": True},
]


def run_kcur(*args: str | Path, expected_exit_code: int = 0) -> None:
    exit_code = subprocess.run([sys.executable, "-m", "kernel_curriculum", *args]).returncode
    if exit_code != expected_exit_code:
        raise SystemExit(f"kcur {args[0]} exited with code {exit_code}, expected {expected_exit_code}.")


def main() -> None:
    fixture_directory = REPOSITORY_ROOT / "tests/fixtures/releases" / __version__
    if fixture_directory.exists():
        raise SystemExit(f"{fixture_directory} already exists. A frozen release is never overwritten.")
    with tempfile.TemporaryDirectory() as temp_directory:
        directory = Path(temp_directory, "curriculum")
        jsonl_path, patch_path = Path(temp_directory, "faulty.jsonl"), Path(temp_directory, "repair.py")
        jsonl_path.write_bytes("".join(json.dumps(row) + "\r\n" for row in DEFECTIVE_ROWS).encode())
        patch_path.write_text(PROGRAM_TEMPLATE.format("torch.cos(x)"))
        select_options = ["--name", "drawn", "--level", "L2", "--count", "2", "--seed", "1"]
        run_kcur("select", REPOSITORY_ROOT, *select_options, "--dir", directory)
        run_kcur("add", jsonl_path, "--dir", directory)
        (directory / "dataset_card/card.yaml").write_text(CARD_YAML)
        run_kcur("patch", "--task", "repaired", patch_path, "--reason", "It returned x.", "--dir", directory)
        run_kcur("verify", directory, "--cpu", expected_exit_code=1)
        run_kcur("build", directory)
        shutil.copytree(directory / "release", fixture_directory)


if __name__ == "__main__":
    main()
