"""Checks a speech request and builds its prompt. No device work."""

import logging

from omnihal.models.config import Config
from omnihal.models.context import check_characters, check_tokens
from omnihal.models.qwen3_tts.blueprint import SpeechBlueprint
from omnihal.models.qwen3_tts.prompt import PromptLayout
from omnihal.models.sampling import SamplingDefaults, SamplingOptions, ignores_eos, read_sampler
from omnihal.models.tokenizer import load_tokenizer
from omnihal.runtime import checks
from omnihal.runtime.checkpoint import Checkpoint
from omnihal.runtime.errors import CheckpointError, InvalidRequest
from omnihal.runtime.messages import Request, Sampling
from omnihal.runtime.rows import Rows

log = logging.getLogger("omnihal")

_DEFAULT_SAMPLING = Sampling(temperature=0.9, top_k=50)
MIN_FRAMES = 2


class SpeechOptions(SamplingOptions, total=False):
    voice: str | None
    language: str | None
    instructions: str | None
    non_streaming_mode: bool | None
    max_frames: int | None


class SpeechFrontEnd:
    def __init__(self, checkpoint: Checkpoint, random_weights: bool) -> None:
        config = Config.read(checkpoint, "config.json")
        generation = Config.read(checkpoint, "generation_config.json", optional=True)
        self.blueprint = SpeechBlueprint.read(checkpoint)
        tokenizer = load_tokenizer(checkpoint, random_weights)
        if tokenizer is None:
            raise CheckpointError(f"{checkpoint.name} has no vocab.json or tokenizer.json")
        self.layout = PromptLayout(config, self.blueprint.talker, tokenizer)
        if not self.layout.voices:
            raise CheckpointError("config.json names no voice in talker_config.spk_id")
        self._takes_instructions = config.string("tts_model_size", "") != "0b6"
        self._warned = False
        samplers = (
            read_sampler(generation, "do_sample", "", _DEFAULT_SAMPLING),
            read_sampler(generation, "subtalker_dosample", "subtalker_", _DEFAULT_SAMPLING),
        )
        self._defaults = SamplingDefaults(samplers, generation.number("repetition_penalty", 1.05))
        # The checkpoint's count includes a last token that is never voiced.
        self._max_frames = generation.integer("max_new_tokens", 2048, low=2) - 1

    def request(self, text: str, options: SpeechOptions, max_context: int, streamed: bool) -> Request:
        checks.known_options(options, SpeechOptions)
        voice, language = options.get("voice"), options.get("language")
        text_first, max_frames = options.get("non_streaming_mode"), options.get("max_frames")
        text, instructions = checks.text("text", text).strip(), self._instructions(options)
        if not text:
            raise InvalidRequest("the text is empty")
        check_characters("the text", len(text) + len(instructions), max_context)
        layout, talker = self.layout, self.blueprint.talker
        rows, cues = layout.rows(
            text,
            next(iter(layout.voices)) if voice is None else checks.choice("voice", voice, layout.voices),
            "auto" if language is None else checks.choice("language", language, layout.languages),
            instructions,
            text_first is None or checks.flag("non_streaming_mode", text_first),
        )
        check_tokens(
            "the text with its prompt", len(rows) + len(cues) - 1, max_context, self.blueprint.max_context
        )
        if max(rows[:, 0].max(), cues.max()) >= talker.text_vocabulary:
            raise CheckpointError("the checkpoint's tokenizer gives ids that its text embedding lacks")
        frames = self._max_frames if max_frames is None else checks.integer("max_frames", max_frames, 1)
        request = Request(
            Rows.causal(rows),
            frames,
            stop_ids=frozenset([talker.stop_id]),
            min_outputs=frames if ignores_eos(options) else MIN_FRAMES,
            cues=cues,
            decode=True,
            streamed=streamed,
        )
        return self._defaults.apply(request, options)

    def _instructions(self, options: SpeechOptions) -> str:
        given = options.get("instructions")
        instructions = "" if given is None else checks.text("instructions", given).strip()
        if instructions and not self._takes_instructions:
            if not self._warned:
                log.warning("instructions are left out: the 0.6B CustomVoice model does not take any")
            self._warned = True
            return ""
        return instructions
