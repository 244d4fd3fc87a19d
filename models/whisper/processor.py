"""Checks a transcription's options, and turns samples into what the encoder takes."""

from collections.abc import Mapping
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from omnihal.models.protocols.transcription import Transcribes, TranscriptionOptions, Window
from omnihal.models.sampling import GREEDY_BELOW, read_seed
from omnihal.models.tokenizer import load_tokenizer
from omnihal.models.whisper.config import WhisperConfig
from omnihal.models.whisper.languages import LANGUAGES, language_code
from omnihal.models.whisper.onset import onset
from omnihal.models.whisper.sizes import SIZES
from omnihal.models.whisper.spectrogram import FRAMES_PER_TOKEN, HOP, SAMPLE_RATE, log_mel
from omnihal.models.whisper.transcription import WhisperTranscription
from omnihal.runtime import checks
from omnihal.runtime.errors import CheckpointError, InvalidRequest
from omnihal.runtime.loading.checkpoint import Checkpoint

MOST_PROMPT_CHARACTERS = 16_384
_LEAST_CONTEXT = 16
_RETRIES = (0.2, 0.4, 0.6, 0.8, 1.0)
"""The temperatures at which a window is tried again, while its text repeats itself."""


class WhisperProcessor(Transcribes):
    built_in_sizes = SIZES
    model_config: WhisperConfig
    sample_rate = SAMPLE_RATE

    def __init__(self, checkpoint: Checkpoint, random_weights: bool) -> None:
        self.model_config = config = WhisperConfig.read(checkpoint)
        if (tokenizer := load_tokenizer(checkpoint, random_weights)) is None:
            raise CheckpointError(f"{checkpoint.name} has no tokenizer; add its base model's tokenizer.json")
        self._tokenizer, self._retries = tokenizer, () if random_weights else _RETRIES
        self._frames = FRAMES_PER_TOKEN * config.encoder.positions
        self.window_samples = self._frames * HOP
        count = len(config.vocabulary.languages) if config.vocabulary.multilingual else 1
        self.languages: Mapping[str, str] = dict(islice(LANGUAGES.items(), count))

    def window(self, samples: NDArray[np.float32]) -> Window:
        features = log_mel(samples, self._frames, self.model_config.bands)
        # The first and last frames reach past the samples, and so hold a click.
        frame = onset(features[2 : max(len(samples) // HOP - 2, 0)])
        return Window(features, len(samples), None if frame is None else frame * HOP)

    def transcription(self, options: TranscriptionOptions, max_context: int) -> WhisperTranscription:
        checks.known_options(options, TranscriptionOptions)
        given = {name: value for name, value in options.items() if value is not None}
        vocabulary = self.model_config.vocabulary
        if max_context < _LEAST_CONTEXT:
            raise InvalidRequest(f"a context of {max_context} holds no text; raise max_context and kv_tokens")
        language = language_code(given.get("language"), self.languages)
        prompt = checks.text("prompt", given.get("prompt", ""), MOST_PROMPT_CHARACTERS).strip()
        hint = self._tokenizer.encode_literal(f" {prompt}")[1 - max_context // 2 :] if prompt else []
        temperature = checks.number("temperature", given.get("temperature", 0), 0, 2)
        greedy, most = temperature < GREEDY_BELOW, given.get("max_tokens")
        return WhisperTranscription(
            vocabulary,
            self._tokenizer,
            language if vocabulary.multilingual else "en",
            translate=checks.flag("translate", given.get("translate", False)),
            timestamps=checks.flag("timestamps", given.get("timestamps", False)),
            prompt=[vocabulary.previous, *hint, vocabulary.start] if hint else [vocabulary.start],
            temperatures=(0.0, *self._retries) if greedy else (temperature,),
            seed=read_seed(given.get("seed", 0 if greedy else None), bits=63),
            max_tokens=None if most is None else checks.integer("max_tokens", most, 1),
        )
