"""An adapter beside a model's weights is merged, and one that has a template or a tokenizer brings it."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

import omnihal
from omnihal.models.text import SIZES
from omnihal.plan import Plan
from omnihal.runtime.settings import Settings
from tests.speech_cases import CUSTOM_VOICE
from tests.text_cases import greedy, save_random

VOCABULARY = json.loads((CUSTOM_VOICE / "vocab.json").read_text("utf-8"))


def save_adapter(folder, down, up):
    folder.mkdir(exist_ok=True)
    tensors = {"base_model.model.lm_head.lora_A.weight": down, "base_model.model.lm_head.lora_B.weight": up}
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text('{"r": 1, "lora_alpha": 1}')
    return folder


def test_an_adapter_in_the_models_folder_is_merged_once(tmp_path):
    oracle, prompt = save_random(folder := tmp_path / "model", eos_token_id=None), [1, 2, 3]
    down, up = torch.linspace(-1, 1, 48)[None], torch.arange(203.0).sin()[:, None]
    save_adapter(folder, down, up)
    plain = greedy(oracle, prompt, 8)
    oracle.lm_head.weight += up @ down
    assert (expected := greedy(oracle, prompt, 8)) != plain
    for lora in (None, folder):
        with omnihal.load(folder, device="cpu", dtype="float32", max_batch=1, lora=lora) as model:
            assert model.generate(prompt, max_tokens=8).token_ids == expected
    with pytest.raises(omnihal.CheckpointError, match="lora names a second"):
        omnihal.load(folder, device="cpu", lora=save_adapter(tmp_path / "other", down, up))
    (folder / "adapter_model.safetensors").unlink()
    with pytest.raises(omnihal.CheckpointError, match=r"adapter_config\.json and no adapter_model"):
        omnihal.load(folder, device="cpu")


def test_an_adapter_in_a_speech_models_folder_is_refused(tmp_path):
    folder = save_adapter(shutil.copytree(CUSTOM_VOICE, tmp_path / "model"), torch.ones(1), torch.ones(1))
    with pytest.raises(omnihal.CheckpointError, match="a speech model takes no adapter"):
        omnihal.load(folder, device="cpu")


def write(folder, files):
    for name, content in files.items():
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")


def config(**values):
    return {"tokenizer_config.json": values}


SWAPPED = {
    "vocab.json": VOCABULARY | {"a": VOCABULARY["b"], "b": VOCABULARY["a"]},
    "merges.txt": (CUSTOM_VOICE / "merges.txt").read_text("utf-8"),
}


@pytest.mark.parametrize(
    ("base", "adapter", "expected"),
    [
        (config(chat_template="a"), {}, "a"),
        (config(chat_template="a"), {"chat_template.jinja": "b"}, "b"),
        (config() | {"chat_template.jinja": "a"}, config(chat_template="b"), "b"),
        (config(), config(chat_template="b"), "b"),
        (config(chat_template="a"), config(padding_side="left"), "a"),
        (config(chat_template="a"), SWAPPED | config(padding_side="left"), "b"),
    ],
)
def test_an_adapters_template_and_tokenizer_outrank_the_models(tmp_path, base, adapter, expected):
    for name in ("vocab.json", "merges.txt"):
        shutil.copy(CUSTOM_VOICE / name, tmp_path)
    write(tmp_path, SIZES["tiny-text"] | base)
    write(lora := save_adapter(tmp_path / "lora", torch.ones(1, 64), torch.ones(512, 1)), adapter)
    processor = Plan.make(tmp_path, Settings.parse(device="cpu", lora=lora)).processor
    assert processor.request("Hi", {}, 100, False).prompt.inputs[:, 0].tolist() == [VOCABULARY[expected]]
