"""`omnihal serve MODEL...`."""

import json

import pytest

pytest.importorskip("fastapi")

from omnihal.cli import run
from omnihal.runtime.errors import OutOfMemory
from omnihal.server import hosting, supervisor
from omnihal.server.cluster_arguments import Arguments
from tests.servers import hosted, wait_until
from tests.speech_cases import CUSTOM_VOICE, FOLDER

SPEECH, DESIGN = str(CUSTOM_VOICE), str(FOLDER / "checkpoints" / "voice-design")
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
CLIP = {"input": "Hi.", "voice": "ryan", "max_frames": 2}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    own = {
        SPEECH: {"max_context": 64, "served_model_name": "voice"},
        "tiny-text": {
            "random_weights": True,
            "max_context": 128,
            "chat_template": "{{ messages[0].content }}",
        },
    }
    load = {"max_context": None, "max_batch": 1, "graphs": False}
    names = {"model_names": ("writer", "gpt")}
    with hosted([SPEECH, "tiny-text"], tmp_path_factory.mktemp("v"), load, model_settings=own, **names) as it:
        yield it


def both_answer(server):
    replies = (
        server.http.post("/v1/chat/completions", json=CHAT),
        server.http.post("/v1/audio/speech", json=CLIP),
    )
    return [reply.status_code for reply in replies]


def test_the_playground_lists_a_kernel_once_for_all_models(server):
    rows = server.http.get("/playground/info").json()["kernels"]
    uses = [use for model in server.state.supervisor.models for use in model.kernels()]
    assert len(rows) == len({(use.op, use.dtype, use.kernel, use.reason) for use in uses}) < len(uses)
    assert sum(row["shapes"] for row in rows) == sum(use.shapes for use in uses)


def test_requests_find_their_model_by_route_or_by_name(server):
    cards = server.http.get("/v1/models").json()["data"]
    assert [(card["id"], card["kind"], card["max_model_len"]) for card in cards] == [
        ("voice", "speech", 64),
        ("writer", "text", 128),
        ("gpt", "text", 128),
    ]
    assert both_answer(server) == [200, 200]
    assert server.http.post("/v1/chat/completions", json=CHAT | {"model": "gpt"}).json()["model"] == "writer"
    assert server.http.post("/v1/audio/speech", json=CLIP | {"model": "tts-1"}).status_code == 200
    for path, body, said in [
        ("/v1/chat/completions", CHAT | {"model": "voice"}, "voice is a speech model, not a text model"),
        ("/v1/chat/completions", CHAT | {"model": "other"}, "this server has: voice, writer, gpt"),
        ("/v1/images/generations", {"prompt": "A cat"}, "and writer is a text model, not an image model"),
    ]:
        assert said in server.http.post(path, json=body).json()["error"]["message"]


def test_each_models_metrics_have_its_name(server):
    both_answer(server)
    text = server.http.get("/metrics").text
    assert text.count("# TYPE omnihal_generated_tokens_total") == 1 and "\nomnihal_ready 1.0" in text
    for name in ("voice", "writer"):
        assert f'omnihal_generated_tokens_total{{model="{name}"}} ' in text
        assert f'omnihal_requests_total{{model="{name}",outcome="completed"}} 0.0' not in text


def test_all_sleep_and_wake_or_none_does(server, monkeypatch):
    def fail(*_):
        raise OutOfMemory("no room")

    models = server.state.supervisor.models
    for verb, path, asleep in (("sleep", "/sleep", False), ("wake", "/wake_up", True)):
        with monkeypatch.context() as patch:
            patch.setattr(models[1], verb, fail)
            assert server.http.post(path).status_code == 500
        assert [model.asleep for model in models] == [asleep] * 2
        assert server.http.post(path).status_code == 200
        assert both_answer(server) == [200 if asleep else 503] * 2


def test_a_worker_that_ends_comes_back_with_every_model(server, monkeypatch):
    monkeypatch.setattr(supervisor, "_PAUSE_SECONDS", 0)
    server.state.supervisor.models[1].close()
    wait_until(lambda: server.http.get("/ready").status_code == 200)
    assert both_answer(server) == [200, 200]


def serve(monkeypatch, *words):
    """The exit status, and the services that would have been hosted."""
    services = []
    monkeypatch.setattr(hosting, "host", lambda server, listener: services.extend(server.services))
    return run(["serve", *words, "--device", "cpu", "--port", "0", "--random-weights"]), services


def test_a_flag_that_suits_one_model_is_the_text_models(monkeypatch):
    own = json.dumps({SPEECH: {"max-batch": 3}})
    flags = ["--max-context", "99", "--chat-template", "{{ 1 }}", "--max-batch", "2", "--model-settings", own]
    _, services = serve(monkeypatch, SPEECH, "tiny-text", *flags, "--served-model-name", "a")
    assert [(s.model_name, s.plan.settings.max_context, s.plan.settings.max_batch) for s in services] == [
        (SPEECH, None, 3),
        ("a", 99, 2),
    ]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (
            [SPEECH, DESIGN, "--max-context", "99"],
            "max_context suits one model, and none of these write text",
        ),
        ([SPEECH, SPEECH], "is named twice"),
        ([SPEECH, "tiny-text", "--tensor-parallel", "2"], "several models share one device"),
        ([SPEECH, "tiny-text", "--served-model-name", "custom-voice"], "two models go by 'custom-voice'"),
        ([SPEECH, "--model-settings", '{"other": {}}'], "model_settings names 'other'"),
        (["tiny-text", "--model-settings", '{"tiny-text": {"device": "cpu"}}'], "holds for all"),
        (
            [SPEECH, "tiny-text", "--model-settings", '{"tiny-text": {"x": 1}}'],
            "tiny-text: unknown setting 'x'",
        ),
    ],
)
def test_a_line_that_is_unclear_is_refused_before_any_load(monkeypatch, capsys, words, said):
    assert serve(monkeypatch, *words) == (2, [])
    assert said in capsys.readouterr().err


def test_a_cluster_takes_several_models():
    arguments = Arguments.parse({"model": "a,b", "model_settings": {"b": {"dtype": "float32"}}})
    assert arguments.models == ("a", "b")
    assert json.loads(arguments.options.model_settings) == {"b": {"dtype": "float32"}}
