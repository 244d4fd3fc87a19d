"""vLLM's names for the settings of `load`."""

import re
import sys
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Any

from typer import BadParameter, Option

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}
_LARGEST_CHUNK = 2**16
_UNSET_IN_VLLM = ("min_p", "repetition_penalty", "presence_penalty", "frequency_penalty", "max_new_tokens")
_VLLM_DEFAULTS = {"temperature": 1, "top_k": 0, "top_p": 1, **dict.fromkeys(_UNSET_IN_VLLM)}


@dataclass(frozen=True)
class PeerFlags:
    """What people type for other servers."""

    enforce_eager: Annotated[bool, Option("--enforce-eager", help="As --no-graphs.")] = False
    tensor_parallel_size: Annotated[
        int | None, Option("--tensor-parallel-size", "-tp", help="As --tensor-parallel.")
    ] = None
    pipeline_parallel_size: Annotated[
        int | None, Option("--pipeline-parallel-size", "-pp", help="As --pipeline-parallel.")
    ] = None
    enable_expert_parallel: Annotated[
        bool, Option("--enable-expert-parallel", "-ep", help="Makes -tp mean --expert-parallel.")
    ] = False
    cfg_parallel_size: Annotated[int | None, Option(help="As --cfg-parallel.")] = None
    lora_path: Annotated[str | None, Option(help="As --lora.")] = None
    enable_sleep_mode: Annotated[bool, Option("--enable-sleep-mode", help="It is always on.")] = False
    max_model_len: Annotated[str | None, Option(metavar="N", help="As --max-context. 8K is 8192.")] = None
    max_num_batched_tokens: Annotated[str | None, Option(metavar="N", help="As --prefill-chunk.")] = None
    generation_config: Annotated[str, Option(help="'vllm' ignores the model's sampling defaults.")] = "auto"
    max_num_seqs: Annotated[int | None, Option(help="As --max-batch.")] = None
    gpu_memory_utilization: Annotated[float | None, Option(help="As --memory-fraction.")] = None
    speculative_config: Annotated[
        str | None, Option(metavar="JSON", help="As --draft and --draft-tokens.")
    ] = None

    def applied(self, settings: dict[str, Any]) -> dict[str, Any]:
        changes: dict[str, Any] = {"graphs": False} if self.enforce_eager else {}
        if self.generation_config == "vllm":
            from omnihal.runtime.settings import json_object

            name = "override_generation_config"
            changes[name] = _VLLM_DEFAULTS | json_object(name, settings[name] or {})
        elif self.generation_config != "auto":
            message = "choose auto or vllm, or give the keys in --override-generation-config"
            raise BadParameter(message, param_hint="--generation-config")
        shards = "expert_parallel" if self.enable_expert_parallel else "tensor_parallel"
        budget = _tokens("--max-num-batched-tokens", self.max_num_batched_tokens)
        draft, draft_tokens = _speculation(self.speculative_config)
        for flag, name, value in (
            ("--speculative-config", "draft", draft),
            ("--speculative-config", "draft_tokens", draft_tokens),
            ("--tensor-parallel-size", shards, self.tensor_parallel_size),
            ("--pipeline-parallel-size", "pipeline_parallel", self.pipeline_parallel_size),
            ("--cfg-parallel-size", "cfg_parallel", self.cfg_parallel_size),
            ("--lora-path", "lora", self.lora_path),
            ("--max-model-len", "max_context", _tokens("--max-model-len", self.max_model_len)),
            ("--max-num-batched-tokens", "prefill_chunk", budget and min(budget, _LARGEST_CHUNK)),
            ("--max-num-seqs", "max_batch", self.max_num_seqs),
            ("--gpu-memory-utilization", "memory_fraction", self.gpu_memory_utilization),
        ):
            if value is None:
                continue
            if settings.get(name) not in (None, value):
                own = f"--{name.replace('_', '-')} {settings[name]}"
                raise BadParameter(f"{value} conflicts with {own}; give one of them", param_hint=flag)
            changes[name] = value
        return settings | changes


def _speculation(text: str | None) -> tuple[Any, Any]:
    """`draft` and `draft_tokens`. The other keys only tune vLLM's speed, and change no reply."""
    if text is None:
        return None, None
    from omnihal.runtime.settings import NGRAM, json_object

    config = json_object("--speculative-config", text)
    method, model = config.pop("method", None), config.pop("model", None)
    draft = NGRAM if method in (NGRAM, "ngram_gpu", "suffix") else model
    if not draft or (draft is model and method not in (None, "draft_model")):
        message = 'give "method": "ngram", or a smaller "model"; EAGLE, Medusa and MTP heads are not read'
        raise BadParameter(message, param_hint="--speculative-config")
    tokens = config.pop("num_speculative_tokens", None)
    if config:
        print(
            f"omnihal: these keys of --speculative-config have no effect: {', '.join(config)}",
            file=sys.stderr,
        )
    return draft, tokens


def _tokens(flag: str, text: str | None) -> int | None:
    """As in vLLM, 8k is 8,000 and 8K is 8,192."""
    if text in (None, "auto", "-1"):
        return None
    if not (match := re.fullmatch(r"(\d{1,12}(?:\.\d+(?=[kmKM]))?)([kmKM]?)", text or "")):
        raise BadParameter("write a number of tokens, such as 8192 or 8K", param_hint=flag)
    return int(Decimal(match[1]) * _UNITS[match[2]])
