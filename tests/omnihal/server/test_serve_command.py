import shlex
import socket

import pytest

pytest.importorskip("fastapi")

from omnihal.cli import run
from omnihal.runtime.messages import Sampling
from omnihal.server import hosting
from tests.image_cases import CASES, DATA, TINY
from tests.speech_cases import CUSTOM_VOICE

COMMAND = ["serve", str(CUSTOM_VOICE), "--device", "cpu", "--port", "0"]


@pytest.fixture
def hosted(monkeypatch):
    """What would have been served, and where."""
    seen = []
    monkeypatch.setattr(
        hosting, "host", lambda server, listener: seen.extend([*server.services, listener.getsockname()])
    )
    return seen


def test_the_peers_flags_are_aliases(hosted, monkeypatch):
    monkeypatch.setenv("OMNIHAL_API_KEY", "secret")
    flags = "--enforce-eager --tensor-parallel-size 1 --max-model-len 99 --max-num-seqs 3 --max-batch 3"
    more = "--gpu-memory-utilization 0.5 --served-model-name tiny --voice-alias Alloy=ryan"
    assert run([*COMMAND, *flags.split(), *more.split()]) == 0
    service, (address, _) = hosted
    settings = service.plan.settings
    assert (settings.graphs, settings.max_context, settings.max_batch) == (False, 99, 3)
    assert (settings.memory_fraction, settings.worker, address) == (0.5, "process", "127.0.0.1")
    assert (service.model_name, service.options.api_key) == ("tiny", "secret")
    assert service.options.voice_aliases == {"alloy": "ryan"}


def serve_text(line):
    return run(["serve", "--device", "cpu", "--port", "0", *shlex.split(line)])


@pytest.mark.parametrize(("key", "draft"), [("method", "ngram"), ("model", "tiny-moe")])
def test_vllm_s_speculative_config_sets_the_drafts(hosted, capsys, key, draft):
    config = f'{{"{key}": "{draft}", "num_speculative_tokens": 3, "prompt_lookup_max": 4}}'
    assert serve_text(f"tiny-text --random-weights --speculative-config '{config}'") == 0
    settings = hosted[0].plan.settings
    assert (settings.draft, settings.draft_tokens) == (draft, 3)
    assert "no effect: prompt_lookup_max" in capsys.readouterr().err


def test_a_usual_line_for_vllm_runs(hosted, capsys):
    line = """
        tiny-text --load-format dummy --served-model-name a b -tp 2 --max-model-len 0.25K --dtype half
        --max_num_batched_tokens=2k --trust-remote-code --enable-auto-tool-choice --tool-call-parser hermes
        --chat-template '{{ messages[0].content }}!' --tokenizer tiny-text --generation-config vllm
        --override-generation-config '{"top_k": 5}' --allowed-origins '["HTTPS://A.example:443/"]' http://b:81
        --no-enable-prefix-caching --disable-uvicorn-access-log --kv-cache-dtype fp8 -pp 1 --swap-space 16
        --quantization fp8
    """
    assert serve_text(line) == 0
    service = hosted[0]
    settings, options = service.plan.settings, service.options
    assert (settings.tensor_parallel, settings.max_context, settings.prefill_chunk) == (2, 256, 2000)
    assert (settings.dtype, settings.prefix_cache, options.access_log) == ("float16", False, False)
    assert (service.model_name, service.other_names) == ("a", ["b"])
    assert settings.kv_dtype == settings.quantize == "fp8"
    assert options.allowed_origins == ("https://a.example", "http://b:81")
    request = service.plan.processor.request("Hi", {}, 99, False)
    assert (bytes(request.prompt.inputs[:, 0].tolist()), request.sampling) == (b"Hi!", (Sampling(1, 5),))
    (said,) = capsys.readouterr().err.splitlines()
    assert "--swap-space has no effect" in said


@pytest.mark.parametrize(
    ("line", "names"),
    [
        ("--served-model-name a tiny-text --max-model-len auto", ["a"]),
        ("--served-model-name=a b tiny-text --max-model-len -1", ["a", "b"]),
        ("--served-model-name a_b --served-model-name -c --model tiny-text", ["a_b", "-c"]),
        ("--served-model-name a b -- tiny-text", ["a", "b"]),
    ],
)
def test_the_model_may_follow_a_list_of_names(hosted, line, names):
    assert serve_text(f"--random-weights {line}") == 0
    service = hosted[0]
    assert [service.model_name, *service.other_names] == names
    assert (service.plan.checkpoint.name, service.plan.settings.max_context) == ("tiny-text", None)


def test_vllms_flags_for_pipelines_and_experts_become_settings(hosted):
    assert serve_text("tiny-moe --random-weights -pp 2 -tp 2 --enable-expert-parallel") == 0
    settings = hosted[0].plan.settings
    assert (settings.pipeline_parallel, settings.expert_parallel, settings.tensor_parallel) == (2, 2, 1)


def test_the_peers_flags_for_ranks_and_adapters_become_settings(hosted):
    lora = str(DATA / CASES["t2i_lora_8step"]["lora"])
    flags = ["--tensor-parallel-size", "2", "--cfg-parallel-size", "3", "--lora-path", lora]
    assert run(["serve", str(TINY), *COMMAND[2:], *flags, "--enable-sleep-mode", "--steps", "8"]) == 0
    settings = hosted[0].plan.settings
    assert (settings.tensor_parallel, settings.cfg_parallel, settings.lora) == (2, 3, lora)
    assert hosted[0].options.image_defaults == {"steps": 8}


@pytest.mark.parametrize("key", ["", " "])
def test_an_empty_key_in_the_environment_is_refused(hosted, capsys, monkeypatch, key):
    monkeypatch.setenv("OMNIHAL_API_KEY", key)
    assert run(COMMAND) == 2
    assert "OMNIHAL_API_KEY" in capsys.readouterr().err and not hosted


def test_a_bad_default_for_images_is_refused_at_the_start(hosted, capsys):
    assert run(["serve", str(TINY), *COMMAND[2:], "--size", "100x100"]) == 2
    assert "multiples of 32" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--max-num-seqs", "2", "--max-batch", "3"], "conflicts with --max-batch 3"),
        (["--lora-path", "one", "--lora", "other"], "conflicts with --lora other"),
        (["--max-model-len", "8 thousand"], "such as 8192 or 8K"),
        (["--speculative-config", '{"method": "eagle", "model": "head"}'], "EAGLE"),
        (["--speculative-config", "ngram"], "must be a JSON object"),
        (["--max-model-len"], "needs a value"),
        (["--quantization", "gguf"], "--quantization gguf is not supported"),
        (["--tool-call-parser=mistral"], "--tool-call-parser mistral is not supported"),
        (["--generation-config", "folder"], "choose auto or vllm"),
        (["--allowed-origins", "example.com"], "https://example.com"),
        (["--allowed-origins", "null"], "https://example.com"),
        (["--mamba-cache-dtype", "auto"], "--mamba-cache-dtype"),
        (["--steps", "8"], "draw"),
        (["--size", "big"], "WIDTHxHEIGHT"),
        (["--voice-alias", "alloy"], "NAME=VOICE"),
        (["--voice-alias", "alloy=ryna"], "'ryna'; choose from"),
        (["--allowed-media-domain", "https://clips.example"], "host name"),
        (["--api-key", ""], "--api-key"),
        (["--device", "abacus"], "abacus"),
        (["--port", "BUSY"], "in use"),
    ],
)
def test_a_mistake_is_one_line(hosted, capsys, flags, cause):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert run([*COMMAND, *(flag.replace("BUSY", str(taken.getsockname()[1])) for flag in flags)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
