"""Reads a server's streamed reply as amounts of output: seconds of audio, or tokens."""

import base64
import json
import struct
from collections.abc import AsyncIterator
from typing import Any

import httpx

_UNCOMPRESSED = {"", "audio/pcm", "audio/l16", "audio/raw", "application/octet-stream", "text/event-stream"}
_UNCOMPRESSED |= {"audio/wav", "audio/x-wav", "audio/wave"}
MOST_HELD = 64 * 2**20
"""Bytes of what must be held whole: an event, a listing, an error's body or a wav's header."""
_LONGEST_MESSAGE = 300


class BadReply(Exception):
    """The reply reports a failure, stops early, or is not what the route should give."""


async def whole_body(response: httpx.Response) -> bytes:
    body = bytearray()
    async for piece in response.aiter_bytes():
        _hold(body, piece, "a body")
    return bytes(body)


def _hold(held: bytearray, piece: bytes, what: str) -> None:
    held += piece
    if len(held) > MOST_HELD:
        raise BadReply(f"the reply has {what} of more than {MOST_HELD // 2**20} MiB")


def error_message(body: bytes) -> str:
    """From OpenAI's envelope or FastAPI's, as one short line that is safe on a terminal."""
    found: Any = body.decode(errors="replace")
    try:
        found = json.loads(body)
        for key in ("error", "detail", "message"):
            if isinstance(found, dict):
                found = found.get(key) or found
    except (ValueError, RecursionError):
        pass
    words = str(found)[: 100 * _LONGEST_MESSAGE].split()
    return "".join(filter(str.isprintable, " ".join(words)))[:_LONGEST_MESSAGE]


async def audio_seconds(response: httpx.Response, sample_rate: int) -> AsyncIterator[float]:
    """Takes pcm or wav, raw or as events. `sample_rate` holds unless the reply names its own."""
    if (media_type := _media_type(response)) not in _UNCOMPRESSED:
        raise BadReply(f"the reply is {media_type}, and only pcm and wav can be timed")
    meter = _Meter(int(response.headers.get("x-sample-rate", sample_rate)))
    async for piece in (
        _audio_events(response) if media_type == "text/event-stream" else response.aiter_bytes()
    ):
        if seconds := meter.add(piece):
            yield seconds


async def tokens(response: httpx.Response) -> AsyncIterator[float]:
    """An event with text counts as one token, and the usage at the end corrects the total."""
    if (media_type := _media_type(response)) != "text/event-stream":
        raise BadReply(f"the reply is {media_type or 'untyped'}, not a stream of events")
    counted, reported, finished = 0, None, False
    async for event in _events(response):
        reported = (event.get("usage") or {}).get("completion_tokens", reported)
        for choice in event.get("choices") or ():
            finished = finished or bool(choice.get("finish_reason"))
            delta = choice.get("delta") or {}
            if any(delta.get(key) for key in ("content", "reasoning_content", "reasoning", "tool_calls")):
                counted += 1
                yield 1
    if not finished:
        raise BadReply("the stream ended with no finish reason")
    if reported and reported != counted:
        yield reported - counted


def _media_type(response: httpx.Response) -> str:
    return response.headers.get("content-type", "").partition(";")[0].strip().lower()


async def _events(response: httpx.Response) -> AsyncIterator[dict[str, Any]]:
    pending = bytearray()
    async for piece in response.aiter_bytes():  # `aiter_lines` would also split at U+2028 within the JSON.
        _hold(pending, piece, "an event")
        if b"\n" not in piece:
            continue
        *lines, pending = pending.split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()) not in (b"", b"[DONE]"):
                event = json.loads(data)
                if event.get("error"):
                    raise BadReply(f"error in mid-stream: {error_message(bytes(data))}")
                yield event


async def _audio_events(response: httpx.Response) -> AsyncIterator[bytes]:
    done = False
    async for event in _events(response):
        done = done or event.get("type") == "speech.audio.done"
        if event.get("type") == "speech.audio.delta":
            yield base64.b64decode(event["audio"])
    if not done:
        raise BadReply("the stream ended with no speech.audio.done")


class _Meter:
    """Counts whole samples. A wav header, however it is cut, is not audio."""

    def __init__(self, sample_rate: int) -> None:
        self._sample_rate, self._sample_bytes = sample_rate, 2
        self._head: bytearray | None = bytearray()
        self._next_chunk, self._spare = 12, 0

    def add(self, piece: bytes) -> float:
        if self._head is not None:
            _hold(self._head, piece, "a wav header")
            if (start := self._samples_start(self._head)) is None:
                return 0
            piece, self._head = bytes(self._head[start:]), None
        samples, self._spare = divmod(self._spare + len(piece), self._sample_bytes)
        return samples / self._sample_rate

    def _samples_start(self, head: bytearray) -> int | None:
        if not b"RIFF".startswith(head[:4]):
            return 0
        while (at := self._next_chunk) + 8 <= len(head):
            name, size = struct.unpack_from("<4sI", head, at)
            if name == b"data":
                return at + 8
            if name == b"fmt ":
                if at + 24 > len(head):
                    return None
                self._sample_rate, _, self._sample_bytes = struct.unpack_from("<IIH", head, at + 12)
            self._next_chunk += 8 + size + size % 2
        return None
