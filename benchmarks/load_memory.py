"""`python -m benchmarks.load_memory`: the memory that a load on the CPU takes at its peak. Linux only."""

import re
import threading
from pathlib import Path

import torch
import typer

import omnihal
from omnihal.plan import Plan
from omnihal.runtime.settings import Settings


def _anonymous_mib() -> float:
    """Without the pages of mapped files, which the system takes back when it needs them."""
    return int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def main(model: str = "HuggingFaceTB/SmolLM2-360M-Instruct", quantize: str | None = None) -> None:
    """Print the growth of this process, sampled each millisecond, beside the bytes that a step reads."""
    plan = Plan.make(model, Settings.parse(device="cpu", quantize=quantize, max_batch=1, max_context=64))
    samples, done = [_anonymous_mib()], threading.Event()

    def sample() -> None:
        while not done.wait(0.001):
            samples.append(_anonymous_mib())

    threading.Thread(target=sample, daemon=True).start()
    with omnihal.Model(plan) as loaded:
        done.set()
        read = plan.bytes_per_step(getattr(torch, loaded.dtype)) / 2**20
        peak, held = max(samples) - samples[0], _anonymous_mib() - samples[0]
    print(f"peak {peak:.0f} MiB, {held:.0f} MiB after the load; a step reads {read:.0f} MiB of weights")


if __name__ == "__main__":
    typer.run(main)
