#!/bin/sh
# Installs this checkout, and leaves the environment's torch, Triton and NumPy alone: ci/install.sh FOLDER 'test|serve'
set -eu
folder=$1 extras=${2:-}

"$folder/bin/pip" install --quiet --no-deps --editable .
"$folder/bin/python" -I -c 'import importlib.metadata as m; print(*m.requires("omnihal"), sep="\n")' >"$folder/declared.txt"
{
    # pip is not asked for torch, since it would then enforce torch's own pin on Triton.
    sed -E "/^(torch|omnihal)[^a-z0-9_-]/d; s/(;| and) extra == \"(${extras:-none})\"//; /extra ==/d" "$folder/declared.txt"
    # A vendor's torch is built against the NumPy beside it.
    "$folder/bin/pip" list --format=freeze | sed -n '/^numpy==/p'
} >"$folder/requirements.txt"
"$folder/bin/pip" install --quiet --requirement "$folder/requirements.txt"
