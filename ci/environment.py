"""Makes `.venv` for `make`: `python -m ci.environment run|test`.

The interpreter that runs this lends its packages if it has a torch, which may be a vendor's patched build.
"""

import argparse
import json
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Collection, Sequence
from importlib.util import find_spec
from pathlib import Path

from ci import ROOT, conda_forge

TORCH = "torch==2.13.0"
TRITON = "triton==3.6.0"


class Environment:
    def __init__(self, folder: Path) -> None:
        self.folder, self.python = folder, folder / "bin" / "python"

    def create(self) -> None:
        if not self.has("pip"):
            venv.create(self.folder, with_pip=True, symlinks=True)

    def evaluate(self, module: str, expression: str) -> str:
        code = f"import {module}; print({expression})"
        return subprocess.check_output([self.python, "-I", "-c", code], text=True).strip()

    def has(self, module: str) -> bool:
        return self.python.exists() and (
            self.evaluate("importlib.util as util", f"util.find_spec({module!r})") != "None"
        )

    def version(self, distribution: str) -> str:
        return self.evaluate("importlib.metadata as metadata", f"metadata.version({distribution!r})")

    def install(self, *arguments: str, check: bool = True) -> bool:
        print(f"pip install {' '.join(arguments)}", flush=True)
        command = [str(self.python), "-m", "pip", "install", "--quiet", *arguments]
        return subprocess.run(command, check=check).returncode == 0

    def borrow(self, folders: Sequence[str]) -> None:
        """Puts other site folders after this environment's own. pip never removes anything from them.

        `--system-site-packages` would reach the base interpreter's packages, and miss an active venv's.
        """
        own = Path(self.evaluate("sysconfig", "sysconfig.get_path('purelib')"))
        # pip hides only plain lines from a build, which must not see the lender's old setuptools.
        lines = [f"{folder}\nimport site; site.addsitedir({folder!a})\n" for folder in folders]
        (own / "borrowed.pth").write_text("".join(lines))


def site_folders() -> list[str]:
    """Where this interpreter's packages are, in the order that it searches them."""
    known = {*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("purelib")}
    if (torch := find_spec("torch")) and torch.origin:
        known.add(str(Path(torch.origin).parent.parent))
    return [folder for folder in sys.path if folder in known]


def provide_torch(environment: Environment) -> None:
    if environment.has("torch"):
        return
    if find_spec("torch") is None:
        environment.install(TORCH)
        return
    if environment.evaluate("sys", "sys.version_info[:2]") != str(sys.version_info[:2]):
        sys.exit(f"{environment.folder} is of another Python than {sys.executable}; delete it and try again")
    print(f"Using the torch of {sys.executable}", flush=True)
    environment.borrow(site_folders())


def without_torch(declared: Sequence[str], extras: Collection[str]) -> list[str]:
    """The requirements to hand to pip.

    Asked for torch, even one that is installed, pip also enforces torch's own pin on Triton. An extra that
    names omnihal itself would ask for it too.
    """
    wanted = []
    for line in declared:
        requirement, *extra = re.split(r"""\s*(?:;|\band)\s*extra == ["'](.+)["']$""", line)
        if not re.match(r"(torch|omnihal)(?![\w.-])", requirement) and (not extra or extra[0] in extras):
            wanted.append(requirement)
    return wanted


def install_project(environment: Environment, extras: Collection[str]) -> None:
    environment.install("--no-deps", "--editable", str(ROOT))
    declared = environment.evaluate(
        "json, importlib.metadata as metadata", "json.dumps(metadata.requires('omnihal'))"
    )
    # A vendor's torch is built against the NumPy beside it.
    held = [f"numpy=={environment.version('numpy')}"] if environment.has("numpy") else []
    environment.install(*without_torch(json.loads(declared), extras), *held)


def provide_triton(environment: Environment) -> None:
    if environment.has("triton"):
        return
    if not environment.install("--only-binary=:all:", "--no-deps", TRITON, check=False):
        print(f"{TRITON} cannot be installed here, so the interpreter row will not run")


def provide_actionlint(environment: Environment) -> None:
    link, prefix = environment.folder / "bin" / "actionlint", environment.folder / "actionlint"
    if not (link.exists() or shutil.which("actionlint")) and conda_forge.install("actionlint", prefix):
        link.unlink(missing_ok=True)
        link.symlink_to(prefix / "bin" / "actionlint")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("purpose", choices=("run", "test"))
    testing = parser.parse_args().purpose == "test"
    if sys.version_info < (3, 10):  # noqa: UP036 (`make` takes whichever python3 it finds)
        sys.exit("omnihal needs Python 3.10 or later; name one, as in: make PYTHON=python3.11")
    environment = Environment(ROOT / ".venv")
    try:
        environment.create()
        provide_torch(environment)
        install_project(environment, ("test", "serve", "ray") if testing else ())
    except subprocess.CalledProcessError as error:
        sys.exit(f"set-up failed at: {' '.join(map(str, error.cmd))}")
    if testing:
        provide_triton(environment)
        provide_actionlint(environment)


if __name__ == "__main__":
    main()
