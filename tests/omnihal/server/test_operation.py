"""A real server over a tiny text model with random weights, which never stops writing by itself."""

import http.client
import itertools
import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import psutil
import pytest

pytest.importorskip("fastapi")

import httpx
import openai
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from omnihal.server import bodies, gate, json_input
from tests.servers import serve, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # What openai says of /v1/completions.

CONFIG = {
    "model_type": "qwen3",
    "vocab_size": 64,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 16384,
}
RUNNING, QUEUED = 2, 3
FLAGS = (
    "--random-weights",
    "--served-model-name",
    "org/tiny",
    "--prefill-chunk",
    16,
    "--kernels",
    "reference",
)
LOAD = ("--max-num-seqs", RUNNING, "--max-queued-requests", QUEUED)
ENDLESS = {"prompt": [1, 2, 3], "max_tokens": 16000}
JSON = {"Content-Type": "application/json"}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return folder


@pytest.fixture(scope="module")
def server(tiny):
    with serve(tiny, *FLAGS, *LOAD, key="secret") as server:
        yield server
        assert "Traceback" not in server.log()


def connection(server):
    return closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=30))


def send(stack, server, **body):
    """A request whose response is not awaited. Closing it hangs up."""
    link = stack.enter_context(connection(server))
    link.request("POST", "/v1/completions", json.dumps(ENDLESS | body), JSON | server.headers)
    return link


def error_of(response, status):
    assert response.status_code == status, response.text
    assert response.headers["x-request-id"]
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def worker_of(server):
    (worker,) = wait_until(psutil.Process(server.process.pid).children)
    return worker


def test_the_model_is_listed_and_announced(server):
    assert [model.id for model in server.openai.models.list()] == ["org/tiny"]
    assert server.http.get("/v1/models/").json()["object"] == "list"
    assert server.openai.models.retrieve("org/tiny").max_model_len == 16384
    with pytest.raises(openai.NotFoundError, match="org/tiny"):
        server.openai.completions.create(model="other", prompt=[1])
    wait_until(lambda: f"serving org/tiny at {server.url} on cpu in float32: a KV pool of" in server.log())


def test_metrics_are_current_after_a_request(server):
    before = server.metrics()
    server.openai.completions.create(model="org/tiny", prompt=[1], max_tokens=5)
    change = {name: value - before[name] for name, value in server.metrics().items()}
    steps = change["omnihal_graph_replays_total"], change["omnihal_eager_decode_steps_total"]
    assert steps in ((6, 0), (0, 4))  # The CPU has graphs where there is a C compiler.
    assert change['omnihal_requests_total{outcome="completed"}'] == 1
    assert change["omnihal_first_output_seconds_count"] == 1
    assert change["omnihal_fallbacks"] == 0


def test_probes_and_scrapes_answer_while_the_engine_does_not(server):
    before, worker = server.metrics(), worker_of(server)
    worker.suspend()
    try:
        assert server.status("/health") == 200
        assert server.metrics()["omnihal_total_pages"] == before["omnihal_total_pages"]
    finally:
        worker.resume()


def test_ten_times_the_running_limit_gets_answers_or_quick_refusals(server):
    def ask(_):
        return server.http.post("/v1/completions", json={"prompt": [1], "max_tokens": 8})

    total, admitted, worker = 10 * RUNNING, RUNNING + QUEUED, worker_of(server)
    with ThreadPoolExecutor(total) as pool:
        worker.suspend()  # So the refusals, and the probe, come with no help from the engine.
        try:
            calls = [pool.submit(ask, i) for i in range(total)]
            wait_until(lambda: sum(call.done() for call in calls) == total - admitted, 20)
            assert server.status("/health") == server.status("/ready") == 200
        finally:
            worker.resume()
    responses = sorted((call.result() for call in calls), key=lambda response: response.status_code)
    assert [each.json()["usage"]["completion_tokens"] for each in responses[:admitted]] == [8] * admitted
    for response in responses[admitted:]:
        assert error_of(response, 429)["code"] == "queue_full"
        assert response.headers["Retry-After"] == "1"
    assert server.metrics()['omnihal_requests_rejected_total{reason="queue_full"}'] == total - admitted


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_cancels_running_and_queued_requests(server, stream):
    cancelled = 'omnihal_requests_total{outcome="cancelled"}'
    before = server.metrics()
    with ExitStack() as stack:
        for _ in range(RUNNING + QUEUED):
            send(stack, server, stream=stream)
        wait_until(lambda: server.metrics()["omnihal_requests_waiting"] == QUEUED)
        now = server.metrics()
        assert now["omnihal_requests_running"] == RUNNING
        assert now["omnihal_free_pages"] < now["omnihal_total_pages"]
    server.wait_idle()
    assert server.metrics()[cancelled] - before[cancelled] == RUNNING + QUEUED


