"""Checks a speech request and builds its prompt. No device work."""

import logging
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omnihal.models.context import check_characters
from omnihal.models.output_options import read_output_options
from omnihal.models.protocols.speech import TASKS, Clone, Speaks, SpeechOptions, language_name, note
from omnihal.models.qwen3_tts.config import SpeechConfig
from omnihal.models.qwen3_tts.prompt import PromptLayout, Voicing
from omnihal.models.qwen3_tts.script import NEVER, Script
from omnihal.models.qwen3_tts.sizes import SIZES
from omnihal.models.sampling import SamplingDefaults, ignores_eos, read_sampler
from omnihal.models.tokenizer import load_tokenizer
from omnihal.runtime import checks
from omnihal.runtime.errors import CheckpointError, InvalidRequest
from omnihal.runtime.loading.checkpoint import Checkpoint
from omnihal.runtime.loading.config import Config
from omnihal.runtime.messages import Request, Sampling
from omnihal.runtime.tokens import Tokens

log = logging.getLogger("omnihal")

_DEFAULT_SAMPLING = Sampling(temperature=0.9, top_k=50)


class SpeechProcessor(Speaks):
    built_in_sizes = SIZES
    model_config: SpeechConfig

    def __init__(self, checkpoint: Checkpoint, random_weights: bool) -> None:
        config = Config.read(checkpoint, "config.json")
        generation = Config.read(checkpoint, "generation_config.json", optional=True)
        self.model_config = SpeechConfig.read(checkpoint)
        self.task = self.model_config.task
        tokenizer = load_tokenizer(checkpoint, random_weights)
        if tokenizer is None:
            raise CheckpointError(f"{checkpoint.name} has no vocab.json or tokenizer.json")
        self.layout = PromptLayout(config, self.model_config.talker, tokenizer)
        if self.task == "custom_voice" and not self.layout.voices:
            raise CheckpointError("config.json names no voice in talker_config.spk_id")
        self.voices = tuple(self.layout.voices) if self.task == "custom_voice" else ()
        self.languages = self.layout.languages
        self.sample_rate, self.clip_encoder = self.model_config.codec.sample_rate, self.model_config.encoder
        small = config.string("tts_model_size", "") == "0b6"
        self.takes_instructions = self.task == "voice_design" or (self.task == "custom_voice" and not small)
        self._warned_of_instructions = False
        samplers = (
            read_sampler(generation, "do_sample", "", _DEFAULT_SAMPLING),
            read_sampler(generation, "subtalker_dosample", "subtalker_", _DEFAULT_SAMPLING),
        )
        self.sampling = SamplingDefaults(samplers, generation.number("repetition_penalty", 1.05))
        # The checkpoint's count includes a last token that is never voiced.
        self._max_frames = generation.integer("max_new_tokens", 2048, low=2) - 1

    def request(
        self, text: str, options: SpeechOptions, max_context: int, streamed: bool, clone: Clone | None = None
    ) -> Request:
        checks.known_options(options, SpeechOptions)
        script, text = self.script(options, max_context, streamed, clone), checks.text("text", text).strip()
        if not text:
            raise InvalidRequest("the text is empty")
        check_characters("the text", len(text), max_context)
        return script.request(self.layout.encode(text))

    def script(
        self,
        options: SpeechOptions,
        max_context: int,
        streamed: bool,
        clone: Clone | None,
        live: bool = False,
    ) -> Script:
        min_frames, max_frames = options.get("min_frames"), options.get("max_frames")
        min_frames = None if min_frames is None else checks.integer("min_frames", min_frames, 1)
        max_frames = None if max_frames is None else checks.integer("max_frames", max_frames, 1)
        template = Request(
            Tokens.causal(np.zeros((0, 0), np.int64)),
            max_frames or self._max_frames,
            stop_ids=frozenset([self.model_config.talker.stop_id]),
            decode=True,
            streamed=streamed,
            output_options=read_output_options(options, self.model_config.talker.vocabulary, None),
        )
        script = Script(
            self.layout,
            self._voicing(options, clone, live),
            self.sampling.apply(template, options),
            NEVER if ignores_eos(options) else min_frames,
            max_frames,
            max_context,
            self.model_config.max_context,
        )
        script.check(1)
        return script

    def _voicing(self, options: SpeechOptions, clone: Clone | None, live: bool) -> Voicing:
        language, text_first = options.get("language"), options.get("non_streaming_mode")
        if text_first is None:
            text_first = self.task != "base" and not live
        voice = self._voice(options, clone)
        in_context = clone if clone and clone.ref_text else None
        return self.layout.voicing(
            voice,
            checks.choice("language", language_name(language), self.layout.languages),
            self._instructions(options),
            checks.flag("non_streaming_mode", text_first),
            note("ref_text", in_context.ref_text) if in_context else "",
            in_context.codes if in_context else None,
        )

    def _voice(self, options: SpeechOptions, clone: Clone | None) -> str | NDArray[np.float32] | None:
        voice, embedding = options.get("voice"), options.get("speaker_embedding")
        if self.task == "base":
            if clone is None and embedding is None:
                raise InvalidRequest(
                    "a Base checkpoint has no voice of its own; give ref_audio or a saved voice"
                )
            return clone.embedding if clone else _embedding(embedding, self.model_config.talker.stack.width)
        given = [n for n in ("ref_audio", "ref_text", "speaker_embedding") if options.get(n) is not None]
        if given := given + ["x_vector_only_mode"] * (options.get("x_vector_only_mode") not in (None, False)):
            raise InvalidRequest(
                f"a {TASKS[self.task]} checkpoint cannot clone a voice, so it takes no {given[0]}; "
                "load a Base checkpoint"
            )
        if self.task == "custom_voice":
            voices = self.layout.voices
            return next(iter(voices)) if voice is None else checks.choice("voice", voice, voices)
        if voice is not None:
            raise InvalidRequest("a VoiceDesign checkpoint has no named voices; describe one in instructions")
        return None

    def _instructions(self, options: SpeechOptions) -> str:
        instructions = note("instructions", options.get("instructions"))
        if self.takes_instructions:
            return instructions
        if instructions and not self._warned_of_instructions:
            self._warned_of_instructions = True
            model = "a Base checkpoint" if self.task == "base" else "the 0.6B CustomVoice checkpoint"
            log.warning(
                "instructions are left out: %s takes none; VoiceDesign and 1.7B CustomVoice do", model
            )
        return ""


def _embedding(value: Any, width: int) -> NDArray[np.float32]:
    try:
        array = np.array(value, np.float64) if len(value) == width else None
    except (TypeError, ValueError, OverflowError, RuntimeError):
        array = None
    if array is None or array.shape != (width,) or not (np.abs(array) < 1e4).all():
        raise InvalidRequest(
            f"speaker_embedding must be {width} numbers for this model, each within 10000 of 0"
        )
    return array.astype(np.float32)
