"""Requests to `omnihal serve`, on loopback."""

import asyncio
import base64
import json
import re
import resource
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pytest
import websockets
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

import omnihal
from tests.image_cases import TINY
from tests.servers import serve
from tests.speech_cases import BASE
from tests.stress.limits.caps import MIB, capped, case
from tests.stress.limits.files import jpeg, png, silent_flac, wav
from tests.stress.limits.media_host import start_media_host

pytestmark = pytest.mark.limits

_CHAT, _COMPLETE = "/v1/chat/completions", "/v1/completions"
_DRAW, _EDIT = "/v1/images/generations", "/v1/images/edits"
_SPEAK, _VOICES = "/v1/audio/speech", "/v1/audio/voices"
_LIVE, _REALTIME = "/v1/audio/speech/stream", "/v1/realtime"
_FLAGS = ("--max-batch", 2, "--max-context", 512, "--max-queued-requests", 16)
_JSON = {"content-type": "application/json"}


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


def _stalling() -> Iterator[bytes]:
    yield b"{"
    time.sleep(32)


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


CHAT_CASES = [
    case("Headers of 100 KiB", "^431", lambda: _chat() | {"headers": {"x-long": "a" * 100 * 1024}}),
    case("A body of 9 MiB", "^413.* 8 MiB", lambda: _raw(_COMPLETE, b" " * 9 * MIB)),
    case(
        "A chat of 200 MiB, of no stated length",
        "^413.* 64 MiB",
        lambda: _raw(_CHAT, iter([b" " * MIB] * 200)),
    ),
    case("A body that stalls", "^408", lambda: _raw(_CHAT, _stalling())),
    case("JSON of 100,000 levels", "^400.* 200", lambda: _raw(_CHAT, b"[" * 100_000)),
    case("JSON of 10 million values", "^413.* 500,?000", lambda: _raw(_CHAT, b"[" + b"0," * 10**7 + b"0]")),
    case("JSON of 100,000 objects", "^413.* 30,?000", lambda: _raw(_CHAT, b"[" + b"{}," * 10**5 + b"0]")),
    case("A number of a million digits", "^400.* 4,?300", lambda: _raw(_CHAT, b"9" * MIB)),
    case("A message of 60 MiB", "^400.*context", lambda: _chat("a" * 60 * MIB)),
    case("10,001 messages", "^400.* 10,?000", lambda: _chat(turns=10_001)),
    case("129 choices", "^400.* 128", lambda: _chat(n=129)),
    case("More choices than the queue holds", "^400.* 18", lambda: _chat(n=19)),
    case("21 top_logprobs", "^400.* 20", lambda: _chat(logprobs=True, top_logprobs=21)),
    case("17 photos in a chat", "^400.* 16", lambda: _chat(_photos(jpeg(), 17))),
    case("A PNG of 10 billion pixels", "^400.*250,000,000", lambda: _chat(_photos(png(10**5, 10**5)))),
    case("An upload of 51 MiB", "^413.* 50 MiB", lambda: _edit(bytes(51 * MIB))),
    case("A form of 135 MiB", "^413.* 129 MiB", lambda: _edit(bytes(45 * MIB), 3)),
    case("A form of 1,001 files", "^400.* 1,?000", lambda: _edit(b"a", 1001)),
    case("A form's field of 2 MiB", "^400.* (1024KB|1 MiB)", lambda: _edit(jpeg(), user="a" * 2 * MIB)),
    case("11 pictures", "^400.* 10", lambda: _post(_DRAW, prompt="A fox.", n=11)),
    case("17 previews", "^400.* 16", lambda: _post(_DRAW, prompt="A fox.", stream=True, partial_images=17)),
    case("99999x99999", "^400.* 8192", lambda: _post(_DRAW, prompt="A fox.", size="99999x99999")),
]
SPEECH_CASES = [
    case("A body of 33 MiB", "^413.* 32 MiB", lambda: _raw(_SPEAK, b" " * 33 * MIB)),
    case("30,001 characters", "^413.* 30,?000", lambda: _speech(input="a" * 30_001)),
    case("1,000,001, streamed", "^413.* 1,?000,?000", lambda: _speech(input="a" * 1_000_001, stream=True)),
    case("A batch of 33", "^400.* 32", lambda: _batch(33, "Hi.")),
    case("A batch of 160,000 characters", "^413.* 150,?000", lambda: _batch(8, "a" * 20_000)),
    case(
        "An hour of silence in a small FLAC",
        "^400.* 60 s",
        lambda: _speech(clip=silent_flac(60), input="Hi."),
    ),
    case("A voice of 32.5 MiB", "^413.* 32 MiB", lambda: _upload(bytes(65 * MIB // 2))),
]
SOCKET_CASES = [
    case("A WebSocket message of 33 MiB", "^closed 1009", lambda: _socket(_LIVE, " " * 33 * MIB)),
    case("A message in 200,000 fragments", "^closed 1013", lambda: _socket(_LIVE, [" "] * 200_000)),
    case("A message of 100,000 levels", "^error.* 200", lambda: _socket(_LIVE, "[" * 100_000)),
    case(
        "A live piece of 200,000 characters",
        "^error.* 131,?072",
        lambda: _socket(_LIVE, {"type": "input.text", "text": "a" * 200_000}),
    ),
    case("A realtime event of 2 MiB", "^error.* 1,?048,?576", lambda: _socket(_REALTIME, " " * 2 * MIB)),
    case("Its metadata of 20,000 characters", "^error.* 16,?384", lambda: _socket(_REALTIME, _METADATA)),
]


@pytest.fixture(scope="module")
def media_host():
    return start_media_host()


@pytest.fixture(scope="module")
def chat_server(media_host):
    flags = (*_FLAGS, "--allowed-media-domain", media_host)
    with serve(TINY, *flags, environment={"no_proxy": "127.0.0.1"}) as server:
        yield server


@pytest.fixture(scope="module")
def voices(tmp_path_factory):
    return omnihal.Voices(tmp_path_factory.mktemp("voices"))


@pytest.fixture(scope="module")
def speech_server(voices):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with serve(BASE, *_FLAGS, "--voices-dir", voices.folder) as server:
        yield server


@pytest.fixture
def chat(chat_server):
    """The server, which must answer an ordinary request after the test as it did before."""
    before = chat_server.http.post(**_chat(temperature=0)).json()["choices"]
    yield chat_server
    chat_server.wait_idle()
    assert chat_server.http.post(**_chat(temperature=0)).json()["choices"] == before


@pytest.fixture
def speech(speech_server):
    """The server, which must answer an ordinary request after the test as it did before."""
    ordinary = _speech(input="Hi.", response_format="wav")
    before = speech_server.http.post(**ordinary).raise_for_status().content
    yield speech_server
    assert len(speech_server.http.post(**ordinary).raise_for_status().content) == len(before)


def assert_refused(server, says, request):
    with capped(server.process.pid):
        reply = server.http.post(**request)
    assert re.search(says, f"{reply.status_code} {reply.json()['error']['message']}")


@pytest.mark.parametrize(("says", "arguments"), CHAT_CASES)
def test_a_text_and_image_server_refuses(chat, says, arguments):
    assert_refused(chat, says, arguments())


def test_a_request_is_refused_when_the_queue_is_full(chat):
    filling = _post(_COMPLETE, prompt="Hi", n=18, max_tokens=500, ignore_eos=True, stream=True)
    with chat.http.stream("POST", **filling) as reply:
        reply.raise_for_status()
        assert_refused(chat, "^429", _chat())


@pytest.mark.parametrize(
    ("path", "says"), [("flood", "^413.* 50 MiB"), ("slow", "^400.* 20 s"), ("loop", "^400.* 5 times")]
)
def test_a_download_that_never_ends_is_refused(chat, media_host, path, says):
    assert_refused(chat, says, _chat([{"type": "image_url", "image_url": f"http://{media_host}/{path}"}]))


@pytest.mark.parametrize(("says", "arguments"), SPEECH_CASES)
def test_a_speech_server_refuses(speech, says, arguments):
    assert_refused(speech, says, arguments())


def test_a_1_001st_voice_is_refused(speech, voices):
    for number in range(1000):
        voices.add(str(number), wav(0.3))
    assert_refused(speech, "^400.* 1,?000", _upload(wav()))


def _first_error(socket, messages):
    """Or else how the server closed. A list is sent as the fragments of one message."""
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


@pytest.mark.parametrize(("says", "arguments"), SOCKET_CASES)
def test_a_websocket_refuses(speech, says, arguments):
    sent = arguments()
    with capped(speech.process.pid), connect(speech.ws_url + sent["url"], max_queue=None) as socket:
        assert re.search(says, _first_error(socket, sent["messages"]))


def test_a_2_049th_websocket_is_refused(speech):
    async def crowd():
        sockets = [await websockets.connect(speech.ws_url + _LIVE, ping_interval=None) for _ in range(2048)]
        with capped(speech.process.pid), pytest.raises(InvalidStatus) as refusal:
            await websockets.connect(speech.ws_url + _LIVE)
        await asyncio.gather(*(socket.close() for socket in sockets))
        return refusal.value.response

    reply = asyncio.run(crowd())
    assert reply.status_code == 429 and re.search("2,?048", json.loads(reply.body)["error"]["message"])
