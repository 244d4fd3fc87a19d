"""Text checkpoints for tests, and what transformers makes of them."""

import json
import os

import pytest
import torch

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def smollm_folder():
    from omnihal.plan import Plan
    from omnihal.runtime.settings import Settings

    if os.environ.get("HF_HUB_OFFLINE") == "1":
        pytest.skip("SmolLM2 needs a download")
    return Plan.make(SMOLLM, Settings(device="cpu")).download().checkpoint.folder


def configure(folder, *absent, **changes):
    config = json.loads((file := folder / "config.json").read_text()) | changes
    file.write_text(json.dumps({key: value for key, value in config.items() if key not in absent}))


def save_random(folder, kind="qwen3", shard_size="1GB", **changes):
    """A small checkpoint in which no norm or bias has a value that would hide its absence."""
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {
        "vocab_size": 203,
        "hidden_size": 48,
        "intermediate_size": 80,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 512,
        "eos_token_id": 5,
    }
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **(sizes | changes))).eval()
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        parameter.data.normal_(1.0 if "norm" in name else 0.0, 0.25, generator=generator)
    model.save_pretrained(folder, max_shard_size=shard_size)
    return model.requires_grad_(False)


def greedy(model, ids, count, **options):
    prompt = torch.tensor([ids])
    output = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count, do_sample=False, **options
    )
    return output[0, len(ids) :].tolist()
