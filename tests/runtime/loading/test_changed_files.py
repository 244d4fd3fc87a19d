"""A later worker of the same model refuses files that differ from the first one's."""

import os
import shutil

import pytest
import torch
from safetensors.torch import save_file

import omnihal
from omnihal.plan import Plan
from omnihal.runtime.settings import Settings
from tests.speech_cases import CUSTOM_VOICE


def downloaded(model, **settings):
    return Plan.make(model, Settings.parse(device="cpu", max_batch=1, max_context=16, **settings)).download()


def assert_refused(plan):
    with pytest.raises(omnihal.CheckpointError, match="have changed since the load"):
        plan.download().start()


@pytest.mark.parametrize("file", ["model.safetensors", "speech_tokenizer/model.safetensors", "vocab.json"])
def test_a_changed_or_missing_file_is_refused(tmp_path, file):
    plan = downloaded(folder := shutil.copytree(CUSTOM_VOICE, tmp_path / "model"))
    os.utime(folder / file, ns=(1, 1))
    assert_refused(plan)
    (folder / file).unlink()
    assert_refused(plan)


def test_files_that_the_model_does_not_use_may_come_and_go(tmp_path):
    plan = downloaded(folder := shutil.copytree(CUSTOM_VOICE, tmp_path / "model"))
    shutil.copytree(CUSTOM_VOICE, folder / "checkpoint-500")
    (folder / "notes.safetensors").touch()
    client = plan.download().start()
    assert client.inspect().running == 0
    client.close()


@pytest.mark.parametrize("file", ["adapter_model.safetensors", "adapter_config.json"])
def test_a_changed_adapter_is_refused(tmp_path, file):
    tensors = {"lm_head.lora_A.weight": torch.ones(1, 64), "lm_head.lora_B.weight": torch.ones(512, 1)}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"r": 1, "lora_alpha": 1}')
    plan = downloaded("tiny-text", random_weights=True, lora=tmp_path)
    os.utime(tmp_path / file, ns=(1, 1))
    assert_refused(plan)
