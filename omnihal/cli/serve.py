"""`omnihal serve`."""

import importlib.util
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option

from omnihal.cli.flags import LoadFlags, ModelArgument
from omnihal.cli.image import ImageFlags
from omnihal.server.options import ServerOptions

_EXTRA = ("fastapi", "uvicorn", "websockets", "python_multipart", "prometheus_client", "httpx")


@dataclass(frozen=True)
class ServerFlags:
    api_key: Annotated[
        str | None, Option(envvar="OMNIHAL_API_KEY", help="The key that clients must send.")
    ] = None
    served_model_name: Annotated[str | None, Option(help="The model's name in requests.")] = None
    max_queued_requests: Annotated[
        int, Option(min=0, max=4096, help="Requests that may wait; more get 429.")
    ] = ServerOptions.max_queued_requests
    allowed_local_media_path: Annotated[
        Path | None, Option(exists=True, file_okay=False, help="A folder whose files requests may name.")
    ] = None
    allowed_media_domain: Annotated[
        list[str] | None, Option(help="A host whose URLs requests may name. Repeatable.")
    ] = None
    voice_alias: Annotated[
        list[str] | None, Option(help="Another name for a voice, as in alloy=ryan. Repeatable.")
    ] = None
    voice_list: Annotated[str, Option(help="How voices are listed: objects or names.")] = "objects"
    steps: Annotated[int | None, Option(help="Of an image request that gives none.")] = None
    cfg_scale: Annotated[float | None, Option(help="Of an image request that gives none.")] = None
    size: Annotated[str | None, Option(metavar="WxH", help="Of an image request that gives none.")] = None

    def options(self) -> ServerOptions:
        key, folder = self.api_key, self.allowed_local_media_path
        if key is not None and not (key and all("!" <= character <= "~" for character in key)):
            raise BadParameter("it must be printable ASCII, with no space", param_hint="--api-key")
        if self.voice_list not in ("objects", "names"):
            raise BadParameter("choose from: objects, names", param_hint="--voice-list")
        if any("/" in domain or "*" in domain for domain in self.allowed_media_domain or ()):
            raise BadParameter("write a whole host name, or name:port", param_hint="--allowed-media-domain")
        pairs = [[name.strip() for name in alias.split("=", 1)] for alias in self.voice_alias or ()]
        if not all(len(pair) == 2 and all(pair) for pair in pairs):
            raise BadParameter("write it as NAME=VOICE, as in alloy=ryan", param_hint="--voice-alias")
        drawing = ImageFlags(size=self.size, steps=self.steps, cfg_scale=self.cfg_scale).options()
        return ServerOptions(
            api_key=key,
            served_model_name=self.served_model_name,
            max_queued_requests=self.max_queued_requests,
            allowed_local_media_path=folder.resolve() if folder else None,
            allowed_media_domain=tuple(domain.lower() for domain in self.allowed_media_domain or ()),
            voice_aliases={name.lower(): voice for name, voice in pairs},
            voice_list="names" if self.voice_list == "names" else "objects",
            image_defaults={name: value for name, value in drawing.items() if value is not None},
        )


@dataclass(frozen=True)
class PeerFlags:
    """What people type for other servers."""

    enforce_eager: Annotated[bool, Option("--enforce-eager", help="As --no-graphs.")] = False
    tensor_parallel_size: Annotated[int | None, Option(help="As --tensor-parallel.")] = None
    cfg_parallel_size: Annotated[int | None, Option(help="As --cfg-parallel.")] = None
    lora_path: Annotated[str | None, Option(help="As --lora.")] = None
    enable_sleep_mode: Annotated[bool, Option("--enable-sleep-mode", help="It is always on.")] = False
    max_model_len: Annotated[int | None, Option(help="As --max-context.")] = None
    max_num_seqs: Annotated[int | None, Option(help="As --max-batch.")] = None
    gpu_memory_utilization: Annotated[float | None, Option(help="As --memory-fraction.")] = None

    def applied(self, settings: dict[str, Any]) -> dict[str, Any]:
        changes: dict[str, Any] = {"graphs": False} if self.enforce_eager else {}
        for flag, name, value in (
            ("--tensor-parallel-size", "tensor_parallel", self.tensor_parallel_size),
            ("--cfg-parallel-size", "cfg_parallel", self.cfg_parallel_size),
            ("--lora-path", "lora", self.lora_path),
            ("--max-model-len", "max_context", self.max_model_len),
            ("--max-num-seqs", "max_batch", self.max_num_seqs),
            ("--gpu-memory-utilization", "memory_fraction", self.gpu_memory_utilization),
        ):
            if value is None:
                continue
            if settings.get(name) not in (None, value):
                own = f"--{name.replace('_', '-')} {settings[name]}"
                raise BadParameter(f"{value} conflicts with {own}; give one of them", param_hint=flag)
            changes[name] = value
        return settings | changes


def serve(
    model: ModelArgument,
    server: ServerFlags,
    load: LoadFlags,
    peers: PeerFlags,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
) -> None:
    """Serve a model over OpenAI's API."""
    options, settings = server.options(), peers.applied(load.settings())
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


def _serve(model: str, settings: dict[str, Any], options: ServerOptions, host: str, port: int) -> None:
    from omnihal.runtime.errors import InvalidRequest

    if missing := [name for name in _EXTRA if importlib.util.find_spec(name) is None]:
        raise InvalidRequest(f"the server needs {missing[0]}; run: pip install 'omnihal[serve]'")

    from omnihal.plan import Plan
    from omnihal.runtime.settings import Settings
    from omnihal.server import heap, hosting
    from omnihal.server.service import Service

    heap.bound_free_memory()
    with hosting.listen(host, port) as listener:
        hosting.host(Service(Plan.make(model, Settings.parse(**settings)), options), listener)
