"""`omnihal platforms`."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.table import Table

from omnihal.cli.flags import DeviceFlags, JsonFlag
from omnihal.cli.progress import progress

if TYPE_CHECKING:
    from omnihal.platforms.ops.survey import Survey


def platforms(
    device: DeviceFlags,
    all_sizes: Annotated[bool, typer.Option("--all-sizes", help="More sizes than one token's.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show what is usable here, and the kernel that one device takes for each op and dtype."""
    from omnihal.platforms.ops.survey import survey

    with progress("Comparing kernels with their references"):
        result = survey(**device.settings(), all_sizes=all_sizes)
    if as_json:
        print(json.dumps(asdict(result), indent=2))
    else:
        _print(result, all_sizes)


def _print(result: "Survey", all_sizes: bool) -> None:
    console, device = Console(markup=False, highlight=False), result.device
    table = Table("platform", "usable", "why not", box=None, pad_edge=False)
    for entry in result.platforms:
        table.add_row(
            entry.name, "simulated" if entry.simulated else "yes" if entry.usable else "no", entry.reason
        )
    console.print(table)
    versions = ", ".join(f"{name} {version}" for name, version in device.versions.items())
    console.print(f"\n{device.name}{' (simulated)' * device.simulated}: {device.hardware}; {versions}")
    console.print(f"dtypes: {', '.join(device.dtypes)} (default {device.default_dtype})")
    console.print(f"graphs: {'yes' if device.graphs else 'no'}; collectives: {device.collective_backend}")
    console.print(f"from the base class: {', '.join(device.defaults) or 'nothing'}\n")
    table = Table("op", "dtype", *["sizes"] * all_sizes, "kernel", "passed over", box=None, pad_edge=False)
    for row in result.kernels:
        why = "; ".join(row.passed_over) or "nothing ranks higher"
        table.add_row(row.op, row.dtype, *[row.sizes] * all_sizes, row.kernel, why)
    console.print(table)
    for fallback in result.fallbacks:
        console.print(f"fallback from {fallback}")
