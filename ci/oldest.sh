#!/usr/bin/env bash
# Installs the wheel over the versions of a MUSA vendor image, speaks, and checks that none has changed.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
venv=$root/.venv-oldest # Kept between runs, since that torch is several gigabytes.
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
cd "$scratch"

[ -e "$venv/bin/pip" ] || PYENV_VERSION=3.10 python3.10 -m venv "$venv" ||
    { echo "this job needs python3.10 on the path" && exit 1; }
versions() { "$venv/bin/pip" list --format=freeze | grep -E '^(torch|numpy)=='; }
"$venv/bin/pip" install --quiet torch==2.7.1 'numpy==1.26.*'
versions >before

python -m build --quiet --outdir . "$root"
"$venv/bin/pip" uninstall --quiet --yes omnihal # pip would keep an earlier run's copy, of the same version.
"$venv/bin/pip" install --quiet ./*.whl
versions | diff before -

"$venv/bin/python" -I "$root/ci/oldest_speech.py"
"$venv/bin/omnihal" check --device cpu

# The simulator must refuse this torch, as a user's mistake (status 2).
status=0
"$venv/bin/omnihal" generate tiny-text Hello --random-weights --device sim 2>refusal || status=$?
cat refusal
[ "$status" = 2 ]
grep -q "needs torch 2.11" refusal
