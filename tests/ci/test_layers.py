"""The import contracts in pyproject.toml, on a copy of the package with wrong imports added."""

import os
import shutil
import subprocess
import sys

import pytest

from ci import ROOT

pytest.importorskip("importlinter")

UPWARD = [
    ("platforms.planted", "omnihal.runtime.errors"),
    ("platforms.planted_too", "omnihal"),
    ("platforms.ops.planted", "omnihal.platforms.devices"),
    ("runtime.kv.planted", "omnihal.runtime.worker"),
    ("runtime.kv.planted_too", "omnihal.models"),
    ("models.planted", "omnihal.plan"),
    ("planted", "omnihal.server"),
    ("server.planted", "omnihal.cli"),
]
CIRCLE = [("audio.one", "omnihal.audio.other"), ("audio.other", "omnihal.audio.one")]


@pytest.fixture(scope="module")
def complaints(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layers")
    shutil.copytree(ROOT / "omnihal", folder / "omnihal", ignore=shutil.ignore_patterns("__pycache__"))
    for module, imported in UPWARD + CIRCLE:
        (folder / "omnihal" / f"{module.replace('.', '/')}.py").write_text(f"import {imported}")
    code = "from importlinter.cli import lint_imports_command; lint_imports_command()"
    command = [sys.executable, "-c", code, "--no-cache", "--config", ROOT / "pyproject.toml"]
    variables = {**os.environ, "NO_COLOR": "1", "COLUMNS": "200"}
    result = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    assert result.returncode == 1
    return result.stdout


@pytest.mark.parametrize(("module", "imported"), UPWARD)
def test_an_upward_import_fails(complaints, module, imported):
    assert f"omnihal.{module} -> {imported} " in complaints


def test_a_circle_fails(complaints):
    assert "No cycles are allowed in omnihal.audio" in complaints
