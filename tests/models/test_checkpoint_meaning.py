"""A checkpoint means what transformers takes it to mean, or is refused by name."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import omnihal
from tests.image_cases import TINY
from tests.shards import build, loader_of, logits
from tests.speech_cases import CUSTOM_VOICE
from tests.text_cases import configure, save_random

IDS = list(range(0, 203, 3))
HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
TRAINED = "original_max_position_embeddings"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    save_random(folder := tmp_path_factory.mktemp("llama"), "llama")
    return folder


@pytest.fixture
def folder(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "model")


def assert_equals_transformers(folder):
    oracle, decoder = AutoModelForCausalLM.from_pretrained(folder), build(loader_of(folder))
    expected = oracle(torch.tensor([IDS])).logits[0].detach()
    torch.testing.assert_close(logits(decoder, IDS), expected, atol=2e-4, rtol=0)
    return decoder


@pytest.mark.parametrize("stored", ["both", "copies", HEAD, EMBEDDING])
def test_a_tied_head_is_shared_unless_the_file_holds_a_different_one(folder, stored):
    tensors = load_file(folder / "model.safetensors")
    if stored == "copies":
        tensors[HEAD] = tensors[EMBEDDING].clone()
    elif stored != "both":
        del tensors[EMBEDDING if stored == HEAD else HEAD]
    save_file({name: t.clone() for name, t in tensors.items()}, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")
    configure(folder, tie_word_embeddings=True)
    decoder = assert_equals_transformers(folder)
    assert (decoder.head is decoder.embedding) == (stored != "both")


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_parameters": LLAMA3 | {TRAINED: 256}, TRAINED: 32},
        {"rope_parameters": LLAMA3, TRAINED: 32},
        {"rope_parameters": LLAMA3},
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 50.0}, "rope_scaling": {}},
        {"is_causal": True, "sliding_window": 512},
    ],
    ids=["outranks", "top level", "the model's context", "empty rope_scaling", "neutral"],
)
def test_a_key_applies_as_in_transformers(folder, changes):
    configure(folder, **changes)
    assert_equals_transformers(folder)


def test_the_weights_are_those_that_the_config_names(folder):
    doubled = {name: 2 * tensor for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(doubled, folder / "stale", {"format": "pt"})
    (folder / "model.safetensors").rename(folder / "best.safetensors")
    (folder / "stale").rename(folder / "model.safetensors")
    configure(folder, transformers_weights="best.safetensors")
    assert_equals_transformers(folder)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("is_causal", False),
        ("is_encoder_decoder", True),
        ("sliding_window", 16),
        ("attention_chunk_size", 16),
        ("kv_sharing_modes", ["store", "reuse"]),
        ("per_layer_config", {"1": {"rms_norm_eps": 0.1}}),
        ("rope_parameters", {"full_attention": {"rope_theta": 50.0}}),
        ("configuration_files", ["config.4.0.0.json"]),
    ],
)
def test_a_key_that_would_change_the_result_is_refused_by_name(folder, key, value):
    configure(folder, **{key: value})
    with pytest.raises(omnihal.CheckpointError, match=f"config.json has {key} = "):
        omnihal.load(folder, device="cpu")


@pytest.mark.parametrize("key", ["template", "rope_parameters"])
def test_an_image_model_with_other_prompts_or_positions_is_refused_by_name(tmp_path, key):
    config = json.loads((TINY / "config.json").read_text())
    if key == "template":
        config[key] = "neo2_0"
    else:
        config["llm_config"][key] = {"rope_type": "linear", "factor": 2.0}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(omnihal.CheckpointError, match=f"{key} = "):
        omnihal.load(tmp_path, device="cpu")


def test_a_speech_fine_tune_with_sorted_keys_and_bases_speaker_encoder_speaks_the_same(tmp_path):
    folder = shutil.copytree(CUSTOM_VOICE, tmp_path / "model")
    base = load_file(CUSTOM_VOICE.with_name("base") / "model.safetensors")
    encoder = {name: tensor for name, tensor in base.items() if name.startswith("speaker_encoder.")}
    save_file(load_file(CUSTOM_VOICE / "model.safetensors") | encoder, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config, sort_keys=True))
    results = []
    for path, voice in ((folder, None), (CUSTOM_VOICE, "serena")):
        with omnihal.load(path, device="cpu", max_batch=1) as model:
            speech = model.speak("The ferry leaves.", voice=voice, max_frames=2, temperature=0)
            results.append((model.voices, speech.codes.tolist()))
    assert encoder and results[0] == results[1]
