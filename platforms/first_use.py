"""Compares a platform with the CPU before `auto` first takes it, and remembers the verdict."""

import hashlib
import inspect
import json
import os
import platform as host
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import torch

from omnihal.platforms.cache_folder import cache_folder
from omnihal.platforms.fallbacks import log
from omnihal.platforms.interface import Platform
from omnihal.platforms.presence import accelerator_type

DIFFERS, DOES_NOT_RUN = 3, 4
"""The comparison's exit statuses, beside 0."""
MARK = "omnihal: "
"""Sets its verdict apart from what the vendor's libraries print."""

_SECONDS = 300
_VENDORS_VARIABLES = ("ASCEND_", "HABANA_", "HIP_", "HSA_", "MUSA_", "ONEAPI_", "PYTORCH_", "ROCR_", "ZE_")
# A process of its own, since a backend with no code for its card aborts. It imports what this one would.
_PROGRAM = """import sys; sys.path[:] = sys.argv[2:]
from omnihal.platforms.quick_comparison import main; main(sys.argv[1])"""


def failure(name: str, platform: type[Platform]) -> str | None:
    """Why the platform is not to be trusted, with the way out."""
    if platform.device_type == "cpu":
        return None
    file = cache_folder() / "first-use" / f"{name}-{_set_up(platform)}.json"
    try:
        cause = json.loads(file.read_bytes())["failure"]
    except (OSError, ValueError, LookupError, TypeError):
        log.warning("comparing %s with the CPU, once, since it is not proven on hardware", name)
        cause, lasting = _compare(name)
        if not lasting:
            return f"{cause}; use --device {name} to take it anyway"
        with suppress(OSError):  # A read-only home only costs the comparison next time.
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps({"failure": cause}), encoding="utf-8")
    return cause and f"{cause}; run omnihal check --device {name}, or delete {file} to compare again"


def _compare(name: str) -> tuple[str | None, bool]:
    """What failed, and whether another try would end the same way."""
    try:
        done = subprocess.run(
            [sys.executable, "-c", _PROGRAM, name, *map(str, sys.path)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"its comparison with the CPU did not end in {_SECONDS} s", False
    if done.returncode == 0:
        return None, True
    if done.returncode in (DIFFERS, DOES_NOT_RUN) and MARK in done.stdout:
        return done.stdout.rpartition(MARK)[2].splitlines()[0], done.returncode == DIFFERS
    last_words = "".join(f": {line}" for line in done.stderr.strip().splitlines()[-1:])
    stopped = done.returncode in (-2, -9, -15)  # By Ctrl-C, or by another program.
    return f"its comparison with the CPU crashed with status {done.returncode}{last_words}", not stopped


def _set_up(platform: type[Platform]) -> str:
    """A digest of what could change the verdict. It runs nothing on the device."""
    module = getattr(torch, platform.device_type, None) or getattr(torch, accelerator_type() or "cpu", None)
    package = sys.modules.get(getattr(platform, "package", None) or "")
    facts = [host.platform(), torch.__version__, accelerator_type(), getattr(package, "__version__", None)]
    facts.append(sorted(item for item in os.environ.items() if item[0].startswith(_VENDORS_VARIABLES)))
    with suppress(Exception):
        facts.append(module.get_device_name(0))  # type: ignore[union-attr]
    with suppress(OSError, TypeError):
        for folder in (Path(inspect.getfile(platform)).parent, Path(__file__).parent / "ops"):
            facts += [path.read_bytes() for path in sorted(folder.glob("*.py"))]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
