"""The server's options as users write them, for `omnihal serve` and for a cluster. It imports no torch."""

import json
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

from omnihal.image.size import parse_size
from omnihal.server.options import ServerOptions

_KEY_VARIABLE = "OMNIHAL_API_KEY"


@dataclass(frozen=True)
class RequestFlags:
    """What a request may name. `omnihal batch` takes these too."""

    served_model_name: Annotated[
        list[str] | None, Option(help="A name for the model in requests. Replies give the first.")
    ] = None
    allowed_local_media_path: Annotated[
        Path | None, Option(exists=True, file_okay=False, help="A folder whose files requests may name.")
    ] = None
    allowed_media_domain: Annotated[
        list[str] | None, Option(help="A host whose URLs requests may name. Repeatable.")
    ] = None

    def options(self) -> ServerOptions:
        folder = self.allowed_local_media_path
        if any("/" in domain or "*" in domain for domain in self.allowed_media_domain or ()):
            raise BadParameter("write a whole host name, or name:port", param_hint="--allowed-media-domain")
        return ServerOptions(
            model_names=tuple(dict.fromkeys(filter(None, self.served_model_name or ()))),
            allowed_local_media_path=folder.resolve() if folder else None,
            allowed_media_domain=tuple(domain.lower() for domain in self.allowed_media_domain or ()),
        )


@dataclass(frozen=True)
class ServerFlags(RequestFlags):
    api_key: Annotated[str | None, Option(envvar=_KEY_VARIABLE, help="The key that clients must send.")] = (
        None
    )
    model_settings: Annotated[
        str | None, Option(metavar="JSON", help='One model\'s own, as in {"MODEL": {"dtype": "float32"}}.')
    ] = None
    allowed_origins: Annotated[
        list[str] | None, Option(help="Sites whose pages may call the server, or '*'. It may be a JSON list.")
    ] = None
    max_queued_requests: Annotated[
        int, Option(min=0, max=4096, help="Requests that may wait; more get 429.")
    ] = ServerOptions.max_queued_requests
    voice_alias: Annotated[
        list[str] | None, Option(help="Another name for a voice, as in alloy=ryan. Repeatable.")
    ] = None
    voice_list: Annotated[str, Option(help="How voices are listed: objects or names.")] = "objects"
    steps: Annotated[int | None, Option(help="Of an image request that gives none.")] = None
    cfg_scale: Annotated[float | None, Option(help="Of an image request that gives none.")] = None
    size: Annotated[str | None, Option(metavar="WxH", help="Of an image request that gives none.")] = None

    def options(self) -> ServerOptions:
        # Typer takes an empty variable for one that is not set, which would leave the server open.
        key = os.environ.get(_KEY_VARIABLE) if self.api_key is None else self.api_key
        if key is not None and not (key and all("!" <= character <= "~" for character in key)):
            raise BadParameter(
                f"it, or {_KEY_VARIABLE}, must be printable ASCII with no space, and not empty",
                param_hint="--api-key",
            )
        if self.voice_list not in ("objects", "names"):
            raise BadParameter("choose from: objects, names", param_hint="--voice-list")
        pairs = [[name.strip() for name in alias.split("=", 1)] for alias in self.voice_alias or ()]
        if not all(len(pair) == 2 and all(pair) for pair in pairs):
            raise BadParameter("write it as NAME=VOICE, as in alloy=ryan", param_hint="--voice-alias")
        size = None if self.size is None else parse_size(self.size)
        if self.size is not None and size is None:
            raise BadParameter("write it as WIDTHxHEIGHT, such as 2048x2048", param_hint="--size")
        drawing = {"size": size, "steps": self.steps, "cfg_scale": self.cfg_scale}
        return replace(
            super().options(),
            api_key=key,
            model_settings=self.model_settings,
            allowed_origins=tuple(each for given in self.allowed_origins or () for each in _origins(given)),
            max_queued_requests=self.max_queued_requests,
            voice_aliases={name.lower(): voice for name, voice in pairs},
            voice_list="names" if self.voice_list == "names" else "objects",
            image_defaults={name: value for name, value in drawing.items() if value is not None},
        )


def _origins(given: str) -> list[str]:
    """As browsers write them: in lower case, with no path and no default port."""
    try:
        listed = json.loads(given) if given.lstrip().startswith("[") else [given]
    except ValueError:
        listed = [given]
    origins = [str(each).strip().lower().removesuffix("/") for each in listed]
    if not all(re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[\w.:\[\]-]+", each, re.ASCII) for each in origins):
        message = "write it as https://example.com, as '*', or as a JSON list of those"
        raise BadParameter(message, param_hint="--allowed-origins")
    return [re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", each) for each in origins]
