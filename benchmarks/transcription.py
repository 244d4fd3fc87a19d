"""Whisper on an accelerator, beside transformers: from samples to tokens, with random weights."""

import asyncio
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

import omnihal
from benchmarks.turn import Turn
from omnihal.audio.samples import Audio
from omnihal.bench.workload import REPEATS
from omnihal.conformance.transcribing import buzz
from omnihal.models.families import BUILT_IN_SIZES
from omnihal.models.protocols.transcription import TranscriptionOptions
from omnihal.models.whisper.spectrogram import FRAMES_PER_TOKEN, HOP, SAMPLE_RATE

MODEL, TINY = "openai/whisper-large-v3-turbo", "tiny-whisper"
_WORKS = {"turn": (1, 5, 20), "window": (1, 30, 100), "windows": (32, 30, 100)}
"""Recordings at once, their seconds, and the tokens of each."""
_TINY_WORKS = {"turn": (1, 2, 4), "window": (1, 7, 8), "windows": (2, 7, 8)}

Hear = Callable[[list[Audio], int], None]


def _measure(turn: Turn, hear: Hear) -> None:
    def milliseconds(work: Callable[[], None]) -> float:
        begun = time.perf_counter()
        work()
        return (time.perf_counter() - begun) * 1e3

    works = {
        name: partial(hear, [buzz(seconds, SAMPLE_RATE, 100 + each) for each in range(count)], tokens)
        for name, (count, seconds, tokens) in (_TINY_WORKS if turn.options.tiny else _WORKS).items()
    }
    for work in works.values():
        work()
    turn.wait()
    for name, work in works.items():
        turn.record(**{name: {"ms": statistics.median(milliseconds(work) for _ in range(REPEATS))}})


def ours(turn: Turn) -> None:
    name = TINY if turn.options.tiny else MODEL
    with omnihal.load(name, device=turn.options.device, random_weights=True) as model:

        async def together(recordings: list[Audio], tokens: int) -> None:
            options: TranscriptionOptions = {"language": "en", "max_tokens": tokens}
            await asyncio.gather(
                *(model.aio.transcribe((each, SAMPLE_RATE), **options) for each in recordings)
            )

        def hear(recordings: list[Audio], tokens: int) -> None:
            asyncio.run(together(recordings, tokens))

        hear([buzz(2, SAMPLE_RATE)], 7)
        if (
            model.stats().generated_tokens != 7 + 3
        ):  # The language, the task, and that there are no timestamps.
            raise RuntimeError("a recording did not give the tokens that were asked for")
        model.warm_up()
        _measure(turn, hear)
        turn.record(fallbacks=list(model.stats().fallbacks))


def peer(turn: Turn) -> None:
    """Its plain `generate`, which spares it Whisper's own rules. The spectrogram is made on the device."""
    import transformers

    device, sizes = turn.options.device, BUILT_IN_SIZES[TINY if turn.options.tiny else MODEL]["config.json"]
    stop = sizes["eos_token_id"]
    special = {"pad_token_id": stop, "bos_token_id": stop, "begin_suppress_tokens": None}
    config = transformers.AutoConfig.for_model(**sizes | special)
    with torch.device(device):
        model = transformers.AutoModelForSpeechSeq2Seq.from_config(config, dtype=torch.bfloat16).eval()
    seconds = config.max_source_positions * FRAMES_PER_TOKEN * HOP // SAMPLE_RATE
    extract = transformers.WhisperFeatureExtractor(config.num_mel_bins, chunk_length=seconds)

    def hear(recordings: list[Audio], tokens: int) -> None:
        features = extract(recordings, sampling_rate=SAMPLE_RATE, return_tensors="pt", device=device)
        prompt = torch.arange(stop + 1, stop + 5, device=device).repeat(len(recordings), 1)
        ids = transformers.GenerationMixin.generate(
            model,
            features.input_features.to(device, torch.bfloat16),
            decoder_input_ids=prompt,
            max_new_tokens=tokens,
        ).tolist()
        if len(ids[0]) != prompt.shape[1] + tokens:
            raise RuntimeError("a recording did not give the tokens that were asked for")

    _measure(turn, hear)
    turn.record(versions={"transformers": transformers.__version__})
