"""`omnihal serve`."""

import gc
import importlib.util
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Annotated, Any

from typer import Argument, Option

from omnihal.cli.flags import LoadFlags
from omnihal.cli.peer_flags import PeerFlags
from omnihal.server.flags import ServerFlags
from omnihal.server.options import ServerOptions

_EXTRA = ("fastapi", "uvicorn", "websockets", "python_multipart", "prometheus_client", "httpx")


def serve(
    model: Annotated[
        list[str], Argument(metavar="MODEL...", help="Checkpoints' folders, or Hugging Face ids.")
    ],
    server: ServerFlags,
    load: LoadFlags,
    peers: PeerFlags,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    access_log: Annotated[bool, Option(help="Print a line for each request to standard output.")] = True,
) -> None:
    """Serve one or more models over OpenAI's API. It also takes the usual flags of `vllm serve`."""
    options, settings = replace(server.options(), access_log=access_log), peers.applied(load.settings())
    with _stopping_at_once():
        _serve(model, settings, options, host, port)


@contextmanager
def _stopping_at_once() -> Iterator[None]:
    """Until the server takes the signals over, nothing has started that needs ending."""
    numbers = (signal.SIGINT, signal.SIGTERM)
    before = [signal.signal(number, lambda *_: os._exit(0)) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Collections would take a fifth of the time that importing torch takes."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def check_server_extra() -> None:
    from omnihal.runtime.errors import InvalidRequest

    if missing := [name for name in _EXTRA if importlib.util.find_spec(name) is None]:
        raise InvalidRequest(f"the server needs {missing[0]}; run: pip install 'omnihal[serve]'")


def _serve(models: list[str], settings: dict[str, Any], options: ServerOptions, host: str, port: int) -> None:
    check_server_extra()

    with _collector_paused():
        from omnihal.runtime.settings import Settings
        from omnihal.server import heap, hosting
        from omnihal.server.listings import make_listings
        from omnihal.server.server import Server

    heap.bound_free_memory()
    parsed = Settings.parse(**settings)
    listings = None
    if parsed.launched:  # Only rank 0 goes on to listen.
        listings = make_listings(models, parsed, options)
        listings[0].plan.lead()
    with hosting.listen(host, port) as listener:
        hosting.host(Server(listings or make_listings(models, parsed, options), options), listener)
