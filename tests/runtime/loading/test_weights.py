"""A checkpoint loads whole, or fails with the cause."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import omnihal
from omnihal.models.families import find_checkpoint, open_processor
from omnihal.runtime.loading.weights import WeightLoader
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


@pytest.mark.parametrize("file", ["config.json", "merges.txt", "model.safetensors"])
def test_a_file_that_was_never_fetched_says_how_to_get_it(folder, file):
    (folder / file).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    refused(folder, f"^{file} of .* Git LFS pointer; run git lfs pull")
    (folder / file).unlink()
    (folder / file).symlink_to("../../blobs/00")
    refused(folder, f"^{file} of .* is a broken link")


def test_a_pickle_is_refused_under_any_name_and_never_run(folder, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({HEAD: Trap()}, folder / "model.safetensors")
    refused(folder, "model.safetensors of .* is a pickle")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    refused(folder, "only safetensors")
    index = {"weight_map": {HEAD: "pytorch_model.bin"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    refused(folder, "'pytorch_model.bin'; only safetensors")
    assert not (tmp_path / "ran").exists()


def test_a_size_that_cannot_work_is_refused_by_name(folder):
    config = json.loads((folder / "config.json").read_text())
    config["talker_config"]["rope_theta"] = 0
    (folder / "config.json").write_text(json.dumps(config))
    refused(folder, "talker_config.rope_theta = 0")


def test_weights_that_outgrow_the_device_are_refused_before_any_is_made():
    checkpoint = find_checkpoint("tiny-image", True)
    loader = WeightLoader(checkpoint, torch.float32, torch.device("cpu"), True, pytest.fail, memory=2**19)
    with pytest.raises(omnihal.InvalidRequest, match=r"the weights need at least .* set dtype to bfloat16"):
        open_processor(checkpoint, True).model_config.build(loader, None, 1)


def test_text_files_as_windows_saves_them_load(folder):
    encodings = {"config.json": "utf-16", "merges.txt": "utf-16", "tokenizer_config.json": "utf-8-sig"}
    for file, encoding in encodings.items():
        (folder / file).write_text((folder / file).read_text("utf-8"), encoding, newline="\r\n")
    codes = []
    for path in (folder, CUSTOM_VOICE):
        with omnihal.load(path, device="cpu") as model:
            codes.append(model.speak("The ferry leaves.", max_frames=2, temperature=0).codes.tolist())
    assert codes[0] == codes[1]
