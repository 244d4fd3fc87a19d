"""Requests to `omnihal serve`, on loopback."""

import asyncio
import base64
import json
import os
import resource
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import httpx
import psutil
import websockets
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

import omnihal
from ci.limits.files import jpeg, png, silent_flac, wav
from ci.limits.media_host import start_media_host
from ci.limits.subject import IMAGE, MIB, SPEECH, Attempt, Case, Subject
from ci.soak.server import Server
from omnihal.platforms import Platform

_CHAT, _COMPLETE = "/v1/chat/completions", "/v1/completions"
_DRAW, _EDIT = "/v1/images/generations", "/v1/images/edits"
_SPEAK, _VOICES = "/v1/audio/speech", "/v1/audio/voices"
_LIVE, _REALTIME = "/v1/audio/speech/stream", "/v1/realtime"
_FLAGS = "--device cpu --max-batch 2 --max-context 512 --max-queued-requests 16"
_JSON = {"content-type": "application/json"}


class _Served(Subject):
    model: ClassVar[Path]

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        self._media_host, os.environ["no_proxy"] = start_media_host(), "127.0.0.1"
        flags = [*_FLAGS.split(), "--voices-dir", str(folder), "--allowed-media-domain", self._media_host]
        self._server = Server([str(self.model), *flags], folder / "log", Platform())
        self._address = f"127.0.0.1:{self._server.wait_ready()}"
        self._http = httpx.Client(base_url=f"http://{self._address}", timeout=None, trust_env=False)
        (child,) = psutil.Process().children()
        self.pid = child.pid

    def prepare(self, url: str = "", messages: Sequence[Any] = (), **request: Any) -> Attempt:
        if path := request.pop("download", None):
            return self.prepare(
                **_chat([{"type": "image_url", "image_url": f"http://{self._media_host}{path}"}])
            )
        if sockets := request.pop("sockets", None):
            return self._crowd(url, sockets)
        for number in range(request.pop("saved", 0)):
            omnihal.Voices(self.folder).add(str(number), wav(0.3))
        if behind := request.pop("behind", None):
            return partial(self._overtake, behind, self.prepare(url, **request))
        if messages:
            return partial(self._converse, url, messages)
        return partial(self._send, self._http.build_request("POST", url, **request))

    def _send(self, request: httpx.Request) -> str | None:
        reply = self._http.send(request)
        return None if reply.is_success else f"{reply.status_code} {reply.json()['error']['message']}"

    def _overtake(self, stream: dict[str, Any], attempt: Attempt) -> str | None:
        with self._http.stream("POST", **stream) as reply:
            reply.raise_for_status()
            refusal = attempt()
        while self._http.post(**_chat()).status_code == 429:  # Until the hang-up has been noticed.
            time.sleep(0.1)
        return refusal

    def _crowd(self, url: str, count: int) -> Attempt:
        """Opens all but the last now. They stay open as long as the server."""

        async def open_one() -> object:
            return await websockets.connect(f"ws://{self._address}{url}", ping_interval=None)

        def last() -> str | None:
            try:
                loop.run_until_complete(open_one())
            except InvalidStatus as error:
                return f"{error.response.status_code} {json.loads(error.response.body)['error']['message']}"
            return None

        loop = asyncio.new_event_loop()
        self._sockets = [loop.run_until_complete(open_one()) for _ in range(count - 1)]
        return last

    def _converse(self, url: str, messages: Sequence[Any]) -> str | None:
        """The first error, or else how the server closed. A list is sent as the fragments of one message."""
        with connect(f"ws://{self._address}{url}", max_queue=None) as socket:
            with suppress(ConnectionClosed):
                for message in messages:
                    socket.send(json.dumps(message) if isinstance(message, dict) else message)
            try:
                while True:
                    event = socket.recv(60)
                    if isinstance(event, str) and (fields := json.loads(event))["type"] == "error":
                        return f"error {fields.get('error', fields)['message']}"
            except ConnectionClosed as closed:
                return f"closed {closed.rcvd or 'with no frame'}"
            except TimeoutError:
                return None


