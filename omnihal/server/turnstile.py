"""Takes a burst of requests a few at a time, so that the streams in progress get their chunks in between."""

import asyncio


class Turnstile:
    """An event loop runs all that is ready before it looks for more, and a request's set-up takes 1 ms."""

    def __init__(self, width: int) -> None:
        self._turns = asyncio.Semaphore(width)

    async def enter(self) -> None:
        """Lets `width` through in a round of the event loop, in their order of arrival."""
        await self._turns.acquire()
        asyncio.get_running_loop().call_soon(self._turns.release)
