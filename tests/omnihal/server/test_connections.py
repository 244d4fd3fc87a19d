"""uvicorn as the server configures it, with short limits, around an application that has no model."""

import asyncio
import socket
import threading
from contextlib import suppress
from types import SimpleNamespace

import pytest

pytest.importorskip("fastapi")

import httpx
import uvicorn
from fastapi import FastAPI, Request, Response, WebSocket
from websockets.exceptions import ConnectionClosedError
from websockets.sync.client import connect

from omnihal.server import connections
from omnihal.server.budget import Budget
from omnihal.server.gate import MAX_HEAD_BYTES
from tests.servers import wait_until

LIMIT = 0.5
app, budget = FastAPI(), Budget()


@app.post("/echo")
async def echo(request: Request, after: float = 0):
    await asyncio.sleep(after)
    return Response(await request.body())


@app.get("/large")
async def large():
    return Response(bytes(2**25))


@app.websocket("/socket")
async def late(websocket: WebSocket):
    await websocket.accept()
    await asyncio.sleep(2 * LIMIT)
    await websocket.send_text("late")


@app.websocket("/lengths")
async def lengths(websocket: WebSocket):
    await websocket.accept()
    async for message in websocket.iter_text():
        await websocket.send_text(str(len(message)))


@pytest.fixture(scope="module")
def server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, config = listener.getsockname()[1], connections.configure(app, listener, LIMIT, budget)
        config.timeout_keep_alive = LIMIT
        host = uvicorn.Server(config)
        thread = threading.Thread(target=host.run, args=([listener],))
        thread.start()
        try:
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http:
                yield SimpleNamespace(port=port, http=http, config=config, state=host.server_state)
        finally:
            host.should_exit = True
            thread.join()


def test_a_request_that_offers_http_2_keeps_its_body(server):
    offer = {
        "Connection": "Upgrade, HTTP2-Settings",
        "Upgrade": "h2c",
        "HTTP2-Settings": "",
    }  # As Java's does.
    assert server.http.post("/echo", content=b"words", headers=offer).content == b"words"


@pytest.mark.parametrize("answered", [False, True])
def test_headers_that_never_end_lose_their_connection(server, answered):
    with socket.create_connection(("127.0.0.1", server.port), timeout=10) as link, suppress(ConnectionError):
        if answered:
            link.sendall(b"POST /echo HTTP/1.1\r\nHost: here\r\n\r\n")
            assert link.recv(4096).startswith(b"HTTP/1.1 200")
        link.sendall(b"POST /echo HTTP/1.1\r\n")
        assert link.recv(4096) == b""


def test_a_slow_reply_and_a_socket_outlast_that_limit(server):
    with connect(f"ws://127.0.0.1:{server.port}/socket", proxy=None) as client:
        assert server.http.post(f"/echo?after={2 * LIMIT}", content=b"late").text == client.recv(10) == "late"


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="only Linux has the option")
def test_a_reply_that_nobody_reads_is_let_go(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=10) as link:
        link.sendall(b"GET /large HTTP/1.1\r\nHost: here\r\n\r\n")
        assert link.recv(12) == b"HTTP/1.1 200"
        wait_until(lambda: not server.state.connections, 20)


def test_a_sockets_reader_has_as_long_as_any_other(server):
    assert server.config.ws_ping_timeout == LIMIT


@pytest.mark.parametrize(
    "sent", [b"Hello there\r\n\r\n", b"GET /" + b"a" * (2 * MAX_HEAD_BYTES - 4)], ids=len
)
def test_what_is_not_http_or_has_no_end_is_refused(server, sent):
    with socket.create_connection(("127.0.0.1", server.port), timeout=10) as link:
        link.sendall(sent)
        assert link.makefile("rb").read().startswith(b"HTTP/1.1 400")


@pytest.mark.parametrize("flood", ["pings", "fragments"])
def test_a_socket_holds_little_below_the_application(server, monkeypatch, flood):
    monkeypatch.setattr(connections, "MAX_BACKLOG_BYTES", 2000)
    monkeypatch.setattr(connections, "MAX_FRAGMENTS", 10)
    with connect(f"ws://127.0.0.1:{server.port}/lengths", proxy=None) as client:
        assert "Sec-WebSocket-Extensions" not in client.response.headers  # No message is compressed.
        for _ in range(5):
            client.send("a" * 1000)
            assert client.recv(10) == "1000"
        with pytest.raises(ConnectionClosedError):
            for index in range(30 if flood == "pings" else 0):
                client.ping(b"%100d" % index)
            client.send(["a"] * 30 if flood == "fragments" else "a")
            client.recv(10)
    wait_until(lambda: not budget.total, 10)


def test_a_client_that_is_still_sending_reads_why_its_socket_closes(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=10) as link:
        link.sendall(
            b"GET /lengths HTTP/1.1\r\nHost: here\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
            b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
        )
        assert link.recv(4096).startswith(b"HTTP/1.1 101")
        link.sendall(b"\x81\xff" + (connections.MAX_MESSAGE_BYTES + 1).to_bytes(8, "big") + bytes(2**23))
        closing = link.recv(4096)
    assert (closing[0], int.from_bytes(closing[2:4], "big")) == (0x88, 1009)
