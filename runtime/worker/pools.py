"""The threads that keep slow work off an event loop. Each kind has its own, so none waits for another."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, Literal, TypeVar

T = TypeVar("T")
Pool = Literal["inputs", "grammars", "photos", "outputs", "turns", "recordings"]

_THREADS: dict[Pool, int] = {
    "inputs": 16,  # Long prompts, clips and files.
    "grammars": 16,  # They mostly wait for a trial in another process.
    "photos": 2,  # A small file may hold a gigabyte of pixels.
    "outputs": 8,  # What a stream waits for, such as the coding of its audio.
    "turns": 4,  # Listening for the end of a spoken turn.
    "recordings": 4,  # Decoding hours of audio takes many seconds.
}


async def offload(pool: Pool | None, function: Callable[..., T], *arguments: Any) -> T:
    """With no pool, it calls `function` here. Cancelling it drops a call that has not begun."""
    if pool is None:
        return function(*arguments)
    return await asyncio.get_running_loop().run_in_executor(
        _executor(pool, os.getpid()), function, *arguments
    )


def end_threads() -> None:
    """Each ends once its work is done. A pool otherwise keeps the most threads that it has needed."""
    _executor.cache_clear()


@cache
def _executor(pool: Pool, process: int) -> ThreadPoolExecutor:
    """By process, since threads do not survive a fork."""
    return ThreadPoolExecutor(_THREADS[pool], f"omnihal {pool}")
