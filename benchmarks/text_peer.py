"""transformers at its quickest: a bare greedy loop over its compiled forward pass and a static cache."""

import os
import statistics
import time

import torch
import transformers
from torch import Tensor

from benchmarks.turn import Turn
from omnihal.bench.workload import REPEATS, STEPS, TEXT_TOKENS
from omnihal.models.families import BUILT_IN_SIZES, built_in_size

_CACHE_TOKENS = 192  # The prompt and the steps, in whole tiles of its attention.


def decode(turn: Turn, model: str, batch: int) -> None:
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")  # Several peers compile at once.
    device = torch.device(turn.options.device)
    sizes = BUILT_IN_SIZES[built_in_size("tiny-text" if turn.options.tiny else model) or model]
    config = transformers.AutoConfig.for_model(**sizes["config.json"])
    with device:
        network = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation="sdpa"
        )
    network.eval().requires_grad_(False)
    cache = transformers.StaticCache(config=network.config, max_cache_len=_CACHE_TOKENS)
    prompt = torch.randint(1, config.vocab_size, (batch, TEXT_TOKENS), device=device)
    synchronize = torch.get_device_module(device).synchronize

    def following(ids: Tensor, positions: Tensor) -> Tensor:
        output = network(ids, position_ids=positions, past_key_values=cache, use_cache=True, logits_to_keep=1)
        return output.logits.argmax(-1)

    compiled = torch.compile(following, mode="reduce-overhead", fullgraph=True)

    @torch.no_grad()
    def step_ms() -> float:
        cache.reset()
        ids = following(prompt, torch.arange(TEXT_TOKENS, device=device)[None])
        position = torch.full((1, 1), TEXT_TOKENS, device=device)
        synchronize()
        begun = time.perf_counter()
        for _ in range(STEPS):
            ids = compiled(ids, position).clone()  # The next replay overwrites it.
            position += 1
        synchronize()
        return (time.perf_counter() - begun) * 1e3 / STEPS

    for _ in range(2):  # It compiles, and then captures.
        step_ms()
    turn.wait()
    turn.record(step={"ms": statistics.median(step_ms() for _ in range(REPEATS))})
    turn.record(versions={"transformers": transformers.__version__})
    if torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]:
        turn.record(fallbacks=["it ran without graphs"])