def _post(url: str, **fields: object) -> dict[str, Any]:
    return {"url": url, "json": fields}


def _raw(url: str, content: bytes | Iterator[bytes]) -> dict[str, Any]:
    return {"url": url, "content": content, "headers": _JSON}


def _data(content: bytes) -> str:
    return f"data:;base64,{base64.b64encode(content).decode()}"


def _chat(content: object = "Hi", turns: int = 1, **fields: object) -> dict[str, Any]:
    return _post(_CHAT, messages=[{"role": "user", "content": content}] * turns, max_tokens=1, **fields)


def _photos(content: bytes, count: int = 1) -> list[object]:
    return [{"type": "image_url", "image_url": {"url": _data(content)}}] * count


def _edit(content: bytes, count: int = 1, **fields: str) -> dict[str, Any]:
    return {"url": _EDIT, "data": {"prompt": "A fox.", **fields}, "files": [("image[]", content)] * count}


_FILLING = _post(_COMPLETE, prompt="Hi", n=18, max_tokens=500, ignore_eos=True, stream=True)


def _stalling() -> Iterator[bytes]:
    yield b"{"
    time.sleep(32)


class ChatServer(_Served):
    title = "serve, text and images"
    model = IMAGE
    cases = (
        Case("Headers of 100 KiB", "^431", lambda: _chat() | {"headers": {"x-long": "a" * 100 * 1024}}),
        Case("A body of 9 MiB", "^413.* 8 MiB", lambda: _raw(_COMPLETE, b" " * 9 * MIB)),
        Case(
            "A chat of 200 MiB, of no stated length",
            "^413.* 64 MiB",
            lambda: _raw(_CHAT, iter([b" " * MIB] * 200)),
        ),
        Case("A body that stalls", "^408", lambda: _raw(_CHAT, _stalling())),
        Case("JSON of a million levels", "^400.* 64", lambda: _raw(_CHAT, b"[" * MIB)),
        Case(
            "JSON of 10 million values", "^413.* 500,?000", lambda: _raw(_CHAT, b"[" + b"0," * 10**7 + b"0]")
        ),
        Case("JSON of 100,000 objects", "^413.* 30,?000", lambda: _raw(_CHAT, b"[" + b"{}," * 10**5 + b"0]")),
        Case("A number of a million digits", "^400.* 500", lambda: _raw(_CHAT, b"9" * MIB)),
        Case("A message of 60 MiB", "^400.*context", lambda: _chat("a" * 60 * MIB)),
        Case("10,001 messages", "^400.* 10,?000", lambda: _chat(turns=10_001)),
        Case("129 choices", "^400.* 128", lambda: _chat(n=129)),
        Case("More choices than the queue holds", "^400.* 18", lambda: _chat(n=19)),
        Case("A request when it is full", "^429", lambda: _chat() | {"behind": _FILLING}),
        Case("21 top_logprobs", "^400.* 20", lambda: _chat(logprobs=True, top_logprobs=21)),
        Case("17 photos in a chat", "^400.* 16", lambda: _chat(_photos(jpeg(), 17))),
        Case("A PNG of 10 billion pixels", "^400.*250,000,000", lambda: _chat(_photos(png(10**5, 10**5)))),
        Case("A download with no end", "^413.* 50 MiB", lambda: {"download": "/flood"}),
        Case("One that drips", "^400.* 20 s", lambda: {"download": "/slow"}),
        Case("One that redirects for ever", "^400.* 5 times", lambda: {"download": "/loop"}),
        Case("An upload of 51 MiB", "^413.* 50 MiB", lambda: _edit(bytes(51 * MIB))),
        Case("A form of 135 MiB", "^413.* 129 MiB", lambda: _edit(bytes(45 * MIB), 3)),
        Case("A form of 1,001 files", "^400.* 1,?000", lambda: _edit(b"a", 1001)),
        Case("A form's field of 2 MiB", "^400.* (1024KB|1 MiB)", lambda: _edit(jpeg(), user="a" * 2 * MIB)),
        Case("11 pictures", "^400.* 10", lambda: _post(_DRAW, prompt="A fox.", n=11)),
        Case(
            "17 previews", "^400.* 16", lambda: _post(_DRAW, prompt="A fox.", stream=True, partial_images=17)
        ),
        Case("99999x99999", "^400.* 8192", lambda: _post(_DRAW, prompt="A fox.", size="99999x99999")),
    )

    def sample(self) -> object:
        return self._http.post(**_chat(temperature=0)).raise_for_status().json()["choices"]


