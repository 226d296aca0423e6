#!/usr/bin/env bash
# Sets up .venv, then runs the tests. Arguments are passed to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/setup.sh verify,ray,serve,dev
exec .venv/bin/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile "$@"
