"""Requests of a fixed length with random prompts, so that no two share a prefix by chance."""

import random
import string

from omnihal.bench.workload import SPEECH_TOKENS, TEXT_TOKENS
from omnihal.models.protocols import Processor, Writes, as_speaker
from omnihal.models.protocols.speech import SpeechOptions
from omnihal.runtime.errors import InvalidRequest
from omnihal.runtime.messages import Request


class RequestMaker:
    def __init__(self, processor: Processor, prompt_tokens: int | None, max_context: int) -> None:
        self._processor, self._prompt_tokens, self._max_context = processor, prompt_tokens, max_context
        self._random = random.Random(0)

    def __call__(self, outputs: int, streamed: bool = False) -> Request:
        """Text is greedy; speech has the checkpoint's default sampling."""
        processor, context = self._processor, self._max_context
        if isinstance(processor, Writes):
            ids = self._random.choices(range(processor.vocabulary), k=self._prompt_tokens or TEXT_TOKENS)
            request = processor.request(
                ids, {"max_tokens": outputs, "ignore_eos": True, "temperature": 0}, context, streamed
            )
        else:
            processor = as_speaker(processor)
            count = self._prompt_tokens or SPEECH_TOKENS
            digits = "".join(self._random.choices(string.digits, k=count))  # A token each.
            options: SpeechOptions = {"max_frames": outputs, "ignore_eos": True}
            if encoder := processor.clip_encoder:
                options["speaker_embedding"] = [0.1] * encoder.width
            request = processor.request(digits, options, context, streamed)
        if len(request.prompt) + outputs > context:
            raise InvalidRequest(f"the prompt and the steps together pass the context of {context} tokens")
        return request
