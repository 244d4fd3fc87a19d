"""The arguments of the Ray Serve application."""

import pytest

from omnihal import InvalidRequest

pytest.importorskip("fastapi")

from omnihal.server.cluster_arguments import Arguments, Placement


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


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"model": None}, "give the argument model"),
        ({"replicas": 2}, "unknown argument 'replicas'.*num_replicas"),
        ({"num_replicas": "0"}, "num_replicas"),
        ({"num_gpus": "many"}, "num_gpus"),
        ({"num_gpus": 2, "tensor_parallel": 2, "cfg_parallel": 2}, "set num_gpus=4"),
        ({"resources": "musa"}, "resources"),
        ({"max_batch": "-1"}, "max_batch"),
        ({"max_queued_requests": -1}, "max_queued_requests"),
        ({"api_key": "two words"}, "api_key"),
        ({"voice_alias": "alloy"}, "voice_alias"),
    ],
)
def test_a_bad_argument_is_named(given, named):
    with pytest.raises(InvalidRequest, match=named):
        Arguments.parse({"model": "m"} | given)
