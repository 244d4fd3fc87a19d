import asyncio
import socket
from contextlib import closing

import pytest

_NO_TRACING = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false", "NO_PROXY": "127.0.0.1"}


@pytest.fixture(autouse=True)
def only_our_server(monkeypatch):
    """No framework reports on its run, or can look up any other host."""
    for name, value in _NO_TRACING.items():
        monkeypatch.setenv(name, value)
    look_up, others = socket.getaddrinfo, []

    def local(host, *more, **named):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            others.append(host)
            raise socket.gaierror(f"{host} is not the server under test")
        return look_up(host, *more, **named)

    monkeypatch.setattr(socket, "getaddrinfo", local)
    yield
    assert not others


@pytest.fixture(scope="session")
def complete():
    """On one event loop, since the frameworks keep their connections from run to run."""
    with closing(asyncio.new_event_loop()) as loop:
        yield loop.run_until_complete
