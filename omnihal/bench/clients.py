"""HTTP clients with a connection each, for a load with any number of requests in flight."""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager

import httpx

_KEPT_SECONDS = 2  # Less than servers keep an idle connection.


class Clients:
    """One client's pool goes through all its connections for each request, and under load keeps none open."""

    def __init__(self, root: httpx.URL, api_key: str | None) -> None:
        self._root, self._headers = root, {"authorization": f"Bearer {api_key}"} if api_key else None
        self._tls = ssl.create_default_context()
        self._made: list[httpx.AsyncClient] = []
        self._idle: list[httpx.AsyncClient] = []

    @contextmanager
    def borrow(self) -> Iterator[httpx.AsyncClient]:
        """It never waits for an earlier request, which would close the loop."""
        client = self._idle.pop() if self._idle else self._make()
        try:
            yield client
        finally:
            self._idle.append(client)

    async def aclose(self) -> None:
        for client in self._made:
            await client.aclose()

    def _make(self) -> httpx.AsyncClient:
        client = httpx.AsyncClient(
            base_url=self._root,
            headers=self._headers,
            limits=httpx.Limits(keepalive_expiry=_KEPT_SECONDS),
            timeout=None,
            verify=self._tls,
            trust_env=False,  # A proxy would be timed with the server.
        )
        self._made.append(client)
        return client
