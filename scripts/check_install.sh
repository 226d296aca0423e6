#!/usr/bin/env bash
# Installs the last commit into a clean environment outside the checkout, and tests it there.
#
#   scripts/check_install.sh wheel    installs a wheel without torch, then with torch, and runs main_job.sh
#   scripts/check_install.sh git      does the same from a git URL
#   scripts/check_install.sh lowest   runs the tests on the lowest versions that pyproject.toml allows
#
# Set PYTHON to choose the interpreter. Other arguments, such as torch==2.13.0, are passed to pip install.
set -euo pipefail

install_mode=${1:-}
if [[ ! $install_mode =~ ^(wheel|git|lowest)$ ]]; then
  echo "usage: $0 wheel|git|lowest [PIP ARGUMENT...]" >&2
  exit 2
fi
shift

repository_root=$(cd "$(dirname "$0")/.." && pwd)
scratch_directory=$(mktemp -d)
trap 'rm -rf "$scratch_directory"' EXIT
cd "$scratch_directory"
git clone --quiet "$repository_root" clone
"${PYTHON:-python3}" -m venv env
PATH=$scratch_directory/env/bin:$PATH
unset PYTHONPATH

if [ "$install_mode" = lowest ]; then
  cd clone
  python - >../lowest.txt <<'PYTHON'
import tomllib

with open("pyproject.toml", "rb") as file:
    project = tomllib.load(file)["project"]
for requirements in (project["dependencies"], *project["optional-dependencies"].values()):
    print("\n".join(requirements).replace(">=", "=="))
PYTHON
  pip install --quiet --constraint ../lowest.txt --editable ".[verify,ray,serve,dev]" "$@"
  kcur env
  pytest --quiet -rfEs
  exit
fi

url=git+file://localhost$scratch_directory/clone # pip 23 rejects a git URL without a host.
if [ "$install_mode" = wheel ]; then
  pip wheel --quiet --no-deps ./clone
  url=file://$(echo "$scratch_directory"/*.whl)
fi
mkdir starter
cp -r clone/{manifest.json,original,dataset_card} starter
cd starter

pip install --quiet "kernel-curriculum @ $url"
kcur build
kcur report -o ../report.html
# Without the verify extra, the command must exit with code 3.
exit_code=0
kcur verify --cpu || exit_code=$?
[ "$exit_code" = 3 ]

pip install --quiet "kernel-curriculum[verify] @ $url" "$@"
rm -rf ../clone
"$repository_root/scripts/main_job.sh"
