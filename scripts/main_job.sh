#!/usr/bin/env bash
# Validates, verifies on the CPU, builds and loads the curriculum in the current directory, using the kcur and
# python on PATH. Arguments are passed to `kcur verify`.
set -euo pipefail

run_step() {
  printf '\n$ %s\n' "$*"
  "$@"
}

run_step kcur validate
run_step kcur verify --cpu "$@"
run_step kcur build

# A temporary cache ensures that the rows come from this build, and leaves the user's cache unchanged.
cache_directory=$(mktemp -d)
trap 'rm -rf "$cache_directory"' EXIT
echo
HF_HOME=$cache_directory HF_DATASETS_CACHE=$cache_directory HF_HUB_OFFLINE=1 \
  HF_DATASETS_DISABLE_PROGRESS_BARS=1 python - <<'PYTHON'
import json
import pathlib

import datasets

for name, entry in json.loads(pathlib.Path("manifest.json").read_bytes())["configs"].items():
    dataset = datasets.load_dataset("./release", name=name, split="train")
    expected_rows = map(json.loads, pathlib.Path(entry["jsonl_path"]).read_bytes().splitlines())
    if dataset.to_list() != list(expected_rows):
        raise SystemExit(f"The loaded rows of {name} differ from {entry['jsonl_path']}.")
    print(f'load_dataset("./release", name="{name}", split="train"): {len(dataset)} tasks, identical to the JSONL')
PYTHON
