"""Spoken conversations with a real `omnihal serve` of three models: how soon each reply is heard."""

import asyncio
import base64
import gc
import json
import time
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import numpy as np

from benchmarks.server import serve_command, serving
from benchmarks.turn import Turn
from omnihal.bench.figures import gaps, percentiles

RATE, PIECES_A_SECOND = 24_000, 25
TURN_SECONDS, HEARD_TOKENS = 5, 20
REPLY_TOKENS, REPLY_FRAMES = 48, 64
"""Random weights never stop, so each length is set. The reply plays for as long as the question."""
CONVERSATIONS, TURNS = 32, 3
_TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}<assistant>"


@dataclass
class Reply:
    """Its times are seconds from the end of the turn."""

    audio: list[tuple[float, float]] = field(default_factory=list)
    """When each piece came, and its length."""
    transcript: float = 0
    first_token: float = 0

    @property
    def unplayed(self) -> float:
        """The seconds that a listener has left when its last piece comes."""
        return sum(length for _, length in self.audio) - (self.audio[-1][0] - self.audio[0][0])


def converse(turn: Turn, models: tuple[str, ...]) -> None:
    tiny, fallbacks = turn.options.tiny, list[str]()
    named = ("tiny-whisper", "tiny-text", "tiny-speech") if tiny else models
    with serving([*serve_command(turn, *named), "--chat-template", _TEMPLATE], fallbacks, {}) as (url, _):
        address, seconds = f"ws{url.removeprefix('http')}/v1/realtime", 1 if tiny else TURN_SECONDS
        frames = 2 if tiny else REPLY_FRAMES
        asyncio.run(_crowd(address, 1, 1, 1, 2))
        turn.wait()
        gc.freeze()  # A pause of the clients would count as the server's.
        for name, count in (("alone", 1), ("crowd", 2 if tiny else CONVERSATIONS)):
            replies = asyncio.run(_crowd(address, count, 1 if tiny else TURNS, seconds, frames))
            first = percentiles(reply.audio[0][0] * 1e3 for reply in replies)
            assert first is not None
            figures = {"conversations": count, "turns": len(replies), "p50": first.p50, "p95": first.p95}
            figures |= {
                "underruns": sum(len(gaps(reply.audio)) for reply in replies),
                "transcript": median(reply.transcript for reply in replies) * 1e3,
                "first_token": median(reply.first_token for reply in replies) * 1e3,
            }
            turn.record(**{name: figures}, fallbacks=fallbacks)


async def _crowd(url: str, count: int, turns: int, seconds: int, frames: int) -> list[Reply]:
    """They begin at random times within one question and its answer."""
    delays = np.random.default_rng(0).uniform(0, 2 * seconds * (count > 1), count)
    each = await asyncio.gather(*(_conversation(url, delay, turns, seconds, frames) for delay in delays))
    return [reply for replies in each for reply in replies]


async def _conversation(url: str, delay: float, turns: int, seconds: int, frames: int) -> list[Reply]:
    """The client commits each turn. A detected one would be transcribed during its closing silence."""
    from websockets.asyncio.client import connect

    heard = {"turn_detection": None, "transcription": {"max_tokens": HEARD_TOKENS, "temperature": 0}}
    spoken = {"voice": "ryan", "max_frames": frames, "ignore_eos": True}
    session = {
        "audio": {"input": heard, "output": spoken},
        "max_output_tokens": REPLY_TOKENS,
        "sampling": {"temperature": 1, "ignore_eos": True},
    }
    questions, replies = [_question(seconds) for _ in range(turns)], list[Reply]()
    await asyncio.sleep(delay)
    async with connect(url, compression=None, max_size=None, proxy=None) as socket:
        await socket.send(json.dumps({"type": "session.update", "session": session}))
        for question in questions:
            await asyncio.sleep(replies[-1].unplayed if replies else 0)
            begun = time.perf_counter()
            for index, piece in enumerate(question, 1):
                await asyncio.sleep(begun + index / PIECES_A_SECOND - time.perf_counter())
                await socket.send(piece)
            replies.append(await _reply(socket))
    return replies


async def _reply(socket: Any) -> Reply:
    ended, reply = time.perf_counter(), Reply()
    for kind in ("input_audio_buffer.commit", "response.create"):
        await socket.send(json.dumps({"type": kind}))
    while (event := json.loads(await socket.recv()))["type"] != "response.done":
        now = time.perf_counter() - ended
        if event["type"] == "response.output_audio.delta":
            reply.audio.append((now, len(event["delta"]) * 3 / 4 / 2 / RATE))
        elif event["type"] == "response.output_audio_transcript.delta":
            reply.first_token = reply.first_token or now
        elif event["type"].endswith(("error", ".failed")):
            raise RuntimeError(event["error"]["message"])
        elif event["type"].endswith("transcription.completed"):
            if not event["transcript"]:
                raise RuntimeError("a turn was taken for silence, so its reply had less to wait for")
            reply.transcript = now
    if not reply.audio:
        raise RuntimeError("a reply had no audio")
    return reply


def _question(seconds: int) -> list[str]:
    """Events with syllables of a buzz, at a pitch of its own."""
    times = np.arange(seconds * RATE) / RATE
    buzz = (times * np.random.default_rng().uniform(100, 250)) % 1 - 0.5
    samples = (buzz * np.sin(4 * np.pi * times) ** 4 * 20_000).astype("<i2")
    pieces = (
        base64.b64encode(piece.tobytes()).decode() for piece in samples.reshape(-1, RATE // PIECES_A_SECOND)
    )
    return [json.dumps({"type": "input_audio_buffer.append", "audio": piece}) for piece in pieces]
