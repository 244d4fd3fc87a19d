"""What a server was asked for, beside the model's settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal


@dataclass(frozen=True)
class ServerOptions:
    api_key: str | None = field(default=None, repr=False)
    loopback_only: bool = False
    """For a server with no key whose host, and not its user, may have chosen to listen on every address."""
    model_names: tuple[str, ...] = ()
    """The model's names in requests, of which replies give the first. By default, what it was loaded by."""
    model_settings: Mapping[str, Any] | str | None = None
    """Each model's own settings and `served_model_name`, under what it is loaded by. Or their JSON."""
    allowed_origins: tuple[str, ...] = ()
    """The other sites whose pages may call the server. `*` is any."""
    max_queued_requests: int = 256
    """Requests that may wait beyond the `max_batch` that run."""
    allowed_local_media_path: Path | None = None
    """The one folder from which a request may name files."""
    allowed_media_domain: tuple[str, ...] = ()
    """The hosts, in lower case, from which a request may name URLs."""
    voice_aliases: Mapping[str, str] = field(default_factory=dict)
    """From a name that clients send, in lower case, to a voice of the model."""
    voice_list: Literal["objects", "names"] = "objects"
    """The shape of the entries of `GET /v1/audio/voices`."""
    image_defaults: Mapping[str, Any] = field(default_factory=dict)
    """Of `ImageOptions`, for a request that leaves them out."""
    access_log: bool = True
    """Whether `hosting` prints it. Another host has its own."""
    may_sleep: bool = True
    """False for one of several replicas."""
    body_seconds: float = 30
    """How far a body may fall behind the slowest pace, and how long live text may pause."""
    sleep_seconds: float = 20
    """How long in all a request may hold up a sleep by waiting for its client to send text or to read."""
    stall_seconds: float = 300
    """The longest that a stream waits for its reader. A player takes minutes to drain a socket's buffer."""
