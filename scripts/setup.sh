#!/usr/bin/env bash
# Installs this checkout with the given extras into .venv, at the versions in constraints.txt.
#
#   scripts/setup.sh verify
#   PYTHON=python3.12 scripts/setup.sh verify,ray,serve,dev
set -euo pipefail
cd "$(dirname "$0")/.."

extras=${1:-verify}
python=${PYTHON:-python3}
stamp_file=.venv/.installed-$extras
expected_stamp="$PWD $(cat pyproject.toml constraints.txt | cksum)"

if [ -f "$stamp_file" ] && [ "$(cat "$stamp_file")" = "$expected_stamp" ]; then
  exit 0
fi

if ! .venv/bin/python -c 'import pip' 2>/dev/null; then
  if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "kcur needs Python 3.11 or later, but $python is missing or older. Set PYTHON, as in PYTHON=python3.12." >&2
    exit 3
  fi
  "$python" -m venv .venv
fi

echo "Installing kernel-curriculum[$extras] into .venv. With torch's CUDA build, this takes several GB." >&2
.venv/bin/python -m pip install --quiet --constraint constraints.txt --editable ".[$extras]"
echo "$expected_stamp" >"$stamp_file"
