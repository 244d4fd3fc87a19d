"""Tensor-parallel shards add up to the whole model, and each reads its own part of the file."""

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import omnihal
from omnihal.runtime.distributed.ranks import Group
from omnihal.runtime.loading import tensor_file
from tests.shards import build, loader_of, logits, sharded_logits
from tests.speech_cases import CUSTOM_VOICE
from tests.text_cases import save_random

HEADS = {"num_attention_heads": 8, "num_key_value_heads": 2}


@pytest.mark.parametrize(
    ("kind", "changes", "size"),
    [
        ("qwen3", {"tie_word_embeddings": True}, 2),
        ("qwen2", {"vocab_size": 204}, 2),
        ("llama", {"attention_bias": True, "mlp_bias": True}, 4),
        ("llama", {"vocab_size": 9, "tie_word_embeddings": True}, 8),
    ],
    ids=["tied", "a vocabulary that divides", "biases and shared KV heads", "ranks with no tokens"],
)
def test_the_shards_give_transformers_logits_for_every_token(tmp_path, kind, changes, size):
    oracle = save_random(tmp_path, kind, shard_size="100KB", **HEADS, **changes)
    ids = list(range(oracle.config.vocab_size))
    expected = oracle(torch.tensor([ids])).logits[0]
    torch.testing.assert_close(sharded_logits(loader_of(tmp_path), size, ids), expected, atol=2e-4, rtol=0)


def test_random_shards_are_parts_of_one_model(tmp_path):
    save_random(tmp_path, "qwen2")
    loader, ids = loader_of(tmp_path, random=True), [0, 101, 102, 202]
    torch.testing.assert_close(sharded_logits(loader, 2, ids), logits(build(loader), ids))


class CountingFile:
    """Adds up the values that are asked of each tensor."""

    def __init__(self, file, counts, name=None):
        self.file, self.counts, self.name = file, counts, name

    def __getattr__(self, name):
        return getattr(self.file, name)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.file.__exit__(*error)

    def get_tensor(self, name):
        return self.get_slice(name)[:]

    def get_slice(self, name):
        return CountingFile(self.file.get_slice(name), self.counts, name)

    def __getitem__(self, index):
        part = self.file[index]
        self.counts[self.name] = self.counts.get(self.name, 0) + part.numel()
        return part


def test_a_rank_reads_and_holds_only_its_share(tmp_path, monkeypatch):
    save_random(tmp_path, vocab_size=204, **HEADS)
    counts = {}
    monkeypatch.setattr(tensor_file, "safe_open", lambda *a, **k: CountingFile(safe_open(*a, **k), counts))
    decoder = build(loader_of(tmp_path, shards=Group(3, 4)))
    for name, whole in load_file(tmp_path / "model.safetensors").items():
        shares = 1 if "norm" in name else 2 if "k_proj" in name or "v_proj" in name else 4
        assert counts[name] * shares == whole.numel(), name
    layer = decoder.stack.layers[0]
    for held in (decoder.embedding, decoder.head, layer.qkv, layer.out, layer.gate_up, layer.down):
        assert held.weight.is_contiguous() and held.weight.untyped_storage().nbytes() == held.weight.nbytes
    assert (decoder.attention.heads, decoder.attention.kv_heads) == (2, 1)


@pytest.mark.parametrize(
    ("model", "settings", "cause"),
    [
        ("Qwen3-8B", {"tensor_parallel": 3}, "32 heads, 8 KV heads .* choose from: 1, 2, 4, 8, 16, 32$"),
        ("Qwen3-8B", {"tensor_parallel": 64}, "tensor_parallel is 64"),
        ("tiny-text", {"cfg_parallel": 2}, "no guidance branches to spread; leave it at 1"),
        ("tiny-text", {"pipeline_parallel": 3}, "pipeline_parallel is 3, and this model has 2 layers"),
        (
            "tiny-text",
            {"pipeline_parallel": 2, "pipeline_layers": "1, 2"},
            "add up to 3, and this model has 2",
        ),
        ("tiny-text", {"pipeline_layers": [1, 1]}, "has 2 stages; set pipeline_parallel to 2"),
        ("tiny-text", {"pipeline_parallel": 2, "pipeline_layers": "2,0"}, "each of pipeline_layers must be"),
        ("tiny-image", {"pipeline_parallel": 2}, "only text models run as a pipeline"),
        ("tiny-text", {"expert_parallel": 2}, "expert_parallel is 2, and this model has no experts"),
        ("tiny-moe", {"expert_parallel": 4, "tensor_parallel": 2}, "expert_parallel is 4, .* from: 1, 2$"),
        (
            CUSTOM_VOICE,
            {"pipeline_parallel": 2},
            "pipeline_parallel is 2, and a speech model cannot be split",
        ),
        (CUSTOM_VOICE, {"tensor_parallel": 2}, "tensor_parallel is 2, and a speech model cannot be split"),
        (CUSTOM_VOICE, {"cfg_parallel": 2}, "cfg_parallel is 2, and a speech model cannot be split"),
    ],
)
def test_a_split_that_cannot_be_made_is_refused_before_the_load(model, settings, cause):
    with pytest.raises(omnihal.InvalidRequest, match=cause):
        omnihal.load(model, device="cpu", random_weights=True, **settings)


def test_heads_that_would_straddle_two_kv_heads_are_not_offered(tmp_path):
    save_random(tmp_path, intermediate_size=96)
    with pytest.raises(omnihal.InvalidRequest, match=r"choose from: 1, 2, 6$"):
        omnihal.load(tmp_path, device="cpu", tensor_parallel=3)
