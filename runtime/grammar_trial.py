"""Compiles a new grammar in a process of its own first. Nothing else bounds what llguidance may spend."""

import subprocess
import sys

from omnihal.runtime.errors import EngineError

MOST_SECONDS = 5
"""Of the processor's time, so that a busy machine refuses no more than an idle one."""
MOST_BYTES = 2**30

# It imports nothing of ours, and so starts in milliseconds.
_PROGRAM = """
import sys
sys.path[:] = sys.argv[3:]
import contextlib, resource
for name, most in zip(("CORE", "CPU", "DATA"), (0, *map(int, sys.argv[1:3]))):
    with contextlib.suppress(ValueError):  # A lower limit holds already.
        resource.setrlimit(getattr(resource, "RLIMIT_" + name), (most, most))
from llguidance import LLMatcher, LLTokenizer
LLMatcher(LLTokenizer("byte"), sys.stdin.buffer.read().decode(), log_level=0).compute_bitmask()
"""


def is_affordable(grammar: str) -> bool:
    """True also for a grammar that is quickly found to be wrong."""
    arguments = map(str, (MOST_SECONDS, MOST_BYTES, *sys.path))
    try:
        trial = subprocess.run(
            [sys.executable, "-S", "-c", _PROGRAM, *arguments],
            input=grammar.encode(),
            capture_output=True,
            start_new_session=True,  # A terminal's Ctrl-C is no verdict.
        )
    except OSError as error:
        raise EngineError(f"the process that checks a constraint does not start: {error}") from error
    if trial.returncode > 0:
        cause = trial.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise EngineError(f"the process that checks a constraint failed: {cause}")
    return trial.returncode == 0
