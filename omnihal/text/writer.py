"""Runs text requests, and turns the engine's outputs into text."""

from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import replace

import numpy as np

from omnihal.models.text import Prompt, TextFrontEnd, TextOptions
from omnihal.models.text.detokenizer import Detokenizer
from omnihal.models.text.stop_strings import StopStrings, read_stops
from omnihal.runtime.cancellation import Cancellation
from omnihal.runtime.client import Client
from omnihal.runtime.messages import Output, Request
from omnihal.text.results import Text, TextChunk
from omnihal.text.stripping import StrippingStopStrings


class Writer:
    def __init__(self, front_end: TextFrontEnd, client: Client) -> None:
        self._front_end, self._client = front_end, client

    def write(self, prompt: Prompt, options: TextOptions) -> Text:
        (whole,) = self.stream(prompt, options, streamed=False)
        return Text(**vars(whole))

    def stream(
        self, prompt: Prompt, options: TextOptions, streamed: bool, cancellation: Cancellation | None = None
    ) -> Generator[TextChunk, None, None]:
        """Checks its arguments at once, and starts at the first `next`. One chunk, unless `streamed`."""
        self._client.check_awake()
        request = self._front_end.request(prompt, options, self._client.ready.limits.max_context, streamed)
        stops = read_stops(options.get("stop"))
        if stops:  # They are found here, so each token must come as it is drawn.
            request = replace(request, streamed=True)
        # After token ids, or under a constraint, spaces at the ends are the reply's own.
        verbatim = not isinstance(prompt[0], str | Mapping) or request.grammar is not None
        strips = self._front_end.strips_replies and not verbatim
        ending = StrippingStopStrings(stops) if strips else StopStrings(stops)
        return self._chunks(request, self._front_end.detokenizer(verbatim), ending, streamed, cancellation)

    def encode(self, text: str) -> list[int]:
        """A prompt with no chat template around it. Special tokens typed in it stay text."""
        return self._front_end.encode(text, self._client.ready.limits.max_context)

    def token_bytes(self, id: int) -> bytes:
        """They may be part of a character. A special token gives its name."""
        return self._front_end.token_bytes(id)

    def _chunks(
        self,
        request: Request,
        detokenizer: Detokenizer,
        stops: StopStrings,
        streamed: bool,
        cancellation: Cancellation | None,
    ) -> Generator[TextChunk, None, None]:
        parts, pieces = [], []
        with closing(self._client.stream(request, cancellation)) as outputs:
            for output in outputs:
                ids, last = output.ids[:, 0].tolist(), output.finish_reason is not None
                text = detokenizer.add(ids[:-1] if ids[-1] in request.stop_ids else ids, last)
                pieces.append(stops.add(text, last))
                parts.append(replace(output, finish_reason="stop") if stops.matched else output)
                if last or stops.matched:
                    break
                if streamed:
                    yield _chunk(request, parts.pop(), pieces.pop())
        # The engine is told to stop before the caller, who may be slow, gets the last chunk.
        yield _chunk(request, Output.join(parts), "".join(pieces))


def _chunk(request: Request, output: Output, text: str) -> TextChunk:
    of_prompt, states = output.prompt_readings, output.readings.hidden_states
    if of_prompt.hidden_states is not None and states is not None:
        states = np.concatenate([of_prompt.hidden_states, states])
    scores = None
    if of_prompt.logprobs is not None:
        tokens = request.prompt.is_token
        scores = [x if token else None for x, token in zip([None, *of_prompt.logprobs], tokens, strict=True)]
    return TextChunk(
        text,
        output.ids[:, 0].tolist(),
        output.finish_reason,
        len(request.prompt),
        output.readings.logprobs,
        scores,
        states,
    )