def test_hang_ups_at_any_moment_leave_nothing_behind(server):
    process = psutil.Process(server.process.pid)
    threads = process.num_threads()
    for index in range(100):
        with ExitStack() as stack:
            send(stack, server, stream=index % 2 == 0, prompt=[index % 60] * 100)
            time.sleep(index % 5 / 1000)
    server.wait_idle()
    wait_until(lambda: process.num_threads() <= threads + 2, 10)  # asyncio's pool may have grown.


def test_the_key_guards_all_but_the_probes(server):
    for headers in ({}, {"Authorization": "Bearer secre"}, {"Authorization": b"Bearer \xe9"}):
        with httpx.Client(base_url=server.url, headers=headers, trust_env=False) as client:
            assert client.get("/health").status_code == client.get("/ready").status_code == 200
            for path in ("/v1/models", "/metrics", "/openapi.json"):
                assert error_of(client.get(path), 401)["code"] == "invalid_api_key"
            error_of(client.post("/v1/audio/voices"), 401)
    with pytest.raises(InvalidStatus, match="401"):
        connect(f"{server.ws_url}/v1/realtime", proxy=None)


@pytest.mark.parametrize(
    ("headers", "start", "status"),
    [
        ({"Content-Length": "100", "Authorization": "Bearer wrong"}, b"", 401),
        ({"Content-Length": str(bodies.DEFAULT_BYTES + 1)}, b"", 413),
        ({"Transfer-Encoding": "chunked"}, b"fffffff\r\n" + b" " * (bodies.DEFAULT_BYTES + 1), 413),
        ({"Content-Length": "8000000"}, b'{"prompt":[' + b"1," * (json_input.MAX_VALUES + 1), 413),
        ({"Content-Length": "100", "Cookie": "a" * gate.MAX_HEAD_BYTES}, b"", 431),
    ],
    ids=["key", "length", "chunked", "values", "headers"],
)
def test_a_body_is_refused_before_it_has_all_been_sent(server, headers, start, status):
    with connection(server) as link:
        link.putrequest("POST", "/v1/completions")
        for header in (JSON | server.headers | headers).items():
            link.putheader(*header)
        link.endheaders(start)
        response = link.getresponse()
        assert response.status == status
        assert json.load(response)["error"]["message"]


@pytest.mark.parametrize(
    ("body", "param"),
    [
        (b"", None),
        (b"{", None),
        (b"[]", None),
        (b'{"prompt": "\xff"}', None),
        (b"{}", "prompt"),
        (b'{"prompt": []}', "prompt"),
        (b'{"prompt": [1, true]}', "prompt[1]"),
        (b'{"prompt": [1], "temperature": NaN}', "temperature"),
        (b'{"prompt": [1], "temperature": -1}', "temperature"),
        (b'{"prompt": [1], "top_p": 1e999}', "top_p"),
        (b'{"prompt": [1], "top_p": 1' + b"0" * 400 + b"}", "top_p"),
        (b'{"prompt": [1], "seed": 1' + b"0" * 5000 + b"}", None),
        (b'{"prompt": [1], "max_tokens": "5"}', "max_tokens"),
        (b'{"prompt": [1], "n": 6}', "n"),
        (b'{"prompt": [[1], [64]], "stream": true}', "prompt"),
        (b'{"prompt": [1], "\\ud800": 1, "top_k": "\\ud800"}', None),
        (b'{"prompt": [1], "stop": [""]}', "stop"),
        (b'{"prompt": [1], "do_sample": false}', "do_sample"),
        (b'{"prompt": [1], "extra_body": {"top_k": 1}}', "extra_body"),
        (b'{"prompt": [1], "response_format": {"type": "text", "schema": {"a": 1}}}', "response_format.type"),
        (b'{"prompt": [1], "suffix": "x"}', "suffix"),
        (b'{"prompt": [1], "max_completion_tokens": 2}', "max_completion_tokens"),
    ],
    ids=lambda value: repr(value)[:50],
)
def test_a_bad_body_is_a_400_in_the_envelope(server, body, param):
    error = error_of(server.http.post("/v1/completions", content=body, headers=JSON), 400)
    assert param is None or error["param"] == param


