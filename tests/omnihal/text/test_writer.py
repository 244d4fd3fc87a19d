"""Stop strings, logprobs and hidden states, as a user meets them."""

import numpy as np
import pytest

import omnihal
from omnihal.cli import run
from omnihal.runtime.engine.engine import Engine

pytestmark = pytest.mark.heavy
SAMPLED = {"temperature": 1, "seed": 1, "ignore_eos": True}
EVERYTHING = {"logprobs": 2, "prompt_logprobs": True, "logprob_token_ids": [3], "hidden_states": True}


@pytest.fixture(scope="module")
def model(small_checkpoint):
    with omnihal.load(small_checkpoint, device="cpu", random_weights=True) as model:
        yield model


def test_a_stream_joins_into_the_whole_field_by_field(model):
    whole = model.generate([7, 8, 9], max_tokens=6, **SAMPLED, **EVERYTHING)
    first, *rest = chunks = list(model.stream_text([7, 8, 9], max_tokens=6, **SAMPLED, **EVERYTHING))
    assert [entry.token_id for entry in whole.logprobs] == whole.token_ids
    assert [entry and entry.token_id for entry in whole.prompt_logprobs] == [None, 8, 9]
    assert (whole.prompt_logprobs[1].top, list(whole.prompt_logprobs[1].named)) == ({}, [3])
    assert (whole.hidden_states.shape, whole.hidden_states.dtype) == ((3 + 5, 64), np.float32)
    assert [entry for chunk in chunks for entry in chunk.logprobs] == whole.logprobs
    assert first.prompt_logprobs == whole.prompt_logprobs and all(c.prompt_logprobs is None for c in rest)
    assert [len(chunk.hidden_states) for chunk in chunks] == [3, 1, 1, 1, 1, 1]
    np.testing.assert_array_equal(np.concatenate([c.hidden_states for c in chunks]), whole.hidden_states)
    assert {chunk.prompt_tokens for chunk in chunks} == {whole.prompt_tokens} == {3}


def test_named_ids_alone_turn_logprobs_on_and_nothing_else(model):
    plain, named = model.generate([7], max_tokens=1), model.generate([7], max_tokens=1, logprob_token_ids=[3])
    assert (plain.logprobs, plain.prompt_logprobs, plain.hidden_states) == (None, None, None)
    assert (named.logprobs[0].top, list(named.logprobs[0].named), named.prompt_logprobs) == ({}, [3], None)


def test_a_stop_string_across_tokens_ends_text_tokens_logprobs_and_the_engines_work(model, monkeypatch):
    pieces = [chunk.text for chunk in model.stream_text([7], max_tokens=30, **SAMPLED)]
    at = next(i for i in range(5, 28) if len(pieces[i]) > 1 and pieces[i + 1] and pieces[i + 2])
    stop, text = pieces[at][1:] + pieces[at + 1] + pieces[at + 2][:1], "".join(pieces)
    options = {"stop": ["never there", stop], "max_tokens": 30_000, **SAMPLED, **EVERYTHING}
    steps, step = [], Engine.step
    monkeypatch.setattr(Engine, "step", lambda self: (steps.append(1), step(self))[1])
    whole, chunks = model.generate([7], **options), list(model.stream_text([7], **options))
    assert (whole.text, whole.finish_reason) == (text[: text.index(stop)], "stop")
    assert len(whole.token_ids) == len(whole.logprobs) == len(whole.hidden_states) == at + 3
    assert "".join(chunk.text for chunk in chunks) == whole.text
    assert [chunk.finish_reason for chunk in chunks] == [None] * (at + 2) + ["stop"]
    assert model.stats().running == 0 and len(steps) < 3000


def test_no_stop_string_ends_a_reply_before_min_tokens(model):
    asked = {"max_tokens": 60, **SAMPLED}
    pieces = [chunk.text for chunk in model.stream_text([7], **asked)]
    first, second = [at for at, piece in enumerate(pieces, 1) if "e" in piece][:2]
    for least, length in ((first - 1, first), (first, second)):
        reply = model.generate([7], stop="e", min_tokens=least, **asked)
        assert (len(reply.token_ids), reply.finish_reason) == (length, "stop")
        assert reply.text == "".join(pieces[: length - 1]) + pieces[length - 1].split("e")[0]


def test_the_start_of_a_stop_string_is_given_at_the_length_limit(model):
    text = model.generate([7], max_tokens=9, **SAMPLED).text
    held = model.generate([7], max_tokens=9, stop=text[-3:] + "never there", **SAMPLED)
    assert (held.text, held.finish_reason) == (text, "length")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"logprobs": 21}, "logprobs must be an integer from 0 to 20"),
        ({"prompt_logprobs": -1}, "prompt_logprobs must be"),
        ({"logprob_token_ids": [640]}, "from 0 to 639"),
        ({"logprob_token_ids": list(range(129))}, "at most 128"),
        ({"logprob_token_ids": "7"}, "must be a list"),
        ({"min_p": 1.5}, "min_p must be a number from 0 to 1"),
        ({"min_tokens": 5, "max_tokens": 4}, "above the max_tokens of 4"),
        ({"hidden_states": 1}, "True or False"),
        ({"stop": ""}, "1 to 1024 characters"),
        ({"stop": ["a" * 1025]}, "1 to 1024 characters"),
        ({"stop": ["a"] * 65}, "at most 64"),
        ({"stop": [7]}, "must be a string"),
        ({"stop": 7}, "a string or a list"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_option_is_refused_at_the_call(model, options, message):
    with pytest.raises(omnihal.InvalidRequest, match=message):
        model.stream_text([7], **options)


def test_the_command_takes_stop_strings_min_tokens_and_min_p(capsys):
    command = ["generate", "tiny-text", "Hi", "--random-weights", "--device", "cpu", "--max-tokens", "20"]
    command += ["--temperature", "1", "--seed", "0"]
    assert run(command) == 0
    text = capsys.readouterr().out
    assert run([*command, "--stop", "never there", f"--stop={text[8:12]}"]) == 0
    assert capsys.readouterr() == (text[:8] + "\n", "")
    assert run([*command, f"--stop={text[8:12]}", "--min-tokens", "12"]) == 0
    assert capsys.readouterr().out == text
    assert run([*command, "--min-p", "1"]) == run([*command, "--temperature", "0"]) == 0
    likeliest, greedy = capsys.readouterr().out.splitlines()
    assert likeliest == greedy
