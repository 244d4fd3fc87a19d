"""Programs that pip does not have, from conda-forge."""

import shutil
import subprocess
from pathlib import Path


def install(package: str, prefix: Path) -> bool:
    """Makes an environment that holds the package. False where there is no conda client, or it fails."""
    client = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if client is None:
        return False
    options = ["--yes", "--quiet", "--override-channels", "--channel", "conda-forge", "--prefix", str(prefix)]
    return subprocess.run([client, "create", *options, package]).returncode == 0
