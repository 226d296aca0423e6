#!/usr/bin/env bash
# Runs the tests that need verl and TRL. Arguments are passed to pytest.
#
# The trainers are installed into a second environment, which takes torch and kcur's dependencies from .venv.
# Set TRAINER_ENV to choose its directory. verl requires Python 3.12 or older.
set -euo pipefail
cd "$(dirname "$0")/.."

trainer_env=${TRAINER_ENV:-.venv/trainers}
site_script='import sysconfig; print(sysconfig.get_path("purelib"))'

.venv/bin/python -c 'import fastapi, pytest' 2>/dev/null || scripts/setup.sh verify,ray,serve,dev
[ -x "$trainer_env/bin/pip" ] || .venv/bin/python -m venv "$trainer_env"
.venv/bin/python -c "$site_script" >"$("$trainer_env/bin/python" -c "$site_script")/kcur-venv.pth"
"$trainer_env/bin/python" -m pip install --quiet verl==0.10.0 trl==1.21.1

PYTHONPATH=$PWD exec "$trainer_env/bin/python" -m pytest -m trainers tests/trainers "$@"
