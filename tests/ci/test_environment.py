import subprocess
import sys
import venv
from pathlib import Path

from ci import ROOT
from ci.environment import Environment, without_torch


def bare_environment(folder):
    venv.create(folder, symlinks=True)
    return Environment(folder)


def test_the_torch_and_triton_of_an_active_venv_are_used(tmp_path):
    active, made = bare_environment(tmp_path / "active"), bare_environment(tmp_path / "made")
    packages = Path(active.evaluate("sysconfig", "sysconfig.get_path('purelib')"))
    (packages / "torch").mkdir()
    (packages / "torch" / "__init__.py").write_text("__version__ = '2.7.1+vendor'")
    # An editable install, which only a .pth file makes visible.
    (tmp_path / "checkout" / "triton").mkdir(parents=True)
    (tmp_path / "checkout" / "triton" / "__init__.py").write_text("__version__ = '3.2.0'")
    (packages / "triton.pth").write_text(str(tmp_path / "checkout"))

    code = (
        f"from ci.environment import *; made = Environment(Path({str(made.folder)!r}));"
        "provide_torch(made); provide_triton(made)"
    )
    output = subprocess.check_output([active.python, "-c", code], cwd=ROOT, text=True)

    assert "pip install" not in output
    assert made.evaluate("torch, triton", "torch.__version__, triton.__version__") == "2.7.1+vendor 3.2.0"


def test_an_isolated_build_does_not_see_the_borrowed_packages(tmp_path):
    made, lender, project = bare_environment(tmp_path / "made"), tmp_path / "lender", tmp_path / "project"
    lender.mkdir()
    project.mkdir()
    (lender / "old_setuptools.py").touch()
    made.borrow([str(lender)])
    assert made.has("old_setuptools")
    (project / "pyproject.toml").write_text(
        "[build-system]\nrequires = []\nbuild-backend = 'backend'\nbackend-path = ['.']"
    )
    (project / "backend.py").write_text(
        "import importlib.util as util; exit(f'sees it: {bool(util.find_spec(\"old_setuptools\"))}')"
    )
    command = [sys.executable, "-m", "pip", "--python", made.python, "install", "--no-index", project]
    assert "sees it: False" in subprocess.run(command, capture_output=True, text=True).stderr


def test_pip_is_never_asked_for_torch():
    declared = [
        "torch>=2.7",
        "torchless",
        'pytest>=8; extra == "test"',
        'tomli; python_version < "3.11" and extra == "test"',
        'omnihal[serve]; extra == "test"',
        'ray; extra == "ray"',
    ]
    assert without_torch(declared, []) == ["torchless"]
    assert without_torch(declared, ["test"]) == ["torchless", "pytest>=8", 'tomli; python_version < "3.11"']
