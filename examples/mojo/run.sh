#!/usr/bin/env bash
# Installs omnihal, the backend and this plugin into a venv of their own, and runs the test.
# Usage: run.sh [VENV]. The backend keeps its compiled kernels in the venv, so a second run is quick.
set -euo pipefail

here=$(cd "$(dirname "$0")" && pwd)
root=$(cd "$here/../.." && pwd)
venv=${1:-$root/.venv-mojo}

[ -x "$venv/bin/python" ] || "${PYTHON:-python3}" -m venv "$venv"
"$venv/bin/python" -m pip install --quiet torch==2.13.0
"$venv/bin/python" -m pip install --quiet --editable "$root" --editable "${here}[test]"
"$venv/bin/python" -m pytest -p no:cacheprovider --capture=no "$here/tests"
