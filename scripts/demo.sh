#!/usr/bin/env bash
# Sets up .venv, then validates, verifies, builds and loads the starter curriculum, and turns the raw tasks in
# examples/ into a repaired release. It needs no account and no GPU. Arguments, such as --no-sandbox on macOS,
# are passed to `kcur verify` and `kcur repair`.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/setup.sh verify
PATH=$PWD/.venv/bin:$PATH
scripts/main_job.sh "$@"

demo_directory=build/repair-demo
rm -rf "$demo_directory"
run_step() {
  printf '\n$ %s\n' "$*"
  "$@"
}
run_step kcur select examples/raw_tasks --name train --dir "$demo_directory"
run_step kcur repair "$demo_directory" --cpu --drop-unrepaired "$@"
cat >"$demo_directory/dataset_card/card.yaml" <<'YAML'
pretty_name: Repaired example tasks
license: apache-2.0
sources:
  - title: kernel-curriculum example tasks
    authors: the kernel-curriculum project
    license: apache-2.0
YAML
run_step kcur build "$demo_directory"

printf '\nThe dataset cards are release/README.md and %s/release/README.md.\n' "$demo_directory"
echo 'To use kcur yourself: source .venv/bin/activate'