def _speech(url: str = _SPEAK, clip: bytes | None = None, **fields: object) -> dict[str, Any]:
    voice = {"ref_audio": _data(clip or wav()), "ref_text": "Hello.", "max_frames": 2, "seed": 0}
    return _post(url, **voice, **fields)


def _socket(url: str, *messages: object) -> dict[str, Any]:
    return {"url": url, "messages": messages}


def _upload(clip: bytes) -> dict[str, Any]:
    return {"url": _VOICES, "data": {"name": "a"}, "files": {"audio_sample": clip}}


def _batch(items: int, text: str) -> dict[str, Any]:
    return _speech(f"{_SPEAK}/batch", items=[{"input": text}] * items)


_METADATA = {"type": "response.create", "response": {"metadata": {"a": "a" * 20_000}}}


class SpeechServer(_Served):
    title = "serve, speech"
    model = SPEECH / "base"
    cases = (
        Case("A body of 33 MiB", "^413.* 32 MiB", lambda: _raw(_SPEAK, b" " * 33 * MIB)),
        Case("30,001 characters", "^413.* 30,?000", lambda: _speech(input="a" * 30_001)),
        Case(
            "1,000,001, streamed", "^413.* 1,?000,?000", lambda: _speech(input="a" * 1_000_001, stream=True)
        ),
        Case("A batch of 33", "^400.* 32", lambda: _batch(33, "Hi.")),
        Case("A batch of 160,000 characters", "^413.* 150,?000", lambda: _batch(8, "a" * 20_000)),
        Case(
            "An hour of silence in a small FLAC",
            "^400.* 60 s",
            lambda: _speech(clip=silent_flac(60), input="Hi."),
        ),
        Case("A voice of 32.5 MiB", "^413.* 32 MiB", lambda: _upload(bytes(65 * MIB // 2))),
        Case("A 1,001st voice", "^400.* 1,?000", lambda: _upload(wav()) | {"saved": 1000}),
        Case("A WebSocket message of 33 MiB", "^closed 1009", lambda: _socket(_LIVE, " " * 33 * MIB)),
        Case("A message in 200,000 fragments", "^closed 1013", lambda: _socket(_LIVE, [" "] * 200_000)),
        Case("A message of a million levels", "^error.* 64", lambda: _socket(_LIVE, "[" * MIB)),
        Case(
            "A live piece of 200,000 characters",
            "^error.* 131,?072",
            lambda: _socket(_LIVE, {"type": "input.text", "text": "a" * 200_000}),
        ),
        Case("A realtime event of 2 MiB", "^error.* 1,?048,?576", lambda: _socket(_REALTIME, " " * 2 * MIB)),
        Case("Its metadata of 20,000 characters", "^error.* 16,?384", lambda: _socket(_REALTIME, _METADATA)),
        Case("A 2,049th WebSocket", "^429.* 2,?048", lambda: {"url": _LIVE, "sockets": 2049}),
    )

    def sample(self) -> object:
        return len(self._http.post(**_speech(input="Hi.", response_format="wav")).raise_for_status().content)
