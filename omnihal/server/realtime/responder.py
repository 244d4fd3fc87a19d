"""The responses that a session has under way."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fastapi import WebSocketDisconnect

from omnihal.server.errors import ApiError
from omnihal.server.realtime.response import Interruption, Response

MAX_RESPONSES = 256
RESPONSES_AT_ONCE = 4
"""Pipecat asks for every sentence as it gets it, and plays them in order. The rest wait in that order."""


@dataclass
class _Active:
    response: Response
    making: asyncio.Task[ApiError | None]
    ending: asyncio.Task[None]
    """Waits for `making`, however that ends, and sends the last events."""
    interruption: Interruption = "client_cancelled"


class Responder:
    def __init__(self, on_end: Callable[[], Awaitable[None]]) -> None:
        self._on_end = on_end
        self._active: dict[str, _Active] = {}
        self._turns = asyncio.Semaphore(RESPONSES_AT_ONCE)

    @property
    def responses(self) -> list[Response]:
        return [active.response for active in self._active.values()]

    @property
    def in_band(self) -> Response | None:
        """The one that adds to the conversation."""
        return next((response for response in self.responses if response.asked.conversation_id), None)

    def check_room(self, in_band: bool) -> None:
        if in_band and self.in_band:
            message = 'the conversation has a response under way; wait for it, or set conversation to "none"'
            raise ApiError(400, message, code="conversation_already_has_active_response")
        if len(self._active) >= MAX_RESPONSES:
            raise ApiError(429, f"{MAX_RESPONSES} responses are under way; wait for some", code="queue_full")

    async def start(self, response: Response) -> None:
        """It is under way from the call on, since a detected turn and the client may each ask for one."""

        async def make() -> ApiError | None:
            await asyncio.wait([opening])
            return await response.run(self._turns)

        opening, making = asyncio.create_task(response.open()), asyncio.create_task(make())
        ending = asyncio.create_task(self._end(response, [opening, making]))
        self._active[response.id] = _Active(response, making, ending)
        await opening

    async def cancel(self, why: Interruption, id: str | None = None) -> bool:
        """With no id, the conversation's. False if there is none. It returns once the response is done."""
        active = self._active.get(id or (self.in_band.id if self.in_band else ""))
        if active:
            active.interruption = why
            active.making.cancel()
            await active.ending  # A client that interrupts may ask for the next response at once.
        return active is not None

    def close(self) -> None:
        for active in self._active.values():
            active.ending.cancel()
            active.making.cancel()

    async def _end(self, response: Response, tasks: list[asyncio.Task[Any]]) -> None:
        await asyncio.wait(tasks)
        active = self._active[response.id]
        with suppress(WebSocketDisconnect):
            if active.making.cancelled():
                await response.close(active.interruption, None)
            else:
                await response.close(None, active.making.result())
            del self._active[response.id]
            await self._on_end()
