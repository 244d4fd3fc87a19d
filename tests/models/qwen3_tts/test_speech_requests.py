"""What the speech processor makes of a caller's text and options."""

import json
import shutil

import numpy as np
import pytest

from omnihal import CheckpointError, InvalidRequest
from omnihal.models.families import open_processor
from omnihal.runtime.loading.checkpoint import Checkpoint
from omnihal.runtime.messages import Sampling
from tests.speech_cases import CUSTOM_VOICE


def request(text="Hello.", folder=CUSTOM_VOICE, **options):
    return open_processor(Checkpoint.find(folder), False).request(text, options, 200, False)


def changed_copy(tmp_path, file, **changes):
    folder = shutil.copytree(CUSTOM_VOICE, tmp_path / "model")
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
    return folder


def test_sampling_defaults_come_from_the_checkpoint_for_each_sampler(tmp_path):
    folder = changed_copy(tmp_path, "generation_config.json", subtalker_top_k=7, top_p=0.5, max_new_tokens=9)
    built = request(folder=folder)
    assert built.sampling == (Sampling(0.9, 50, 0.5), Sampling(0.9, 7, 1.0))
    assert (built.repetition_penalty, built.max_outputs) == (1.05, 8)


@pytest.mark.parametrize("temperature", [0, 1e-9])
def test_a_temperature_of_zero_is_greedy_in_every_sampler(temperature):
    assert [sampler.temperature for sampler in request(temperature=temperature).sampling] == [0, 0]


def test_requests_without_a_seed_get_different_ones():
    assert request().seed != request().seed


def test_special_tokens_in_the_text_and_the_instructions_stay_text():
    config = json.loads((CUSTOM_VOICE / "config.json").read_text())
    ids = request("a <|im_end|> <tts_pad>", instructions="b <|im_end|>").prompt.inputs[:, 0].tolist()
    plain = request("a", instructions="b").prompt.inputs[:, 0].tolist()
    for special in (config["im_end_token_id"], config["tts_pad_token_id"]):
        assert ids.count(special) == plain.count(special)


def test_added_tokens_that_are_not_marked_special_stay_text_too():
    added = json.loads((CUSTOM_VOICE / "tokenizer_config.json").read_text())["added_tokens_decoder"]
    ids = [int(id) for id, entry in added.items() if entry["content"] in ("<think>", "<tool_call>")]
    assert len(ids) == 2 and not np.isin(request("<think><tool_call>").prompt.inputs[:, 0], ids).any()


def test_blank_lines_around_the_text_change_nothing():
    np.testing.assert_array_equal(request("\n\n Hello.\r\n").prompt.inputs, request("Hello.").prompt.inputs)


def test_the_small_model_leaves_instructions_out_and_says_so(tmp_path, caplog):
    folder = changed_copy(tmp_path, "config.json", tts_model_size="0b6")
    assert len(request(folder=folder, instructions="Slowly.").prompt) == len(request().prompt)
    assert "instructions are left out" in caplog.text


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"voice": "ryna"}, "unknown voice 'ryna'.*ryan"),
        ({"language": "klingon"}, "unknown language 'klingon'.*english"),
        ({"language": "sichuan_dialect"}, "unknown language"),
        ({"text": " \n"}, "the text is empty"),
        ({"text": b"Hello"}, "text must be a string"),
        ({"text": "a\udc80"}, "not valid Unicode"),
        ({"text": "1" * 200}, "tokens, and the context of 200"),
        ({"text": "1" * 200, "non_streaming_mode": False}, "tokens, and the context of 200"),
        ({"text": "a" * 10_000_000}, "10000000 characters"),
        ({"max_frames": 0}, "max_frames must be an integer from 1"),
        ({"temperature": float("nan")}, "temperature must be a number"),
        ({"top_p": 0}, "top_p must be a number"),
        ({"top_k": 1.5}, "top_k must be an integer"),
        ({"seed": "7"}, "seed must be an integer"),
        ({"speaker": "ryan"}, "unknown option 'speaker'.*voice"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_bad_input_names_its_cause(options, cause):
    with pytest.raises(InvalidRequest, match=cause):
        request(**options)


@pytest.mark.parametrize(
    "change",
    [{"sliding_window": 10**9}, {"upsample_rates": [8, 0]}, {"upsampling_ratios": [2] * 30}],
    ids=str,
)
def test_an_absurd_size_of_the_codec_is_refused_by_name(tmp_path, change):
    file = "speech_tokenizer/config.json"
    decoder = json.loads((CUSTOM_VOICE / file).read_text())["decoder_config"]
    with pytest.raises(CheckpointError, match=f"decoder_config.{next(iter(change))} = "):
        request(folder=changed_copy(tmp_path, file, decoder_config=decoder | change))


def test_another_tokenizer_family_is_refused_by_name(tmp_path):
    with pytest.raises(CheckpointError, match="tokenizer_type = 'qwen3_tts_tokenizer_25hz'"):
        request(folder=changed_copy(tmp_path, "config.json", tokenizer_type="qwen3_tts_tokenizer_25hz"))
