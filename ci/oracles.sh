#!/usr/bin/env bash
# Has each quantised format's own library write and read a checkpoint. They get an environment of their own.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=.venv-oracles
folder=$(mktemp -d)
trap 'rm -r "$folder"' EXIT

sh ci/venv.sh python "$venv"
"$venv/bin/pip" install --quiet accelerate compressed-tensors auto-round
"$venv/bin/pip" install --quiet --no-deps autoawq # Only its packing code runs.
"$venv/bin/python" -m ci.oracles "$folder"
"$venv/bin/python" -m pytest -q -p no:cacheprovider tests/runtime/loading/test_quantised_formats.py \
    --quantised-checkpoints "$folder" "$@"