def test_every_route_that_takes_json_bounds_its_depth(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    bodies = {path: each.get("post", {}).get("requestBody", {}) for path, each in paths.items()}
    routes = [path for path, body in bodies.items() if "application/json" in body.get("content", ())]
    assert len(routes) >= 7
    for path in routes:
        response = server.http.post(path, content=b"[" * 300 + b"]" * 300, headers=JSON)
        assert "200 deep" in error_of(response, 400)["message"], path


def test_no_odd_value_in_any_field_is_a_500(server):
    odd = [
        None,
        True,
        -1,
        0,
        2**63,
        1e308,
        5e-324,
        float("nan"),
        "",
        "\0",
        "\ud800",
        [],
        [-1],
        [[]],
        {"": {}},
    ]
    fields = server.http.get("/openapi.json").json()["components"]["schemas"]["CompletionBody"]["properties"]
    valid = {"prompt": [1, 2], "max_tokens": 1, "echo": True, "logprobs": 1}
    for name, value in itertools.product(fields, odd):
        if (name, value) != ("max_tokens", None):  # That one fills the context.
            body = json.dumps(valid | {name: value})
            response = server.http.post("/v1/completions", content=body, headers=JSON)
            assert response.status_code in (200, 400, 404), body


def test_routing_errors_have_the_envelope_and_echo_the_request_id(server):
    assert "/docs" in error_of(server.http.get("/docs"), 404)["message"]
    response = server.http.get("/v1/completions", headers={"x-request-id": "mine-1"})
    error_of(response, 405)
    assert (response.headers["allow"], response.headers["x-request-id"]) == ("POST", "mine-1")
    assert "/v1/chat/completions" in server.http.get("/openapi.json").json()["paths"]


def test_a_speech_model_refuses_text_and_foreign_pages(custom_voice_server):
    server = custom_voice_server

    def post(**headers):
        return server.http.post("/v1/completions", json={"prompt": "Hi"}, headers=headers)

    assert "/v1/audio/speech" in error_of(post(origin=server.url), 400)["message"]
    renamed = f"page.example:{server.port}"
    for headers in ({"origin": "null"}, {"origin": f"http://{renamed}", "host": renamed}):
        error_of(post(**headers), 403)
    with pytest.raises(InvalidStatus, match="403") as raised:
        connect(f"{server.ws_url}/v1/realtime", origin="http://page.example", proxy=None)
    assert b"origin_not_allowed" in raised.value.response.body


@pytest.mark.slow
def test_a_dead_worker_is_replaced_and_a_stop_lets_requests_finish(tiny):
    with serve(tiny, *FLAGS, *LOAD) as server, ExitStack() as stack:
        whole, stream = send(stack, server), send(stack, server, stream=True).getresponse()
        wait_until(lambda: server.metrics()["omnihal_requests_running"] == 2)
        worker_of(server).kill()
        killed = time.monotonic()
        assert whole.getresponse().status == 503
        assert json.loads(stream.read().split(b"data: ")[-1])["error"]["code"] == "worker_ended"
        assert server.status("/health") == server.status("/ready") == 503
        assert time.monotonic() - killed < 5
        server.wait_ready()
        assert server.metrics()["omnihal_worker_restarts_total"] == 1

        worker = worker_of(server)
        worker.suspend()  # The request outlasts the signal, on any machine.
        try:
            running = send(stack, server, max_tokens=20)
            wait_until(lambda: server.metrics()["omnihal_requests_admitted"] == 1)
            server.process.terminate()
            wait_until(lambda: server.status("/ready") == 503)
            assert error_of(server.http.post("/v1/completions", json=ENDLESS), 503)["code"] == "stopping"
        finally:
            worker.resume()
        assert json.load(running.getresponse())["usage"]["completion_tokens"] == 20
        assert server.process.wait(30) == 0
        assert has_ended(worker)
        assert "Traceback" not in server.log()


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 0), (signal.SIGKILL, -signal.SIGKILL)])
@pytest.mark.slow
def test_a_server_that_is_ended_while_it_loads_leaves_no_child(tiny, number, status):
    with serve(tiny, *FLAGS, ready=False) as server:
        worker = worker_of(server)
        worker.suspend()
        try:
            assert server.status("/health") == 200
            assert error_of(server.http.get("/ready"), 503)["code"] == "loading"
            assert server.http.post("/v1/completions", json=ENDLESS).headers["Retry-After"] == "1"
            server.process.send_signal(number)
        finally:
            worker.resume()
        assert server.process.wait(30) == status
        wait_until(lambda: has_ended(worker))
