"""First audio against load, as an SVG."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from benchmarks.tables import NARI_P95_MS


def plot_load(rows: Sequence[Mapping[str, Any]], path: Path) -> None:
    heard = {row["rate"]: row["first_output_ms"] for row in rows if row["first_output_ms"]}
    figure = Figure((6.4, 3.4), layout="constrained")
    axes = figure.subplots()
    for label, style, points in (
        ("omnihal, p95", "C0o-", {rate: first["p95"] for rate, first in heard.items()}),
        ("omnihal, p50", "C0.:", {rate: first["p50"] for rate, first in heard.items()}),
        ("Nari, p95, as published", "C1s--", NARI_P95_MS),
    ):
        axes.plot(list(points), list(points.values()), style, label=label)
    axes.set(xlabel="requests a second", ylabel="ms to first audio", yscale="log", xlim=(0, None))
    axes.yaxis.set(
        major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_formatter=NullFormatter()
    )
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=3, frameon=False, fontsize="small")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "load"}):
        figure.savefig(path, format="svg", metadata={"Date": None, "Creator": None})
