"""The speech routes under other options, and with planted faults. The application runs in this process."""

import asyncio
import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

pytest.importorskip("fastapi")
pytest.importorskip("av")

import httpx
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from omnihal.runtime.errors import EngineError
from omnihal.runtime.worker.client import Client
from omnihal.server import budget, responses
from omnihal.server.realtime.responder import RESPONSES_AT_ONCE
from omnihal.server.speech import sockets, synthesis, voices
from omnihal.speech.speaker import Speaking
from tests.omnihal.server.speech.clients import assert_golden, clip, events, fields, refusal, speak
from tests.omnihal.server.speech.live_client import LiveClient
from tests.servers import hosted, wait_until
from tests.speech_cases import ALL_CASES, BASE, FOLDER, SHORT_CLIP, VOICE_DESIGN

SAILOR = ALL_CASES["vd_english_eos"]


@pytest.fixture(scope="module")
def design(tmp_path_factory):
    aliases = {"onyx": SAILOR["inputs"]["instruct"]}
    with hosted(VOICE_DESIGN, tmp_path_factory.mktemp("voices"), voice_aliases=aliases) as server:
        yield server


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    options = {
        "voice_aliases": {"narrator": "ada", "nova": "ada"},
        "voice_list": "names",
        "allowed_local_media_path": FOLDER,
    }
    with hosted(BASE, tmp_path_factory.mktemp("voices"), **options) as server:
        server.state.voices.add("ada", SHORT_CLIP)
        yield server


@pytest.fixture
def failing(monkeypatch):
    """The engine fails after a stream's first chunk."""
    read, begun = Speaking.__anext__, set()

    async def fail(speaking):
        if speaking in begun:
            raise EngineError("the device failed")
        begun.add(speaking)
        return await read(speaking)

    monkeypatch.setattr(Speaking, "__anext__", fail)


def test_on_voice_design_an_alias_is_a_placeholder_or_a_description(design):
    body = fields(SAILOR)
    assert_golden(SAILOR, design.http.post("/v1/audio/speech", json=body | {"voice": "alloy"}).content)
    del body["instruct"]
    assert_golden(SAILOR, design.http.post("/v1/audio/speech", json=body | {"voice": "Onyx"}).content)
    assert "--voice-alias alloy=" in refusal(speak(design, voice="alloy"))["message"]


def test_an_alias_names_a_saved_voice_and_an_allowed_path_is_read(base):
    assert clip(base, voice="Narrator") == clip(
        base, ref_audio="audio/ref_short.wav", x_vector_only_mode=True
    )


def test_an_openai_name_reaches_a_saved_voice_only_through_its_alias(base):
    assert clip(base, voice="nova") == clip(base, voice="ada")
    base.state.voices.add("alloy", SHORT_CLIP)
    refused, listed = speak(base, voice="alloy"), base.http.get("/v1/audio/voices").json()
    base.state.voices.remove("alloy")
    assert "--voice-alias alloy=" in refusal(refused)["message"] and "alloy" not in listed["voices"]


def test_saved_voices_are_listed_only_with_the_key(base):
    assert base.http.get("/v1/audio/voices").json()["voices"] == ["ada", "narrator", "nova"]
    anonymous = base.http.get("/v1/audio/voices", headers={"Authorization": ""})
    assert "ada" not in anonymous.text and anonymous.json()["voices"] == ["narrator", "nova"]


def _by_post(server, voice, caller):
    clip(server, **voice, **caller)


def _by_batch(server, voice, caller):
    body = {"items": [{"input": "Hi."}], **voice, **caller}
    assert server.http.post("/v1/audio/speech/batch", json=body).json()["succeeded"] == 1


def _by_live_socket(server, voice, caller):
    with LiveClient(server) as client:
        client.configure(**voice, **caller)
        client.say("Hi.")
        client.send("input.done")
        client.until("session.done")


def _by_realtime(server, voice, caller):
    words = {"role": "user", "content": [{"type": "input_text", "text": "Hi."}]}
    with connect(f"{server.ws_url}/v1/realtime", additional_headers=server.headers) as client:
        client.send(json.dumps({"type": "session.update", "session": {"audio": {"output": voice}, **caller}}))
        client.send(json.dumps({"type": "response.create", "response": {"input": [words]}}))
        while json.loads(client.recv(60))["type"] != "response.done":
            pass


