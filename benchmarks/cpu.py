"""`python -m benchmarks.cpu`: omnihal with its default settings and its peers, in turns, on this processor.

The peers are transformers, llama-cpp-python with gguf, qwen-tts-hf and faster-whisper. Build llama.cpp on
this machine: the features that it reports must include the processor's vector instructions.
"""

import json
import random
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from importlib import metadata
from typing import Annotated, Any

import numpy as np
import torch
import typer
from typer import Option

import omnihal
from benchmarks import cpu_transcription
from benchmarks.llama_peer import NEEDS, LlamaCpp
from benchmarks.race import Entrant, Figures, Started, run_race
from benchmarks.speech_peer import official_model
from omnihal.bench.workload import SPEECH_TOKENS
from omnihal.platforms import open_platform

TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPEECH_MODEL = "Qwen/Qwen3-TTS-12Hz-0.6B-CustomVoice"
PROMPT_TOKENS, TEXT_STEPS = 32, 64
FRAMES, FRAME_SAMPLES = 16, 1920


def _prompt() -> list[int]:
    """New each time, so that no cache holds it."""
    return random.choices(range(100, 10_000), k=PROMPT_TOKENS)


def _decode_rate(step: Callable[[list[int]], int]) -> float:
    """Greedy tokens a second after the first."""
    token = step(_prompt())
    begun = time.perf_counter()
    for _ in range(TEXT_STEPS):
        token = step([token])
    return TEXT_STEPS / (time.perf_counter() - begun)


def _our_text(quantize: str | None, stack: ExitStack) -> Started:
    """Through the whole engine, with every token streamed and turned into text."""
    model = stack.enter_context(omnihal.load(TEXT_MODEL, device="cpu", quantize=quantize))

    def timer() -> float:
        stream = model.stream_text(_prompt(), max_tokens=TEXT_STEPS + 1, temperature=0, ignore_eos=True)
        next(stream)
        begun = time.perf_counter()
        return sum(len(chunk.token_ids) for chunk in stream) / (time.perf_counter() - begun)

    return timer, model.dtype


def _transformers(dtype: str, stack: ExitStack) -> Started:
    import transformers

    model: Any = transformers.AutoModelForCausalLM.from_pretrained(TEXT_MODEL, dtype=dtype)

    @torch.inference_mode()
    def timer() -> float:
        cache = None

        def step(tokens: list[int]) -> int:
            nonlocal cache
            output = model(torch.tensor([tokens]), past_key_values=cache)
            cache = output.past_key_values
            return int(output.logits[0, -1].argmax())

        return _decode_rate(step)

    return timer, metadata.version("transformers")


def _llama_cpp(kind: str, stack: ExitStack) -> Started:
    llama = LlamaCpp(TEXT_MODEL, kind, 256, stack)

    def timer() -> float:
        llama.clear()
        return _decode_rate(lambda tokens: int(llama.logits(tokens).argmax()))

    return timer, llama.version


def _frame_rate(speak: Callable[[], Any]) -> float:
    """A whole request: the prompt, the frames and the codec."""
    begun = time.perf_counter()
    audio = speak()
    seconds = time.perf_counter() - begun
    if len(audio) != FRAMES * FRAME_SAMPLES or not np.isfinite(audio).all():
        raise RuntimeError(f"a request did not give {FRAMES} frames of finite audio")
    return FRAMES / seconds


def _our_speech(quantize: str | None, stack: ExitStack) -> Started:
    model = omnihal.load(SPEECH_MODEL, device="cpu", random_weights=True, quantize=quantize)
    stack.enter_context(model)

    def speak() -> Any:
        digits = "".join(random.choices("0123456789", k=SPEECH_TOKENS))  # A token each.
        return model.speak(digits, voice="ryan", language="english", max_frames=FRAMES, ignore_eos=True).audio

    return partial(_frame_rate, speak), model.dtype


def _official_speech(dtype: str, stack: ExitStack) -> Started:
    model = official_model(SPEECH_MODEL, torch.device("cpu"), tiny=False)
    for network in (model.model, model.model.speech_tokenizer.model):
        network.to(getattr(torch, dtype))

    def speak() -> Any:
        request = {"text": "unread", "speaker": "ryan", "language": "English"}
        return model.generate_custom_voice(**request, max_new_tokens=FRAMES + 1)[0][0]

    return partial(_frame_rate, speak), metadata.version("qwen-tts-hf")


def _ours(start: Callable[..., Started], quantize: str | None = None) -> Entrant:
    return Entrant(f"omnihal {quantize}" if quantize else "omnihal", partial(start, quantize))


def _llama(kind: str) -> Entrant:
    return Entrant(f"llama.cpp {kind}", partial(_llama_cpp, kind), NEEDS)


_DTYPES = ("float32", "bfloat16")
_TEXT, _SPEECH = "SmolLM2-135M, real weights, tokens/s", "Qwen3-TTS 0.6B, random weights, frames/s"
_WORKS: dict[str, tuple[Any, ...]] = {
    "text": (
        _TEXT,
        _ours(_our_text),
        *map(_llama, ("F16", "BF16")),
        *(Entrant(f"transformers {d}", partial(_transformers, d), ("transformers",)) for d in _DTYPES),
    ),
    "text-int8": (_TEXT, _ours(_our_text, "int8"), _llama("Q8_0")),
    "text-int4": (_TEXT, _ours(_our_text, "int4"), _llama("Q4_0")),
    "speech": (
        _SPEECH,
        _ours(_our_speech),
        *(Entrant(f"official code {d}", partial(_official_speech, d), ("qwen_tts",)) for d in _DTYPES),
    ),
    "speech-quantised": (_SPEECH, *(_ours(_our_speech, layout) for layout in ("int4", "int8"))),
    **cpu_transcription.WORKS,
}
"""Each is a race. Its first entrant is the one that the others are compared with."""


def _rows(race: list[Figures]) -> Iterator[str]:
    ours = statistics.median(race[0].rates)
    for entrant in race:
        figures = ["", "", ""]
        if rates := entrant.rates:
            median = statistics.median(rates)
            figures = [f"{median:.4g}", f"{min(rates):.4g}-{max(rates):.4g}", f"{ours / median:.2f}"]
        yield f"| {' | '.join([entrant.work, entrant.name, *figures, entrant.note])} |"


def main(
    threads: Annotated[int, Option(min=1)] = 2,
    repeats: Annotated[int, Option(min=1)] = 5,
    only: Annotated[
        list[str] | None, Option(help=f"Any of: {', '.join(_WORKS)}. Repeat it for more.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print every round's figure as JSON.")] = False,
) -> None:
    """Time omnihal and its peers on the CPU, and print a Markdown table."""
    if set(only or ()) - set(_WORKS):
        raise typer.BadParameter(f"choose from: {', '.join(_WORKS)}", param_hint="--only")
    works = [_WORKS[name] for name in only or _WORKS]
    races = [run_race(title, entrants, threads, repeats) for title, *entrants in works]
    hardware = open_platform("cpu").info.hardware
    if as_json:
        entrants = [asdict(entrant) for race in races for entrant in race]
        machine = {"hardware": hardware, "threads": threads, "torch": torch.__version__}
        print(json.dumps({**machine, "entrants": entrants}, indent=2))
        return
    print(f"{hardware}, {threads} threads, torch {torch.__version__}; {repeats} interleaved rounds\n")
    print(
        "| Work | Code | Median | Range | omnihal is this many times as fast | Note |\n" + "| --- " * 6 + "|"
    )
    print("\n".join(row for race in races for row in _rows(race)))


if __name__ == "__main__":
    typer.run(main)
