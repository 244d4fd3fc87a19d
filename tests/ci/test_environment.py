"""The scripts that set up `.venv`, with stand-ins for a vendor's packages and for pip."""

import subprocess
import sys
import venv

import pytest

from ci import ROOT


def environment(folder, pip='[ "$1" != install ]'):
    """Its site-packages. `pip` is a shell script, which by default refuses to install."""
    venv.create(folder, symlinks=True)
    (folder / "bin" / "pip").write_text(f"#!/bin/sh\n{pip}\n")
    (folder / "bin" / "pip").chmod(0o755)
    (packages,) = folder.glob("lib/*/site-packages")
    return packages


def run(*command):
    return subprocess.check_output(command, cwd=ROOT, text=True).strip()


@pytest.fixture
def borrower(tmp_path):
    """The interpreter of an environment that was made from an active venv with a vendor's torch."""
    packages = environment(tmp_path / "active")
    (packages / "torch").mkdir()
    (packages / "torch" / "__init__.py").write_text("__version__ = '2.7.1+vendor'")
    # An editable install, which only a .pth file makes visible.
    (tmp_path / "checkout").mkdir()
    (tmp_path / "checkout" / "triton.py").write_text("__version__ = '3.2.0'")
    (packages / "triton.pth").write_text(str(tmp_path / "checkout"))
    environment(tmp_path / "made")
    run("sh", "ci/venv.sh", tmp_path / "active/bin/python", tmp_path / "made")
    return tmp_path / "made/bin/python"


def test_the_torch_and_triton_of_an_active_venv_are_used(borrower):
    code = "import torch, triton; print(torch.__version__, triton.__version__)"
    assert run(borrower, "-c", code) == "2.7.1+vendor 3.2.0"


def test_an_isolated_build_does_not_see_the_borrowed_packages(borrower, tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "pyproject.toml").write_text(
        "[build-system]\nrequires = []\nbuild-backend = 'backend'\nbackend-path = ['.']"
    )
    (project / "backend.py").write_text(
        "import importlib.util as util; exit(f'sees it: {bool(util.find_spec(\"torch\"))}')"
    )
    command = [sys.executable, "-m", "pip", "--python", borrower, "install", "--no-index", project]
    assert "sees it: False" in subprocess.run(command, capture_output=True, text=True).stderr


def test_without_a_torch_the_tested_release_is_installed(tmp_path):
    environment(tmp_path, pip='echo "$@"')
    assert run("sh", "ci/venv.sh", tmp_path / "bin/python", tmp_path).endswith(" torch==2.13.0")


@pytest.mark.parametrize(
    ("extras", "added"), [("", []), ("test|serve", ["pytest>=8", 'tomli; python_version < "3.11"'])]
)
def test_pip_is_never_asked_for_torch_or_for_another_numpy(tmp_path, extras, added):
    pip = 'case "$*" in list*) echo numpy==1.26.4; echo six==1;; *--requirement*) cat "$4";; esac'
    declared = [
        "torch>=2.7",
        "torchless",
        'pytest>=8; extra == "test"',
        'tomli; python_version < "3.11" and extra == "test"',
        'omnihal[serve]; extra == "test"',
        'ray; extra == "ray"',
    ]
    (installed := environment(tmp_path, pip) / "omnihal-0.dist-info").mkdir()
    (installed / "METADATA").write_text("".join(f"Requires-Dist: {line}\n" for line in declared))
    asked = run("sh", "ci/install.sh", tmp_path, extras).splitlines()
    assert asked == ["torchless", *added, "numpy==1.26.4"]
