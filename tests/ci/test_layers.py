"""The import contracts in pyproject.toml, on a skeleton of the package."""

import os
import subprocess
import sys

import pytest

from ci import ROOT

pytest.importorskip("importlinter")

DOWNWARD = {
    "omnihal/__init__.py": "import omnihal.added",
    "omnihal/added/__init__.py": "",
    "omnihal/added/part.py": "import omnihal.models.part",
    "omnihal/models/__init__.py": "import omnihal.models.part",
    "omnihal/models/part.py": "import omnihal.runtime.part, omnihal.platforms",
    "omnihal/runtime/__init__.py": "",
    "omnihal/runtime/part.py": "import omnihal.platforms.part",
    "omnihal/platforms/__init__.py": "",
    "omnihal/platforms/part.py": "",
}


def lint(folder, files):
    for name, code in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(code)
    code = "from importlinter.cli import lint_imports_command; lint_imports_command()"
    command = [sys.executable, "-c", code, "--no-cache", "--config", ROOT / "pyproject.toml"]
    return subprocess.run(
        command, cwd=folder, env={**os.environ, "NO_COLOR": "1"}, capture_output=True, text=True
    )


def test_downward_imports_pass(tmp_path):
    result = lint(tmp_path, DOWNWARD)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    ("layer", "imported"),
    [
        ("platforms", "omnihal.runtime.part"),
        ("runtime", "omnihal.models"),
        ("models", "omnihal.added.part"),
        ("platforms", "omnihal"),
    ],
)
def test_an_upward_import_fails(layer, imported, tmp_path):
    result = lint(tmp_path, DOWNWARD | {f"omnihal/{layer}/upward.py": f"import {imported}"})
    assert result.returncode == 1
    assert f"omnihal.{layer}.upward -> {imported} " in result.stdout
