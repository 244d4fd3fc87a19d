"""`python -m benchmarks.perplexity TEXT`: how much quantising raises a real model's perplexity.

The peer is llama-cpp-python, with gguf and transformers.
"""

import importlib.util
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import torch.nn.functional as F
import typer
from typer import Argument, BadParameter, Option

import omnihal
from benchmarks.llama_peer import NEEDS, LlamaCpp

WINDOW = 512

Windows = Sequence[list[int]]


def _ours(quantize: str | None, model: str, windows: Windows) -> list[float]:
    settings = {"dtype": "float32", "max_batch": 1, "max_context": WINDOW + 1}
    with omnihal.load(model, device="cpu", quantize=quantize, **settings) as loaded:
        replies = [loaded.generate(ids, max_tokens=1, prompt_logprobs=0) for ids in windows]
    return [-token.logprob for reply in replies for token in reply.prompt_logprobs or () if token]


def _llama_cpp(kind: str, model: str, windows: Windows) -> list[float]:
    losses: list[float] = []
    with ExitStack() as stack:
        llama = LlamaCpp(model, kind, WINDOW, stack)
        for ids in windows:
            llama.clear()
            logits = torch.from_numpy(llama.logits(ids, every=True))[:-1]
            losses += F.cross_entropy(logits, torch.tensor(ids[1:]), reduction="none").tolist()
    return losses


_ENTRANTS: dict[str, Callable[[str, Windows], list[float]]] = {
    **{layout: partial(_ours, layout) for layout in ("int8", "fp8", "int4")},
    **{kind: partial(_llama_cpp, kind) for kind in ("Q8_0", "Q4_0")},
}


def _windows(text: str, model: str, count: int) -> Windows:
    """Spread evenly over the text."""
    import transformers

    tokenizer, stride = transformers.AutoTokenizer.from_pretrained(model), len(text) // count
    pieces = [text[at * stride : at * stride + min(stride, 12 * WINDOW)] for at in range(count)]
    windows = [tokenizer(piece).input_ids[:WINDOW] for piece in pieces]
    if min(map(len, windows)) < WINDOW:
        raise BadParameter(f"it is too short for {count} windows of {WINDOW} tokens", param_hint="TEXT")
    return windows


def main(
    text: Annotated[
        Path, Argument(exists=True, dir_okay=False, help="UTF-8, such as WikiText-2's test set.")
    ],
    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct",
    windows: Annotated[int, Option(min=1, help=f"Of {WINDOW} tokens each.")] = 16,
    only: Annotated[list[str] | None, Option(help=f"Repeatable: {', '.join(_ENTRANTS)}.")] = None,
) -> None:
    """Print a Markdown table. Each rise is over omnihal's float32, with its standard error."""
    if set(names := only or list(_ENTRANTS)) - set(_ENTRANTS):
        raise BadParameter(f"choose from: {', '.join(_ENTRANTS)}", param_hint="--only")
    ids = _windows(text.read_text("utf-8"), model, windows)
    exact = np.array(_ours(None, model, ids))
    print(
        f"{model}, {len(exact):,} tokens of {text.name}\n\n| Weights | Perplexity | Rise |\n{'| --- ' * 3}|"
    )
    print(f"| unquantised | {np.exp(exact.mean()):.3f} | |", flush=True)
    for name in names:
        is_peer = name.startswith("Q")
        if is_peer and not all(map(importlib.util.find_spec, NEEDS)):
            print(f"| llama.cpp {name} | | it needs {', '.join(NEEDS)} |")
            continue
        losses = np.array(_ENTRANTS[name](model, ids))
        rise, error = np.expm1((losses - exact).mean()), (losses - exact).std() / len(exact) ** 0.5
        label = f"llama.cpp {name}" if is_peer else name
        print(f"| {label} | {np.exp(losses.mean()):.3f} | {rise:.2%} ± {error:.2%} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
