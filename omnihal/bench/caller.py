"""Sends one request to an OpenAI-compatible server, and notes when each piece of the reply came."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

import httpx

from omnihal.bench import replies
from omnihal.bench.clients import Clients
from omnihal.bench.figures import Trace

SAMPLE_RATE = 24_000  # Of OpenAI's pcm.
CHAT_TOKENS = 128
_TIMER_GRAIN = 0.001  # An event loop rounds a sleep up to this.


@dataclass(frozen=True)
class Caller:
    clients: Clients
    model: str
    speech: bool
    voice: str | None
    extra: Mapping[str, Any]
    timeout: float

    async def call(self, text: str, start: float, due: float) -> Trace:
        """`start` is the run's, by `time.perf_counter`. The request is built now, and sent when it is due."""
        with self.clients.borrow() as client:
            return await self._call(client, text, start, due)

    async def _call(self, client: httpx.AsyncClient, text: str, start: float, due: float) -> Trace:
        path, body = "audio/speech" if self.speech else "chat/completions", self._body(text)
        request = client.build_request("POST", path, json=body)
        while (early := start + due - time.perf_counter()) > 0:
            await asyncio.sleep(early - _TIMER_GRAIN)
        outputs: list[tuple[float, float]] = []
        status = None

        async def exchange() -> str | None:
            nonlocal status
            async with aclosing(await client.send(request, stream=True)) as response:
                status = response.status_code
                if not response.is_success:
                    return f"{status}: {replies.error_message(await replies.whole_body(response))}"
                rate = body.get("sample_rate", SAMPLE_RATE)
                amounts = replies.audio_seconds(response, rate) if self.speech else replies.tokens(response)
                async for amount in amounts:
                    outputs.append((time.perf_counter() - start, amount))
            return None if outputs else "the reply was empty"

        try:
            problem = await asyncio.wait_for(exchange(), self.timeout)
        except asyncio.TimeoutError:
            problem = f"not finished after {self.timeout:g} s"
        except replies.BadReply as error:
            problem = str(error)
        except (httpx.HTTPError, OSError) as error:
            problem = describe(error)
        except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
            problem = f"the reply is malformed ({type(error).__name__})"
        return Trace(due, tuple(outputs), time.perf_counter() - start, status, problem)

    def _body(self, text: str) -> dict[str, Any]:
        own: dict[str, Any]
        if self.speech:
            # Some servers stream only for `stream`, and some send events unless `stream_format` says not to.
            own = {"input": text, "voice": self.voice, "response_format": "pcm", "stream_format": "audio"}
        else:
            own = {
                "messages": [{"role": "user", "content": f"{text} Write a long, friendly letter about it."}],
                "max_tokens": None if "max_completion_tokens" in self.extra else CHAT_TOKENS,
                "stream_options": {"include_usage": True},
            }
        merged = {"model": self.model, "stream": True, **own, **self.extra}
        return {name: value for name, value in merged.items() if value is not None}


def describe(error: BaseException) -> str:
    """httpx says the same for a refused connection as for a full table of open files; the cause does not."""
    cause = error
    while deeper := cause.__cause__ or cause.__context__:
        cause = deeper
    return f"{type(error).__name__}: {cause if isinstance(cause, OSError) else error}"
