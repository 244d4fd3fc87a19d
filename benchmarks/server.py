"""A real `omnihal serve`: first audio under load, and how soon it is ready with warm disk caches."""

import gc
import itertools
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace

from benchmarks.turn import Turn
from omnihal.bench.load import run_load
from omnihal.bench.traffic import arrivals
from omnihal.bench.workload import SPEECH_TOKENS
from omnihal.cli.bench_server import TrafficFlags

SECONDS_AT_RATE = {10: 10.0, 40: 8.0, 5: 8.0, 20: 6.0, 60: 4.0}
"""The rates that have targets come first, and the one that may swamp the server last."""
FRAMES = 64


def serve(turn: Turn, model: str) -> None:
    options = turn.options
    command = [sys.executable, "-m", "omnihal", "serve", "tiny-speech" if options.tiny else model]
    command += ["--random-weights", "--device", options.device, "--port", "0"]
    frames, share = (2, 0.05) if options.tiny else (FRAMES, 1)

    def offer(url: str, rate: float, seconds: float) -> dict[str, object]:
        count = max(round(rate * seconds * share), 1)
        flags = TrafficFlags(
            url,
            [rate],
            requests=count,
            seed=_fair_seed(count),
            route="speech",
            extra=f'{{"max_frames": {frames}, "ignore_eos": true}}',
        )
        load = replace(flags.load(None), characters=SPEECH_TOKENS)  # Random weights take a token a byte.
        return asdict(run_load(load, print).rows[0])

    fallbacks: list[str] = []
    with _serving([*command, "--no-prefix-cache", "--max-batch", str(options.max_batch)], fallbacks) as url:
        offer(url, 20, 1)
        turn.wait()
        gc.freeze()  # A pause of the load's generator would count as the server's.
        rows = []
        for rate, seconds in SECONDS_AT_RATE.items():
            rows.append(offer(url, rate, seconds))
            turn.record(load=rows, fallbacks=fallbacks)
    begun = time.perf_counter()
    with _serving(command, []):
        turn.record(ready={"ms": (time.perf_counter() - begun) * 1e3})


def _fair_seed(count: int) -> int:
    """The first whose arrivals have the nominal rate, within 1%. A short run can be a fifth off."""
    return next(s for s in itertools.count() if abs(arrivals(count, s, count, None)[-1] - 1) < 0.01)


@contextmanager
def _serving(command: list[str], warnings: list[str]) -> Iterator[str]:
    """Gives the address once the server is ready, and adds to `warnings` what it said before."""
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr is not None
            line = ""
            for line in server.stderr:
                print(line, end="", flush=True)
                if ready := re.match(r"omnihal: serving \S+ at (\S+)", line):
                    break
                if line.startswith("omnihal: "):
                    warnings.append(line.strip())
            else:
                raise RuntimeError(f"the server did not start: {line.strip()}")
            threading.Thread(target=sys.stderr.writelines, args=[server.stderr], daemon=True).start()
            yield ready[1]
        finally:
            server.terminate()
