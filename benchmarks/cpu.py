"""`python -m benchmarks.cpu`: omnihal with its default settings and its peers, in turns, on this processor.

The peers are transformers, llama-cpp-python with gguf, and qwen-tts-hf. Build llama.cpp on this machine:
the features that it reports must include the processor's vector instructions.
"""

import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import typer
from typer import Option

import omnihal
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


def _our_text(stack: ExitStack) -> Started:
    """Through the whole engine, with every token streamed and turned into text."""
    model = stack.enter_context(omnihal.load(TEXT_MODEL, device="cpu"))

    def timer() -> float:
        stream = model.stream_text(_prompt(), max_tokens=TEXT_STEPS + 1, temperature=0, ignore_eos=True)
        next(stream)
        begun = time.perf_counter()
        return sum(len(chunk.token_ids) for chunk in stream) / (time.perf_counter() - begun)

    return timer, model.dtype


def _text_model(dtype: str) -> Any:
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(TEXT_MODEL, dtype=dtype)


def _transformers(dtype: str, stack: ExitStack) -> Started:
    model = _text_model(dtype)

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


def _write_gguf(model: Any, path: Path, kind: str) -> None:
    """It has the real weights, but no tokenizer and no reordering for the rotation: it is for timing only."""
    import gguf

    config, file = model.config, gguf.GGUFWriter(path, "llama")
    sizes = {
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "block_count": config.num_hidden_layers,
        "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads,
        "layer_norm_rms_eps": config.rms_norm_eps,
        "vocab_size": config.vocab_size,
        "tokenizer_model": "none",
    }
    for key, value in sizes.items():
        getattr(file, f"add_{key}")(value)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        stored = gguf.GGMLQuantizationType["F32" if weight.ndim == 1 else kind]
        values = gguf.quantize(weight.detach().numpy(), stored)
        file.add_tensor(names.get_name(name, try_suffixes=[".weight"]), values, raw_dtype=stored)
    for write in (file.write_header_to_file, file.write_kv_data_to_file, file.write_tensors_to_file):
        write()
    file.close()


def _llama_cpp(kind: str, stack: ExitStack) -> Started:
    import llama_cpp as llama

    model = _text_model("float32")
    path = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "model.gguf"
    _write_gguf(model, path, kind)
    loaded = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
    stack.callback(llama.llama_model_free, loaded)
    settings = llama.llama_context_default_params()
    settings.n_ctx = 256
    settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
    context = llama.llama_init_from_model(loaded, settings)
    stack.callback(llama.llama_free, context)

    def step(tokens: list[int]) -> int:
        ids = (llama.llama_token * len(tokens))(*tokens)
        if status := llama.llama_decode(context, llama.llama_batch_get_one(ids, len(tokens))):
            raise RuntimeError(f"llama_decode returned {status}")
        logits = llama.llama_get_logits_ith(context, -1)
        return int(np.ctypeslib.as_array(logits, [model.config.vocab_size]).argmax())

    def timer() -> float:
        llama.llama_memory_clear(llama.llama_get_memory(context), True)
        return _decode_rate(step)

    features = llama.llama_print_system_info().decode().replace(" = 1", "").replace("|", "").split()
    return timer, f"{llama.__version__}; {' '.join(features[2:])}"


def _frame_rate(speak: Callable[[], Any]) -> float:
    """A whole request: the prompt, the frames and the codec."""
    begun = time.perf_counter()
    audio = speak()
    seconds = time.perf_counter() - begun
    if len(audio) != FRAMES * FRAME_SAMPLES or not np.isfinite(audio).all():
        raise RuntimeError(f"a request did not give {FRAMES} frames of finite audio")
    return FRAMES / seconds


def _our_speech(stack: ExitStack) -> Started:
    model = stack.enter_context(omnihal.load(SPEECH_MODEL, device="cpu", random_weights=True))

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


_DTYPES = ("float32", "bfloat16")
_WORKS: dict[str, tuple[Any, ...]] = {
    "text": (
        "SmolLM2-135M, real weights, tokens/s",
        Entrant("omnihal", _our_text),
        *(
            Entrant(f"llama.cpp {kind}", partial(_llama_cpp, kind), ("llama_cpp", "gguf", "transformers"))
            for kind in ("F16", "BF16")
        ),
        *(Entrant(f"transformers {d}", partial(_transformers, d), ("transformers",)) for d in _DTYPES),
    ),
    "speech": (
        "Qwen3-TTS 0.6B, random weights, frames/s",
        Entrant("omnihal", _our_speech),
        *(Entrant(f"official code {d}", partial(_official_speech, d), ("qwen_tts",)) for d in _DTYPES),
    ),
}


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
    only: Annotated[str | None, Option(help="text or speech.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print every round's figure as JSON.")] = False,
) -> None:
    """Time omnihal and its peers on the CPU, and print a Markdown table."""
    if only is not None and only not in _WORKS:
        raise typer.BadParameter(f"choose from: {', '.join(_WORKS)}", param_hint="--only")
    works = [_WORKS[only]] if only else _WORKS.values()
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
