"""Runs text requests, and turns the engine's outputs into text."""

from collections.abc import Generator
from contextlib import closing

from omnihal.models.text import Prompt, TextFrontEnd, TextOptions
from omnihal.runtime.cancellation import Cancellation
from omnihal.runtime.client import Client
from omnihal.runtime.messages import Request
from omnihal.text.results import Text, TextChunk


class Writer:
    def __init__(self, front_end: TextFrontEnd, client: Client) -> None:
        self._front_end, self._client = front_end, client

    def write(self, prompt: Prompt, options: TextOptions) -> Text:
        (whole,) = self.stream(prompt, options, streamed=False)
        assert whole.finish_reason is not None
        return Text(whole.text, whole.token_ids, whole.finish_reason, whole.prompt_tokens)

    def stream(
        self, prompt: Prompt, options: TextOptions, streamed: bool, cancellation: Cancellation | None = None
    ) -> Generator[TextChunk, None, None]:
        """Checks its arguments at once, and starts at the first `next`."""
        request = self._front_end.request(prompt, options, self._client.ready.limits.max_context, streamed)
        return self._chunks(request, cancellation)

    def encode(self, text: str) -> list[int]:
        """A prompt with no chat template around it. Special tokens typed in it stay text."""
        return self._front_end.encode(text, self._client.ready.limits.max_context)

    def token_bytes(self, id: int) -> bytes:
        """They may be part of a character. A special token gives its name."""
        return self._front_end.token_bytes(id)

    def _chunks(
        self, request: Request, cancellation: Cancellation | None
    ) -> Generator[TextChunk, None, None]:
        detokenizer = self._front_end.detokenizer()
        with closing(self._client.stream(request, cancellation)) as outputs:
            for output in outputs:
                ids, reason = output.ids[:, 0].tolist(), output.finish_reason
                text = detokenizer.add(ids[:-1] if reason == "stop" else ids, bool(reason))
                yield TextChunk(text, ids, reason, len(request.prompt))
