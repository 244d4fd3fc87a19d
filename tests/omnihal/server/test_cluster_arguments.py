"""The arguments of the Ray Serve application."""

import asyncio

import pytest

from omnihal import InvalidRequest

pytest.importorskip("fastapi")

from starlette.responses import Response

from omnihal.server.budget import Budget
from omnihal.server.cluster_arguments import Arguments, Placement
from omnihal.server.gate import Gate


def test_the_strings_of_serve_run_mean_what_typed_values_do():
    text = {"model": "7", "api_key": "123", "dtype": "float32"}
    typed = {"num_replicas": 2, "num_gpus": 0.5, "resources": {"musa": 1}, "graphs": False, "simulate": True}
    typed |= {"max_batch": 8, "max_queued_requests": 0, "voice_alias": ["alloy=ryan", "ash=aiden"]}
    strings = {"num_replicas": "2", "num_gpus": "0.5", "resources": '{"musa": 1}', "graphs": "False"}
    strings |= {"simulate": "true", "max_batch": "8", "max_queued_requests": "0"}
    parsed = Arguments.parse(text | strings | {"voice_alias": "alloy=ryan,ash=aiden"})
    assert parsed == Arguments.parse(text | typed)
    assert parsed.placement == Placement(2, 1, 0.5, {"musa": 1})
    assert (parsed.settings.device, parsed.settings.graphs, parsed.options.api_key) == ("auto", False, "123")
    assert parsed.options.voice_aliases == {"alloy": "ryan", "ash": "aiden"}


def test_replicas_take_image_defaults_and_do_not_sleep():
    options = Arguments.parse({"model": "m", "steps": "8", "cfg_scale": "1", "size": "1024x768"}).options
    assert options.image_defaults == {"steps": 8, "cfg_scale": 1, "size": (1024, 768)}
    assert not options.may_sleep


def test_the_key_may_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("OMNIHAL_API_KEY", "secret")
    assert Arguments.parse({"model": "m"}).options.api_key == "secret"
    monkeypatch.setenv("OMNIHAL_API_KEY", "")
    with pytest.raises(InvalidRequest, match="OMNIHAL_API_KEY"):
        Arguments.parse({"model": "m"})


@pytest.mark.parametrize(
    ("given", "address", "path", "status"),
    [
        ({}, "127.0.0.1", "/v1/audio/voices", 200),
        ({}, "192.0.2.1", "/v1/audio/voices", 403),
        ({}, "192.0.2.1", "/ready", 200),
        ({"api_key": "k"}, "192.0.2.1", "/v1/models", 200),
        ({"allow_anonymous": "true"}, "192.0.2.1", "/v1/models", 200),
    ],
)
def test_a_cluster_that_got_no_key_is_not_open_to_the_network(monkeypatch, given, address, path, status):
    monkeypatch.delenv("OMNIHAL_API_KEY", raising=False)
    gate = Gate(Response(), Arguments.parse({"model": "m"} | given).options, Budget(), burst=1)
    scope = {"type": "http", "method": "GET", "path": path, "query_string": b"", "server": (address, 8000)}
    scope["headers"] = [(b"host", address.encode()), (b"authorization", b"Bearer k")]
    sent = asyncio.Queue()
    asyncio.run(gate(scope, None, sent.put))
    assert sent.get_nowait()["status"] == status


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"model": None}, "give the argument model"),
        ({"replicas": 2}, "unknown argument 'replicas'.*num_replicas"),
        ({"num_replicas": "0"}, "num_replicas"),
        ({"num_gpus": "many"}, "num_gpus"),
        ({"num_gpus": 2, "tensor_parallel": 2, "cfg_parallel": 2}, "set num_gpus=4"),
        ({"rank_address": "127.0.0.1"}, "with rank_address, each of several ranks is placed alone"),
        ({"launched": True, "pipeline_parallel": 2}, "launched is for torchrun; give rank_address"),
        ({"resources": "musa"}, "resources"),
        ({"max_batch": "-1"}, "max_batch"),
        ({"max_queued_requests": -1}, "max_queued_requests"),
        ({"api_key": "two words"}, "api_key"),
        ({"allowed_local_media_path": ""}, "allowed_local_media_path is empty"),
        ({"voice_alias": "alloy"}, "voice_alias"),
    ],
)
def test_a_bad_argument_is_named(given, named):
    with pytest.raises(InvalidRequest, match=named):
        Arguments.parse({"model": "m"} | given)


def test_prefill_replicas_may_lie_on_other_nodes():
    given = {"model": "m", "num_replicas": "3", "resources": '{"musa": 1}', "prefill_resources": '{"big": 1}'}
    assert Arguments.parse(given | {"prefill_replicas": "2"}).for_prefill.placement == Placement(
        2, 1, 0, {"big": 1}
    )
    with pytest.raises(InvalidRequest, match="prefill_resources is for prefill replicas"):
        Arguments.parse(given)
