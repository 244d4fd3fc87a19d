"""Pipeline and expert parallelism give the plain run's tokens, and a fault in one rank stops them all."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import omnihal
from omnihal.platforms import open_platform
from omnihal.runtime.distributed.ranks import Group, PipelineStage
from omnihal.runtime.extra_outputs import OutputOptions
from omnihal.runtime.loading.weights import SafetensorsSource
from omnihal.runtime.messages import Output
from tests.ranks import Faults, forked_ranks
from tests.servers import wait_until
from tests.shards import build, loader_of
from tests.speech_cases import CUSTOM_VOICE
from tests.text_cases import save_random

pytestmark = pytest.mark.slow

SIZES = {"num_attention_heads": 4, "vocab_size": 640, "eos_token_id": None}
WINDOWS = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 3}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "mlp_only_layers": [0]}
SETTINGS = {"dtype": "float32", "strict": True, "max_batch": 4, "kv_tokens": 96, "prefill_chunk": 16}
ROUTES = OutputOptions(routed_experts=True)
CALLS = [
    {"logprobs": 2, "prompt_logprobs": 0},
    {"frequency_penalty": 0.5, "repetition_penalty": 1.3},
    {"regex": "[a-f]{60}"},
    {"hidden_states": True},
    {"temperature": 0},
]


@pytest.fixture(scope="module", autouse=True)
def started():
    with forked_ranks() as started:
        yield started


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    save_random(root / "dense", num_hidden_layers=5, tie_word_embeddings=True, **SIZES, **WINDOWS)
    save_random(root / "experts", "qwen3_moe", num_hidden_layers=3, **SIZES, **EXPERTS)
    for folder in list(root.iterdir()):
        for name in ("vocab.json", "merges.txt", "tokenizer_config.json"):
            shutil.copy(CUSTOM_VOICE / name, folder)
    return root


def traffic(model, calls=CALLS, tokens=20):
    """Prompts of several chunks, which together outgrow the pool."""
    options = [{"temperature": 1.5, "seed": at, "max_tokens": tokens} | call for at, call in enumerate(calls)]
    prompts = [list(range(at, 5 + 7 * at)) for at in range(len(calls))]
    requests = [model._processor.request(*each, 96, False) for each in zip(prompts, options, strict=True)]
    return [Output.join(list(handle.outputs())) for handle in list(map(model._client.submit, requests))]


def assert_same(outputs, expected):
    def numbers(output):
        logprobs = (output.prompt_extras.logprobs or []) + (output.extras.logprobs or [])
        states = output.extras.hidden_states
        return [each.logprob for each in logprobs] if states is None else states

    assert [output.ids.tolist() for output in outputs] == [output.ids.tolist() for output in expected]
    for output, wanted in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(numbers(output), numbers(wanted), rtol=0, atol=2e-4)


@pytest.fixture(scope="module")
def plain(models):
    made = {}

    def outputs(name, quantize=None):
        if (name, quantize) not in made:
            with omnihal.load(models / name, device="cpu", **SETTINGS, quantize=quantize) as model:
                made[name, quantize] = traffic(model)
        return made[name, quantize]

    return outputs


def beyond_the_budget(*values):
    return pytest.param(*values, marks=pytest.mark.ranks)


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("dense", {"pipeline_parallel": 2}),
        ("experts", {"expert_parallel": 2, "pipeline_parallel": 2}),
        beyond_the_budget("dense", {"pipeline_parallel": 2, "pipeline_layers": "1,4", "quantize": "int8"}),
        beyond_the_budget("dense", {"pipeline_parallel": 4}),
        beyond_the_budget("dense", {"pipeline_parallel": 2, "tensor_parallel": 2}),
        beyond_the_budget("dense", {"pipeline_parallel": 3, "graphs": False}),
        beyond_the_budget("experts", {"expert_parallel": 2, "draft": "ngram", "quantize": "fp8"}),
        beyond_the_budget("experts", {"expert_parallel": 2, "tensor_parallel": 2}),
        beyond_the_budget("experts", {"expert_parallel": 4}),
    ],
    ids=str,
)
def test_a_split_model_writes_what_the_plain_one_does(models, plain, name, split):
    with omnihal.load(models / name, device="cpu", **SETTINGS, **split) as model:
        assert_same(traffic(model), plain(name, split.get("quantize")))
        stats = model.stats()
    assert stats.preemptions > 0 and stats.free_pages == stats.total_pages


@pytest.mark.ranks
@pytest.mark.heavy
@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("dense", {"pipeline_parallel": 2}),
        ("experts", {"expert_parallel": 2}),
        ("experts", {"expert_parallel": 2, "pipeline_parallel": 2}),
    ],
    ids=str,
)
def test_split_devices_replay_graphs_and_sleep(target, models, name, split):
    info = open_platform(**target).info
    if not (info.is_host or info.simulated or info.device_count >= 2 ** len(split)):
        pytest.skip("it needs more devices")
    with omnihal.load(models / name, device="cpu", **SETTINGS) as model:
        expected = traffic(model, CALLS[:3], 4)
    with omnihal.load(models / name, **target, **SETTINGS, **split) as model:
        for level in (1, 2):
            model.sleep(level)
            model.wake()
        assert_same(traffic(model, CALLS[:3], 4), expected)
        assert model.stats().eager_decode_steps == 0 or not info.graphs


def test_a_rank_reads_and_caches_only_its_own_layers_and_experts(models, tmp_path, monkeypatch):
    read, names = SafetensorsSource.read, []
    monkeypatch.setattr(SafetensorsSource, "read", lambda self, *a: names.append(a[0]) or read(self, *a))
    adapter = {"model.layers.2.mlp.experts.0.up_proj": 24, "model.layers.1.self_attn.q_proj": 64}
    tensors = {f"base_model.model.{name}.lora_A.weight": torch.ones(2, 48) for name in adapter}
    tensors |= {f"base_model.model.{name}.lora_B.weight": torch.ones(n, 2) for name, n in adapter.items()}
    save_file(tensors, lora := tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 2}')
    loader = loader_of(models / "experts", shards=Group(1, 2), expert_parallel=2, lora=str(lora))
    decoder = build(replace(loader, stage=PipelineStage(1, 3)))
    assert {".".join(name.split(".")[1:3]) for name in names} == {"layers.1", "norm.weight"}
    assert {name.split(".")[5] for name in names if ".experts." in name} == {"3", "4", "5"}
    assert decoder.attention.layers == 1


def test_a_pipeline_has_several_batches_in_flight(tmp_path):
    faults, trace = Faults(tmp_path), tmp_path / "trace-0"
    with faults.load(tensor_parallel=1, pipeline_parallel=2, graphs=False, prefill_chunk=16) as model:
        with faults("trace-0"):
            with faults("hold-1"):
                stream = model._client.submit(
                    model._processor.request([7] * 40, {"max_tokens": 1}, 96, False)
                )
                wait_until(lambda: trace.read_text().split() == ["16", "16"])
            list(stream.outputs())
            with faults("hold-1"):  # So that all four decode together.
                options = {"max_tokens": 20, "ignore_eos": True}
                requests = [model._processor.request([id], options, 96, False) for id in range(4)]
                handles = list(map(model._client.submit, requests))
            assert all(list(handle.outputs()) for handle in handles)
            assert trace.read_text().split()[15:25] == ["2"] * 10
        with pytest.raises(omnihal.InvalidRequest, match="routed_experts needs every layer on one rank"):
            next(model._client.stream(replace(requests[0], output_options=ROUTES)))
        model.warm_up()


@pytest.mark.parametrize(
    ("split", "fault", "cause"),
    [
        ("pipeline_parallel", "raise-1", "rank 1: OutOfMemoryError: no room"),
        ("expert_parallel", "stall_in_experts-1", "rank 1 made no progress for 3 s"),
        beyond_the_budget("pipeline_parallel", "raise-0", "rank 0: OutOfMemoryError: no room"),
        beyond_the_budget("pipeline_parallel", "die-1", "rank 1: the worker process ended unexpectedly"),
        beyond_the_budget("pipeline_parallel", "stall-0", "rank 0 made no progress for 3 s"),
        beyond_the_budget("pipeline_parallel", "stall-1", "rank 1 made no progress for 3 s"),
        beyond_the_budget(
            "pipeline_parallel", "hand_over-1", "rank 1: a collective failed: .*the link is down"
        ),
        beyond_the_budget("expert_parallel", "die-0", "rank 0: the worker process ended unexpectedly"),
    ],
)
def test_a_fault_in_one_rank_stops_all_with_its_cause(tmp_path, started, split, fault, cause):
    faults, settings = Faults(tmp_path), {"tensor_parallel": 1, split: 2, "graphs": False}
    with faults.load("tiny-moe", **settings, rank_timeout=3 if "stall" in fault else None) as model:
        model.generate([7, 8], max_tokens=2)
        with faults(fault), pytest.raises(omnihal.Error, match=f"^{cause}"):
            model.generate([7, 9], max_tokens=2)
        assert None not in [rank.poll() for rank in started[-2:]]
