"""transformers at its quickest: a bare greedy loop over its forward pass and a static cache."""

import os
import statistics
import time
from collections.abc import Callable

import torch
import transformers
from torch import Tensor

from benchmarks.turn import Turn
from omnihal.bench.workload import REPEATS, STEPS, TEXT_TOKENS
from omnihal.models.families import BUILT_IN_SIZES, built_in_size
from omnihal.platforms import graphed

_CACHE_TOKENS = 192  # The prompt and the steps, in whole tiles of its attention.

Step = Callable[[Tensor, Tensor], Tensor]


class _Loop:
    def __init__(self, turn: Turn, model: str, batch: int) -> None:
        self._device = device = torch.device(turn.options.device)
        sizes = BUILT_IN_SIZES[built_in_size("tiny-text" if turn.options.tiny else model) or model]
        config = transformers.AutoConfig.for_model(**sizes["config.json"])
        with device:
            network = transformers.AutoModelForCausalLM.from_config(
                config, dtype=torch.bfloat16, attn_implementation="sdpa"
            )
        network.eval().requires_grad_(False)
        self._cache = cache = transformers.StaticCache(config=network.config, max_cache_len=_CACHE_TOKENS)
        self._prompt = torch.randint(1, config.vocab_size, (batch, TEXT_TOKENS), device=device)

        def following(ids: Tensor, positions: Tensor) -> Tensor:
            output = network(
                ids, position_ids=positions, past_key_values=cache, use_cache=True, logits_to_keep=1
            )
            return output.logits.argmax(-1)

        self.following = following
        self.tokens: list[Tensor] = []
        """Of the latest run."""

    @torch.no_grad()
    def prefill(self) -> tuple[Tensor, Tensor]:
        """Gives the first step's inputs."""
        self._cache.reset()
        ids = self.following(self._prompt, torch.arange(TEXT_TOKENS, device=self._device)[None])
        return ids, torch.full((1, 1), TEXT_TOKENS, device=self._device)

    @torch.no_grad()
    def step_ms(self, step: Step) -> float:
        synchronize = torch.get_device_module(self._device).synchronize
        (ids, position), self.tokens = self.prefill(), []
        synchronize()
        begun = time.perf_counter()
        for _ in range(STEPS):
            self.tokens.append(ids := step(ids, position))
            position += 1
        synchronize()
        return (time.perf_counter() - begun) * 1e3 / STEPS

    def figure(self, step: Step) -> dict[str, float]:
        return {"ms": statistics.median(self.step_ms(step) for _ in range(REPEATS))}


def decode(turn: Turn, model: str, batch: int) -> None:
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")  # Several peers compile at once.
    loop = _Loop(turn, model, batch)
    compiled = torch.compile(loop.following, mode="reduce-overhead", fullgraph=True)

    def step(ids: Tensor, position: Tensor) -> Tensor:
        return compiled(ids, position).clone()  # The next replay overwrites it.

    for _ in range(2):  # It compiles, and then captures.
        loop.step_ms(step)
    turn.wait()
    turn.record(step=loop.figure(step), versions={"transformers": transformers.__version__})
    if torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]:
        turn.record(fallbacks=["it ran without graphs"])


def graphed_loop(turn: Turn, model: str) -> None:
    """The same loop at batch 1 with no compiler: eager, and then under `graphed`."""
    loop = _Loop(turn, model, batch=1)
    inputs, begun = loop.prefill(), time.perf_counter()
    step = graphed(loop.following, *inputs)
    turn.record(ready={"ms": (time.perf_counter() - begun) * 1e3})
    turn.wait()
    turn.record(eager_step=loop.figure(loop.following), versions={"transformers": transformers.__version__})
    expected = torch.cat(loop.tokens)
    turn.record(step=loop.figure(step), fallbacks=[step.reason] if step.reason else [])
    if not torch.equal(torch.cat(loop.tokens), expected):
        raise RuntimeError("the graph's tokens are not the eager loop's")
