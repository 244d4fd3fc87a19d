"""Streamed requests that start together. It needs aiohttp, whose client is quick enough to be no limit."""

import asyncio
import random
import time
from collections.abc import Callable
from typing import Any

from omnihal.bench.figures import gaps
from omnihal.bench.workload import SPEECH_TOKENS

_PCM_BYTES_A_SECOND = 48_000
Pieces = list[tuple[float, int]]
"""When each piece of a reply came, and its bytes."""


def text_burst(url: str, streams: int, tokens: int) -> dict[str, float]:
    def body() -> dict[str, Any]:
        prompt = random.choices(range(32, 127), k=128)
        return {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "stream": True}

    figure, _ = asyncio.run(_burst(f"{url}/v1/completions", body, streams, ending=b"[DONE]\n\n"))
    return figure | {"outputs": streams * tokens}


def speech_burst(url: str, streams: int, frames: int) -> dict[str, float]:
    def body() -> dict[str, Any]:
        text = "".join(random.choices("0123456789", k=SPEECH_TOKENS))
        wire = {"response_format": "pcm", "stream": True}
        return {"input": text, "voice": "ryan", "max_frames": frames, "ignore_eos": True, **wire}

    figure, replies = asyncio.run(_burst(f"{url}/v1/audio/speech", body, streams))
    heard = [[(came, size / _PCM_BYTES_A_SECOND) for came, size in pieces] for pieces in replies]
    seconds = sum(seconds for pieces in heard for _, seconds in pieces)
    return figure | {"outputs": seconds, "underruns": sum(len(gaps(pieces)) for pieces in heard)}


async def _burst(
    url: str, body: Callable[[], dict[str, Any]], streams: int, ending: bytes = b""
) -> tuple[dict[str, float], list[Pieces]]:
    """`sender_busy` is the share of the time in which this process computed. Near 1, it was the limit."""
    import aiohttp

    async def call() -> Pieces:
        pieces, tail = [], b""
        async with client.post(url, json=body(), raise_for_status=True) as reply:
            async for piece in reply.content.iter_any():
                pieces.append((time.perf_counter(), len(piece)))
                tail = (tail + piece[-64:])[-64:]
        if not tail.endswith(ending):
            raise RuntimeError(f"a stream was cut short after {tail!r}")
        return pieces

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as client:
        begun, computed = time.perf_counter(), time.process_time()
        replies = await asyncio.gather(*(call() for _ in range(streams)))
        seconds = time.perf_counter() - begun
        return {"ms": seconds * 1e3, "sender_busy": (time.process_time() - computed) / seconds}, replies
