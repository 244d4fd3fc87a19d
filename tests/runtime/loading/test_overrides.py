"""The settings that stand in for a checkpoint's tokenizer, chat template and generation config."""

import json
import shutil

import pytest

import omnihal
from omnihal.plan import Plan
from omnihal.runtime.messages import Adjustments, Sampling
from omnihal.runtime.settings import Settings
from tests.image_cases import TINY
from tests.omnihal.text.conftest import small_checkpoint  # noqa: F401
from tests.speech_cases import CUSTOM_VOICE

TEMPLATE = "{% for message in messages %}\né<|im_start|>{{ message.content }}{% endfor %}\n"


@pytest.fixture
def folder(small_checkpoint, tmp_path):  # noqa: F811
    copy = shutil.copytree(small_checkpoint, tmp_path / "model")
    (copy / "chat_template.jinja").write_text("own {{ messages[0].content }}")
    return copy


def plan(model, **settings):
    return Plan.make(model, Settings.parse(device="cpu", random_weights=True, **settings))


def request(model, options=None, **settings):
    return plan(model, **settings).processor.request("Hi", options or {}, 99, False)


def prompt(model, **settings):
    processor = plan(model, **settings).processor
    ids = processor.request("Hi", {}, 99, False).prompt.inputs[:, 0].tolist()
    return b"".join(map(processor.token_bytes, ids)).decode()


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("t.jinja", TEMPLATE.encode()),
        ("t.txt", TEMPLATE.replace("\n", "\r\n").encode("utf-8-sig")),
        ("t", TEMPLATE.encode("utf-16")),
        ("t.json", json.dumps({"chat_template": TEMPLATE}).encode()),
    ],
)
def test_a_template_in_a_file_or_a_string_replaces_the_models(folder, tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert prompt(folder) == "own Hi"
    assert prompt(folder, chat_template=tmp_path / name) == "é<|im_start|>Hi"
    assert prompt(folder, chat_template=TEMPLATE + "{# long #}" * 999) == "é<|im_start|>Hi"


def test_a_tokenizer_comes_with_its_template_and_serves_the_engines_grammars(folder, tmp_path):
    (bare := tmp_path / "bare").mkdir()
    shutil.move(folder / "config.json", bare)
    assert prompt(bare, tokenizer=folder) == "own Hi"
    assert prompt(bare, tokenizer=folder, chat_template=TEMPLATE) == "é<|im_start|>Hi"
    with omnihal.load(bare, tokenizer=folder, device="cpu", random_weights=True, max_context=64) as model:
        assert model.generate("Hi", regex="né!").text == "né!"


GREEDY = {"num_beams": 1, "repetition_penalty": 1.5}
SAMPLED = {"do_sample": True, "temperature": 0.5, "top_k": 20}


@pytest.mark.parametrize(
    ("own", "changes", "sampling"),
    [
        (GREEDY, {"temperature": 0.7}, Sampling(0.7)),
        (GREEDY, '{"top_p": 0.9}', Sampling(1.0, top_p=0.9)),
        (GREEDY, {"temperature": 0.7, "do_sample": False}, Sampling()),
        (SAMPLED, {"min_p": 0.1}, Sampling(0.5, 20, min_p=0.1)),
        (SAMPLED, {"temperature": 0, "top_k": -1}, Sampling()),
        (SAMPLED | {"num_beams": 4}, {"num_beams": None}, Sampling(0.5, 20)),
    ],
)
def test_overridden_sampling_is_the_default(folder, own, changes, sampling):
    (folder / "generation_config.json").write_text(json.dumps(own))
    built = request(folder, override_generation_config=changes)
    assert (built.sampling, built.repetition_penalty) == ((sampling,), own.get("repetition_penalty", 1))


def test_a_request_overrides_the_overrides_except_for_their_token_limit(folder):
    settings = {"override_generation_config": {"presence_penalty": 1.5, "max_new_tokens": 7}}
    plain, own = (
        request(folder, each, **settings) for each in ({}, {"presence_penalty": 0, "max_tokens": 50})
    )
    assert (plain.adjustments, plain.max_outputs) == (Adjustments(1.5), 7)
    assert (own.adjustments, own.max_outputs, len(own.stop_ids)) == (None, 7, 2)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"chat_template": "templte.jinja"}, "'templte.jinja', which is neither a file nor Jinja"),
        ({"chat_template": ""}, "neither"),
        ({"chat_template": "{% for"}, "does not parse"),
        ({"chat_template": CUSTOM_VOICE / "config.json"}, "holds no template"),
        ({"tokenizer": "./nowhere"}, "tokenizer cannot be used: there is no folder"),
        ({"tokenizer": CUSTOM_VOICE.parent}, "has no tokenizer.json"),
        ({"override_generation_config": "{'top_k': 1}"}, "double quotes"),
        ({"override_generation_config": {"temprature": 1}}, "cannot set 'temprature'"),
        ({"override_generation_config": {"top_p": 2}}, "top_p in override_generation_config must"),
    ],
)
def test_a_mistake_is_named_before_the_load(folder, settings, cause):
    with pytest.raises(omnihal.InvalidRequest, match=cause):
        plan(folder, **settings)


@pytest.mark.parametrize("model", [CUSTOM_VOICE, TINY])
def test_a_model_with_prompts_of_its_own_refuses_a_template(model):
    with pytest.raises(omnihal.InvalidRequest, match="chat_template is for text models"):
        plan(model, chat_template=TEMPLATE)
