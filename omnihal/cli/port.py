"""`omnihal port`."""

from pathlib import Path
from typing import Annotated

import typer


def port(name: Annotated[str, typer.Argument(help="The device's name in torch, such as acme.")]) -> None:
    """Write a plugin package for a new device into ./omnihal-NAME/."""
    from omnihal.port import write_plugin

    folder = write_plugin(name, Path())
    print(f"Wrote {folder}/. Next:\n")
    print(f"  pip install -e ./{folder}")
    print(f"  omnihal check --device {name} --simulate")