@pytest.mark.parametrize("send", [_by_post, _by_batch, _by_live_socket, _by_realtime])
def test_a_clip_is_encoded_again_for_each_caller_on_every_route(base, monkeypatch, send):
    encoded, encode = [], Client.encode
    monkeypatch.setattr(Client, "encode", lambda *arguments: encoded.append(1) or encode(*arguments))
    for count, field in enumerate(("user", "safety_identifier", "prompt_cache_key", "cache_salt"), 1):
        for _ in range(2):
            send(base, {"voice": "ada", "max_frames": 1}, {field: send.__name__})
            assert len(encoded) == count


def test_a_full_store_takes_only_replacements(base, monkeypatch):
    def upload(name):
        form, files = {"name": name, "replace": "true"}, {"audio_sample": SHORT_CLIP.read_bytes()}
        return base.http.post("/v1/audio/voices", data=form, files=files)

    monkeypatch.setattr(voices, "MAX_VOICES", 1)
    assert refusal(upload("bo"))["code"] == "too_many_voices"
    assert upload("ada").status_code == 200


@pytest.mark.parametrize("content", [b"damaged", b"omnihal voice 2\n"])
def test_an_unreadable_voice_is_the_servers_fault_and_only_its_log_has_the_path(base, caplog, content):
    store = base.state.voices
    before = set(store.folder.iterdir())
    store.add("bo", SHORT_CLIP)
    (path,) = set(store.folder.iterdir()) - before
    path.write_bytes(content)
    response = speak(base, voice="bo")
    path.unlink()
    assert refusal(response, 500)["code"] == "voice_store_error"
    assert str(store.folder) in caplog.text and str(store.folder) not in response.text


