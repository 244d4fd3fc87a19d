"""Rewrites the arguments of a `vllm serve` line as those of `omnihal serve`."""

import sys
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

from typer import BadParameter
from typer.core import TyperCommand

_ANYWAY = """
    trust-remote-code no-trust-remote-code omni enable-auto-tool-choice enable-reasoning enable-prefix-caching
    enable-chunked-prefill async-scheduling no-enforce-eager disable-custom-all-reduce disable-fastapi-docs
    disable-log-requests no-enable-log-requests disable-log-stats enable-prompt-tokens-details
    enable-request-id-headers
"""
_SWITCHES = {
    **{f"--{name}": "" for name in _ANYWAY.split()},
    "--no-enable-prefix-caching": "--no-prefix-cache",
    "--no-async-scheduling": "--no-overlap",
    "--disable-uvicorn-access-log": "--no-access-log",
}
"""What each becomes. Nothing, if it asks for what happens anyway."""


class _Valued(NamedTuple):
    becomes: Mapping[str, str]
    """By each value that can be honoured."""
    otherwise: str


def _only(values: str, otherwise: str) -> _Valued:
    return _Valued(dict.fromkeys(values.split(), ""), otherwise)


_CHECKPOINT_FORMATS = "compressed-tensors awq awq_marlin auto_awq gptq gptq_marlin auto_gptq moe_wna16"
_VALUED = {
    "--tool-call-parser": _only("hermes llama3_json", "the formats are those of Qwen and Llama 3"),
    "--reasoning-parser": _only("qwen3 deepseek_r1", "reasoning is found only between <think> tags"),
    "--tokenizer-mode": _only("auto hf", "the tokenizer is read as by transformers' fast one"),
    "--chat-template-content-format": _only("auto string", "a template gets each message as a string"),
    "--load-format": _Valued(
        {"auto": "", "safetensors": "", "dummy": "--random-weights"}, "only safetensors files are read"
    ),
    "--uvicorn-log-level": _Valued(
        {"info": "", **dict.fromkeys(("warning", "error", "critical"), "--no-access-log")},
        "there is no debugging log",
    ),
    **dict.fromkeys(("--task", "--runner"), _only("auto generate", "there are no pooling models")),
    **dict.fromkeys(("--data-parallel-size", "-dp"), _only("1", "run replicas with omnihal's cluster")),
    "--distributed-executor-backend": _Valued(
        {"mp": "", "uni": "", "external_launcher": "--launched"}, "for Ray, run omnihal's cluster"
    ),
    **dict.fromkeys(
        ("--quantization", "-q"),
        _Valued(
            {"fp8": "--quantize=fp8", **dict.fromkeys(_CHECKPOINT_FORMATS.split(), "")},
            "FP8, compressed-tensors, AWQ and GPTQ checkpoints load as they are; see also --quantize",
        ),
    ),
    "--kv-cache-dtype": _Valued(
        {"auto": "", **dict.fromkeys(("fp8", "fp8_e4m3"), "--kv-dtype=fp8")}, "choose auto or fp8 (e4m3)"
    ),
    "--cpu-offload-gb": _only("0", "the weights stay on the device"),
    "--max-logprobs": _only("20", "the limit is 20"),
    **dict.fromkeys(("--allowed-methods", "--allowed-headers"), _only('["*"]', "all are allowed")),
}
_NO_EFFECT = {
    "--seed": "a request's own seed makes it repeatable",
    "--swap-space": "--host-kv-tokens keeps preempted requests on the host",
    "--block-size": "the attention kernel sets the page size",
    "--guided-decoding-backend": "constraints use llguidance",
    "--attention-backend": "kernels are chosen at the load",
    "--max-seq-len-to-capture": "graphs serve every length",
    "--max-log-len": "no prompt is logged",
}
"""Each takes a value. No reply depends on it, so the server starts all the same."""
_REFUSED = {
    **dict.fromkeys(("--enable-lora", "--lora-modules"), "one adapter is merged at the load, with --lora"),
    **dict.fromkeys(("--ssl-keyfile", "--ssl-certfile"), "put a proxy in front for TLS"),
    **dict.fromkeys(("--hf-overrides", "--rope-scaling"), "edit config.json in a copy of the model"),
    "--enable-log-requests": "no user's text is logged",
    "--no-enable-chunked-prefill": "raise --prefill-chunk instead",
    "--allow-credentials": "no cookie is read; send the key in a header",
    "--config": "write its keys as flags",
    "--download-dir": "set HF_HUB_CACHE instead",
    "--hf-token": "set HF_TOKEN instead",
}
_RENAMED = {"--allowed-media-domains": "--allowed-media-domain"}
_LISTS = ("--served-model-name", "--allowed-origins", "--allowed-media-domain")
"""Several values may follow one of these."""


class ServeCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [each for each in self.params if each.param_type_name == "option"]
        valued = {flag for each in options if not getattr(each, "is_flag", False) for flag in each.opts}
        return super().parse_args(ctx, _rewritten(args, valued))


def _rewritten(arguments: list[str], valued: set[str]) -> list[str]:
    """`valued` are the command's own flags that take a value."""
    words, flags, positional, flag = deque(arguments), list[str](), list[str](), ""
    continuations = []  # Where in `flags` the lists' further values are.
    while words and (word := words.popleft()) != "--":
        if not word.startswith("-"):
            if flag in _LISTS:
                continuations.append(len(flags))
                flags.append(f"{flag}={word}")
            else:
                positional.append(word)
            continue
        flag, equals, value = word.partition("=")
        flag = _RENAMED.get(flag := flag.replace("_", "-"), flag)
        if not equals and (flag in valued or flag in (*_VALUED, *_NO_EFFECT, "--model")):
            if not words:
                raise BadParameter("it needs a value", param_hint=flag)
            equals, value = "=", words.popleft()
        if flag == "--model":
            positional.append(value)
        else:
            flags += _translated(flag, value if equals else None)
    if continuations and not (positional or words):  # The model comes last, after a list.
        positional.append(flags.pop(continuations[-1]).partition("=")[2])
    return [*flags, "--", *positional, *words]


def _translated(flag: str, value: str | None) -> list[str]:
    if flag in _REFUSED:
        raise _cannot(flag, _REFUSED[flag])
    if flag in _NO_EFFECT:
        print(f"omnihal: {flag} has no effect: {_NO_EFFECT[flag]}", file=sys.stderr)
        return []
    if value is None:
        return _SWITCHES.get(flag, flag).split()
    if flag not in _VALUED:
        return [f"{flag}={value}"]
    if value not in _VALUED[flag].becomes:
        raise _cannot(f"{flag} {value}", _VALUED[flag].otherwise)
    return _VALUED[flag].becomes[value].split()


def _cannot(asked: str, why: str) -> Exception:
    from omnihal.runtime.errors import InvalidRequest

    return InvalidRequest(f"{asked} is not supported: {why}")
