"""Sleep and wake over HTTP. The engine is in a thread, where a test can make it fail."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

import pytest

pytest.importorskip("fastapi")

import openai

from omnihal.plan import Plan
from omnihal.runtime.errors import EngineError
from omnihal.speech.speaker import Speaker, Speaking
from tests.omnihal.server.speech.live_client import LiveClient
from tests.servers import hosted, wait_until
from tests.speech_cases import CUSTOM_VOICE

SPEECH = {"input": "Hello.", "voice": "ryan", "temperature": 0, "max_frames": 2, "ignore_eos": True}
ROUTES = ("/sleep", "/wake_up", "/v1/omni/sleep", "/v1/omni/wakeup")


@pytest.fixture(scope="module")
def module_server(tmp_path_factory):
    with hosted(CUSTOM_VOICE, tmp_path_factory.mktemp("voices"), sleep_seconds=0.3) as server:
        server.audio = speak(server).raise_for_status().content
        yield server


@pytest.fixture
def server(module_server):
    """Every test ends with a wake, after which the model must speak as it did at first."""
    yield module_server
    assert module_server.http.post("/wake_up").json() == {"is_sleeping": False}
    assert speak(module_server).content == module_server.audio


def speak(server):
    return server.http.post("/v1/audio/speech", json=SPEECH)


def code(response):
    return response.status_code, response.json()["error"]["code"]


def state(server):
    statuses = [server.http.get(path).status_code for path in ("/health", "/ready")]
    return server.http.get("/is_sleeping").json()["is_sleeping"], *statuses


def fail(*_):
    raise EngineError("out of memory")


def test_a_sleeping_server_is_healthy_and_refuses_once_and_clearly(server):
    for level in (1, 1, 2):
        assert server.http.post("/sleep", params={"level": level}).json() == {"is_sleeping": True}
    assert state(server) == (True, 200, 503)
    client = openai.OpenAI(base_url=server.http.base_url.join("/v1"), api_key="k", http_client=server.http)
    with pytest.raises(openai.InternalServerError, match="asleep; POST /wake_up") as raised:
        client.audio.speech.create(model="tts-1", voice="ryan", input="Hello.")
    assert raised.value.request.headers["x-stainless-retry-count"] == "0"
    assert "retry-after" not in raised.value.response.headers
    metrics = server.http.get("/metrics").text
    assert "omnihal_asleep 1.0" in metrics and "omnihal_requests_running 0.0" in metrics


def test_a_sleep_ends_the_threads_that_requests_started(server):
    server.http.post("/v1/audio/speech", json=SPEECH | {"response_format": "flac"}).raise_for_status()
    coders = [thread for thread in threading.enumerate() if thread.name.startswith("omnihal outputs")]
    assert coders and server.http.post("/sleep").is_success
    wait_until(lambda: not any(thread.is_alive() for thread in coders), 10)


def test_the_routes_of_vllm_omni(server):
    assert server.http.post("/v1/omni/wakeup").json()["status"] == "SKIPPED"
    slept = server.http.post("/v1/omni/sleep", json={"stage_ids": [0, 1]}).json()
    assert (slept["status"], len(slept["acks"]), state(server)) == ("SUCCESS", 2, (True, 200, 503))
    assert server.http.post("/v1/omni/wakeup", json={"stage_ids": [0, 1]}).json()["status"] == "SUCCESS"
    assert state(server) == (False, 200, 200)


def test_nobody_else_puts_it_to_sleep(server, custom_voice_server, monkeypatch):
    for path in ROUTES:
        assert server.http.post(path, headers={"Authorization": "Bearer wrong"}).status_code == 401
        assert (
            custom_voice_server.http.post(path, headers={"origin": "http://page.example"}).status_code == 403
        )
        assert custom_voice_server.http.get(path).status_code == 405
    assert server.http.post("/sleep?level=3").json()["error"]["param"] == "level"
    assert server.http.post("/v1/omni/sleep", json={"level": 0}).json()["error"]["param"] == "level"
    for path, misplaced in (("/sleep", {"json": {"level": 2}}), ("/v1/omni/sleep", {"params": {"level": 1}})):
        assert server.http.post(path, **misplaced).json().get("error", {}).get("param") == "level"
    monkeypatch.setattr(server.state, "options", replace(server.state.options, may_sleep=False))
    assert code(server.http.post("/sleep")) == (400, "sleep_unavailable")
    assert state(server) == state(custom_voice_server) == (False, 200, 200)


@pytest.mark.parametrize("woken", [False, True])
def test_an_admitted_request_finishes_first_though_the_engine_has_yet_to_see_it(server, monkeypatch, woken):
    go, stream = threading.Event(), Speaker.stream

    async def held(*arguments, **named):
        await asyncio.to_thread(go.wait, 60)
        return await stream(*arguments, **named)

    monkeypatch.setattr(Speaker, "stream", held)
    with ThreadPoolExecutor() as pool:
        try:
            admitted = pool.submit(speak, server)
            wait_until(lambda: server.state.admitted)
            sleep = pool.submit(server.http.post, "/sleep")
            wait_until(lambda: state(server) == (False, 200, 503))
            assert code(speak(server)) == (503, "falling_asleep")
            if woken:
                assert server.http.post("/wake_up").is_success and code(sleep.result()) == (409, "woken")
        finally:
            go.set()
    assert admitted.result().content == server.audio
    assert state(server) == ((False, 200, 200) if woken else (True, 200, 503))


def test_live_text_that_keeps_trickling_in_is_cut_off_and_told_why(server):
    with LiveClient(server) as live, ThreadPoolExecutor() as pool:
        live.configure(voice="ryan", response_format="pcm", ignore_eos=True)
        live.say("One ")
        wait_until(lambda: server.state.admitted)
        sleep = pool.submit(server.http.post, "/sleep")
        while not wait([sleep], 0.1).done:
            live.say("more ")
        assert sleep.result().json() == {"is_sleeping": True}
        *_, error, done = live.until("audio.done")[1]
    assert (error["error"]["code"], done["finish_reason"]) == ("falling_asleep", "error")


def test_a_client_that_does_not_read_is_cut_off(server, monkeypatch):
    read, first = Speaking.__anext__, []

    async def endless(speaking):
        first[:] = first or [await read(speaking)]
        return first[0]

    monkeypatch.setattr(Speaking, "__anext__", endless)
    with server.http.stream("POST", "/v1/audio/speech", json=SPEECH | {"response_format": "pcm"}):
        assert server.http.post("/sleep").json() == {"is_sleeping": True}
    monkeypatch.undo()


@pytest.mark.slow
def test_calls_at_the_same_time_are_harmless(server):
    with ThreadPoolExecutor(6) as pool:
        assert [each.status_code for each in pool.map(server.http.post, ROUTES + ROUTES[:2])] == [200] * 6


def test_a_failed_sleep_or_wake_is_reported_and_changes_nothing(server, monkeypatch):
    for verb, path, before in (
        ("sleep", "/sleep", (False, 200, 200)),
        ("wake", "/wake_up", (True, 200, 503)),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(server.state.supervisor.models[0], verb, fail)
            response = server.http.post(path)
        assert code(response) == (500, f"{verb}_failed") and "out of memory" in response.text
        assert state(server) == before
        assert server.http.post(path).is_success


@pytest.mark.slow
def test_a_worker_that_ends_asleep_is_replaced_only_by_a_wake(server, monkeypatch):
    server.http.post("/sleep").raise_for_status()
    model, noticed = server.state.supervisor.models[0], []
    model.close()
    monkeypatch.setattr(model, "close", lambda: noticed.append(True))
    wait_until(lambda: len(noticed) > 1, 10)  # The supervisor goes on watching, and starts nothing.
    with monkeypatch.context() as patch:
        patch.setattr(Plan, "start_together", fail)
        assert server.http.post("/sleep?level=2").is_success and server.http.get("/metrics").is_success
        assert code(server.http.post("/wake_up")) == (500, "wake_failed")
        assert state(server) == (True, 200, 503)
