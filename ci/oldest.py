"""Installs the wheel over the versions of a MUSA vendor image, speaks, and checks that none has changed."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from ci import ROOT, conda_forge
from ci.environment import Environment

PYTHON, TORCH, NUMPY = "3.10", "2.7.1", "1.26"
FOLDER = ROOT / ".venv-oldest"
"""Kept between runs, since that torch is several gigabytes."""


def _create(environment: Environment) -> None:
    if program := shutil.which(f"python{PYTHON}"):
        # pyenv's shim is on the path for every installed version, and runs only the selected one.
        variables = {**os.environ, "PYENV_VERSION": PYTHON}
        if subprocess.run([program, "-m", "venv", environment.folder], env=variables).returncode == 0:
            return
    if not conda_forge.install(f"python={PYTHON}", environment.folder):
        sys.exit(f"this job needs python{PYTHON} on the path, or micromamba or conda to install it")


def _versions(environment: Environment) -> dict[str, str]:
    python = environment.evaluate("platform", "platform.python_version()")
    return {"python": python, "torch": environment.version("torch"), "numpy": environment.version("numpy")}


def _check_simulator_refuses(environment: Environment, folder: str) -> None:
    arguments = ["generate", "tiny-text", "Hello", "--random-weights", "--device", "sim"]
    result = subprocess.run(
        [environment.folder / "bin" / "omnihal", *arguments], cwd=folder, capture_output=True, text=True
    )
    print(result.stderr, end="")
    if result.returncode != 2 or "needs torch 2.11" not in result.stderr:
        sys.exit(f"--device sim must exit with 2 and ask for torch 2.11; it exited with {result.returncode}")


def main() -> None:
    environment = Environment(FOLDER)
    if not environment.has("pip"):
        _create(environment)
    environment.install(f"torch=={TORCH}", f"numpy=={NUMPY}.*")
    before = _versions(environment)
    if not before["python"].startswith(f"{PYTHON}."):
        sys.exit(f"{FOLDER} has Python {before['python']}; delete it and try again")
    with TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-m", "build", "--quiet", "--outdir", folder, ROOT], check=True)
        (wheel,) = Path(folder).glob("*.whl")
        # pip would keep an earlier run's copy, which has the same version.
        subprocess.run(
            [environment.python, "-m", "pip", "uninstall", "-qy", "omnihal"], cwd=folder, check=True
        )
        environment.install(str(wheel))
        if (after := _versions(environment)) != before:
            sys.exit(f"installing omnihal changed {before} to {after}")
        subprocess.run([environment.python, "-I", ROOT / "ci" / "oldest_speech.py"], cwd=folder, check=True)
        subprocess.run([FOLDER / "bin" / "omnihal", "check", "--device", "cpu"], cwd=folder, check=True)
        _check_simulator_refuses(environment, folder)
    print("unchanged:", ", ".join(f"{name} {version}" for name, version in after.items()))


if __name__ == "__main__":
    main()
