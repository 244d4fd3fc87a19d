#!/bin/sh
# Makes a virtual environment that has a torch: ci/venv.sh PYTHON FOLDER
set -eu
python=$1 folder=$2
has_torch='import importlib.util; exit(not importlib.util.find_spec("torch"))'

"$python" -c 'import sys; sys.version_info >= (3, 10) or exit("omnihal needs Python 3.10: make PYTHON=python3.10")'
[ -e "$folder/bin/pip" ] || "$python" -m venv "$folder"
if "$folder/bin/python" -I -c "$has_torch"; then
    exit
elif ! "$python" -c "$has_torch"; then
    exec "$folder/bin/pip" install --quiet torch==2.13.0
fi

# PYTHON's torch may be a vendor's patched build, so its packages go on the path after the environment's own.
# --system-site-packages would miss those of an active venv. Each folder is written twice: addsitedir finds its
# editable installs, and the plain line lets pip hide it from isolated builds.
echo "Using the torch of $python"
"$folder/bin/pip" uninstall -qqy setuptools # Before Python 3.12, venv's old copy would hide the one that torch needs.
"$python" - "$folder" <<'END'
import importlib.util, pathlib, sys

torch_folder = str(pathlib.Path(importlib.util.find_spec("torch").origin).parents[1])
lent = [path for path in sys.path if path.endswith("-packages") or path == torch_folder]
pth = pathlib.Path(sys.argv[1], "lib/python%d.%d/site-packages/borrowed.pth" % sys.version_info[:2])
pth.write_text("".join(f"{path}\nimport site; site.addsitedir({path!a})\n" for path in lent))
END