def test_so_is_a_folder_that_cannot_be_used(base, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setattr(base.state.voices, "folder", tmp_path / "file")
    for response in (
        base.http.post(
            "/v1/audio/voices", data={"name": "bo"}, files={"audio_sample": SHORT_CLIP.read_bytes()}
        ),
        base.http.get("/v1/audio/voices"),
        base.http.delete("/v1/audio/voices/ada"),
    ):
        assert str(tmp_path) not in refusal(response, 500)["message"]


def test_a_whole_clip_is_bounded_in_bytes_and_a_stream_is_not(design, monkeypatch):
    monkeypatch.setattr(responses, "MAX_WHOLE_BYTES", 1000)
    assert "stream it" in refusal(speak(design), 413)["message"]
    assert len(clip(design, stream=True)) > 1000


@pytest.mark.parametrize("way", ["audio", "sse"])
def test_a_failure_in_mid_stream_never_looks_like_the_end(design, failing, way):
    received, body = b"", {"input": "Hello.", "stream_format": way}
    with design.http.stream("POST", "/v1/audio/speech", json=body) as response:
        with pytest.raises(httpx.RemoteProtocolError):
            for piece in response.iter_bytes():
                received += piece
        assert response.status_code == 200 and received
    if way == "sse":
        assert [each["type"] for each in events(received.decode())] == [
            "speech.audio.delta",
            "speech.audio.error",
        ]
    assert (
        design.http.get(f"/v1/audio/speech/{response.headers['x-request-id']}").json()["finish_reason"]
        == "error"
    )


def test_a_failure_in_live_text_is_told(design, failing):
    with LiveClient(design) as client:
        client.configure()
        client.say("Take bus 9 h")
        frames, (_, error, done) = client.until("audio.done")
    assert frames and error["message"] == "the device failed" and done["error"]


def test_a_text_that_stalls_is_spoken_and_gives_up_its_place(design, monkeypatch):
    monkeypatch.setattr(design.state, "options", replace(design.state.options, body_seconds=0.3))
    with LiveClient(design) as client:
        client.configure(max_frames=20, ignore_eos=True)
        client.say("Take bus 9 h")
        _, (_, done, error) = client.until("error")
        assert (done["usage"]["output_tokens"], error["error"]["code"]) == (20, "idle")
        with pytest.raises(ConnectionClosed):
            client.next()
    wait_until(lambda: not design.state.admitted)


@pytest.mark.parametrize("path", ["/v1/realtime", "/v1/audio/speech/stream"])
def test_a_browsers_socket_opens_with_its_key_and_closes_when_idle(design, monkeypatch, path):
    monkeypatch.setattr(design.state, "options", replace(design.state.options, stall_seconds=0.2))
    with connect(design.ws_url + path, subprotocols=["realtime", "openai-insecure-api-key.k"]) as client:
        assert client.subprotocol == "realtime"
        client.recv(30)
        with pytest.raises(ConnectionClosed):
            client.recv(30)


def test_a_realtime_hang_up_cancels_responses_that_have_sent_nothing(design, monkeypatch):
    monkeypatch.setattr(Speaking, "__anext__", lambda speaking: asyncio.sleep(60))
    words = {"role": "user", "content": [{"type": "input_text", "text": "Hi."}]}
    with connect(f"{design.ws_url}/v1/realtime", additional_headers=design.headers, max_queue=None) as client:
        for _ in range(RESPONSES_AT_ONCE + 2):
            client.send(
                json.dumps(
                    {"type": "response.create", "response": {"conversation": "none", "input": [words]}}
                )
            )
        wait_until(lambda: design.state.admitted == RESPONSES_AT_ONCE)
    wait_until(lambda: not design.state.admitted, 10)


def test_a_batch_whose_worker_ends_is_to_be_tried_again(design, monkeypatch):
    def end(*arguments):
        monkeypatch.setattr(design.state.supervisor, "failure", EngineError("the worker ended"))
        raise design.state.supervisor.failure

    monkeypatch.setattr(synthesis, "whole", end)
    response = design.http.post("/v1/audio/speech/batch", json={"items": [{"input": "Hi."}]})
    assert refusal(response, 503)["code"] == "worker_ended"


def test_a_server_that_is_stopping_finishes_a_batch(design, monkeypatch):
    whole = synthesis.whole

    def stop_and_speak(*arguments):
        design.state.drain()
        return whole(*arguments)

    monkeypatch.setattr(design.state, "_stopping", False)  # So that it is put back.
    monkeypatch.setattr(synthesis, "whole", stop_and_speak)
    body = {"items": [{"input": "Hi."}] * 4, "max_frames": 1}
    assert design.http.post("/v1/audio/speech/batch", json=body).json()["succeeded"] == 4


def test_sockets_are_counted_and_one_too_many_is_refused(base, monkeypatch):
    monkeypatch.setattr(sockets, "MAX_SOCKETS", 1)
    with LiveClient(base), pytest.raises(InvalidStatus, match="429"):
        connect(f"{base.ws_url}/v1/realtime", additional_headers=base.headers)
    wait_until(lambda: not base.state.open_sockets, 10)


def test_what_requests_and_sockets_hold_is_bounded_together_and_given_back(base, monkeypatch):
    held, cloned = base.state.budget, {"ref_audio": "audio/ref_short.wav", "x_vector_only_mode": True}
    size = SHORT_CLIP.stat().st_size
    monkeypatch.setattr(budget, "ALWAYS_GRANTED", 1000)
    monkeypatch.setattr(budget, "MAX_HELD_BYTES", size * 3 // 2)
    with (
        LiveClient(base) as live,
        connect(f"{base.ws_url}/v1/realtime", additional_headers=base.headers) as realtime,
    ):
        live.configure(**cloned)
        assert refusal(speak(base, **cloned), 429)["code"] == "queue_full"
        realtime.recv(30)
        realtime.send(json.dumps({"type": "session.update", "session": {"instructions": "a" * size}}))
        assert json.loads(realtime.recv(30)).get("error", {}).get("code") == "queue_full"
    wait_until(lambda: not held.total, 10)
    clip(base, **cloned)
    wait_until(lambda: not held.total, 10)


@pytest.mark.parametrize("way", ["in", "out"])
def test_others_run_between_messages_that_came_together(base, way):
    async def ready(*message):
        return {"type": "websocket.receive", "text": "{}"}

    async def main():
        other = asyncio.create_task(asyncio.sleep(0))
        socket = sockets.Socket(SimpleNamespace(receive=ready, send=ready), base.state)
        for _ in range(5):
            await (socket.receive(60) if way == "in" else socket.send(b"a"))
        return other.done()

    assert asyncio.run(main())
