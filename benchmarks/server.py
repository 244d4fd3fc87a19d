"""A real `omnihal serve`: throughput, first audio under load, and how soon it is ready."""

import gc
import itertools
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

from benchmarks.burst import speech_burst, text_burst
from benchmarks.throughput import FRAMES as STREAM_FRAMES
from benchmarks.throughput import STREAMS
from benchmarks.turn import Turn
from omnihal.bench.load import run_load
from omnihal.bench.traffic import arrivals
from omnihal.bench.workload import SPEECH_TOKENS
from omnihal.cli.bench_server import TrafficFlags

SECONDS_AT_RATE = {10: 6.0, 40: 4.0, 100: 6.0, 150: 3.0}
FRAMES = 64


def speech(turn: Turn, model: str) -> None:
    """Its first start is timed, so all of it runs in its turn."""
    tiny = turn.options.tiny
    command = serve_command(turn, "tiny-speech" if tiny else model)
    turn.wait()
    gc.freeze()  # A pause of the load's generator would count as the server's.
    fallbacks: list[str] = []
    with tempfile.TemporaryDirectory() as caches:
        empty = {"TRITON_CACHE_DIR": caches, "XDG_CACHE_HOME": caches}
        with serving(command, fallbacks, empty) as (url, seconds):
            turn.record(first_ready={"ms": seconds * 1e3}, fallbacks=fallbacks)
            for count in STREAMS:
                burst = (
                    speech_burst(url, min(count, 2), 2) if tiny else speech_burst(url, count, STREAM_FRAMES)
                )
                turn.record(**{f"streams_{count}": burst})
            rows = []
            for rate, seconds in SECONDS_AT_RATE.items():
                rows.append(
                    _offer(url, rate, 1, 2) if tiny else _offer(url, rate, round(rate * seconds), FRAMES)
                )
                turn.record(load=rows)
        with serving(command, [], empty) as (_, seconds):
            turn.record(ready={"ms": seconds * 1e3})


def text(turn: Turn, model: str) -> None:
    tiny = turn.options.tiny
    fallbacks: list[str] = []
    with serving(serve_command(turn, "tiny-text" if tiny else model), fallbacks, {}) as (url, _):
        text_burst(url, 1, 2)
        turn.wait()
        for count in (1, 32, 128, 256):
            burst = text_burst(url, min(count, 2), 2) if tiny else text_burst(url, count, 256)
            turn.record(**{f"streams_{count}": burst}, fallbacks=fallbacks)


def serve_command(turn: Turn, *models: str) -> list[str]:
    flags = ["--random-weights", "--device", turn.options.device, "--port", "0"]
    return [sys.executable, "-m", "omnihal", "serve", *models, *flags]


def _offer(url: str, rate: float, count: int, frames: int) -> dict[str, object]:
    extra = f'{{"max_frames": {frames}, "ignore_eos": true}}'
    flags = TrafficFlags(url, [rate], requests=count, seed=_fair_seed(count), route="speech", extra=extra)
    load = replace(flags.load(None), characters=SPEECH_TOKENS)  # Random weights take a token a byte.
    return asdict(run_load(load, print).rows[0])


def _fair_seed(count: int) -> int:
    """The first whose arrivals have the nominal rate, within 1%. A short run can be a fifth off."""
    return next(s for s in itertools.count() if abs(arrivals(count, s, count, None)[-1] - 1) < 0.01)


@contextmanager
def serving(
    command: list[str], warnings: list[str], variables: dict[str, str]
) -> Iterator[tuple[str, float]]:
    """Gives the address and the seconds until it was ready, and adds to `warnings` what it said before."""
    begun = time.perf_counter()
    streams: Any = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}  # The first has the access log.
    with subprocess.Popen(command, text=True, env=os.environ | variables, **streams) as server:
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
            yield ready[1], time.perf_counter() - begun
        finally:
            server.terminate()
