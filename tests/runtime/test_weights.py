"""A checkpoint loads whole, or fails with the cause."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import omnihal
from tests.speech_cases import CUSTOM_VOICE

HEAD = "talker.codec_head.weight"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(CUSTOM_VOICE, tmp_path / "model")


def refused(folder, cause):
    with pytest.raises(omnihal.CheckpointError, match=cause):
        omnihal.load(folder, device="cpu")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: tensors.pop(HEAD), f"lacks the tensor {HEAD}"),
        (lambda tensors: tensors.update(stray=torch.zeros(1)), "unexpected tensors: stray"),
        (
            lambda tensors: tensors.update({HEAD: tensors[HEAD][:5]}),
            rf"{HEAD} is \[5, \d+\]; the config says",
        ),
        (lambda tensors: tensors.update({HEAD: tensors[HEAD].to(torch.int8)}), "quantised weights"),
    ],
    ids=["missing", "unexpected", "wrong shape", "quantised"],
)
def test_a_wrong_tensor_is_named(folder, change, cause):
    tensors = load_file(CUSTOM_VOICE / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    refused(folder, cause)


@pytest.mark.parametrize("file", ["model.safetensors", "speech_tokenizer/model.safetensors"])
@pytest.mark.parametrize("keep", [0, 100, -1])
def test_truncated_weights_are_named(folder, file, keep):
    (folder / file).write_bytes((folder / file).read_bytes()[:keep])
    refused(folder, f"^{file} of .* is truncated or damaged")


@pytest.mark.parametrize("file", ["config.json", "speech_tokenizer/config.json", "vocab.json"])
def test_truncated_json_is_named(folder, file):
    (folder / file).write_bytes((folder / file).read_bytes()[:50])
    refused(folder, f"^{file} of .* is not valid JSON")


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "merges.txt", "vocab.json"])
def test_a_missing_file_is_named(folder, file):
    (folder / file).unlink()
    refused(folder, f"has no {file}")


def test_a_shard_cannot_lie_outside_the_folder(folder):
    (folder / "model.safetensors").rename(folder.parent / "outside.safetensors")
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {HEAD: "../outside.safetensors"}})
    )
    refused(folder, "outside its folder")


def test_text_files_as_windows_saves_them_load(folder):
    for file in ("config.json", "merges.txt", "tokenizer_config.json"):
        (folder / file).write_bytes(b"\xef\xbb\xbf" + (folder / file).read_bytes().replace(b"\n", b"\r\n"))
    codes = []
    for path in (folder, CUSTOM_VOICE):
        with omnihal.load(path, device="cpu") as model:
            codes.append(model.speak("The ferry leaves.", max_frames=2, temperature=0).codes.tolist())
    assert codes[0] == codes[1]
