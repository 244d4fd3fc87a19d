"""A request's photos, as bytes: the library would take a string for a path on this machine."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from starlette.datastructures import UploadFile

from omnihal.runtime.cancellation import Cancellation
from omnihal.server.bodies import MIB
from omnihal.server.errors import ApiError
from omnihal.server.media import load_media
from omnihal.server.options import ServerOptions

MAX_PHOTO_BYTES = 50 * MIB
MAX_TOTAL_BYTES = 128 * MIB

Sources = Mapping[str, str | UploadFile]
"""By the field that holds each, in order."""

_decoders = threading.Semaphore(2)  # A small file may hold a gigabyte of pixels.


class Photos:
    """The choices of a request share it, so that each photo is fetched once. It blocks."""

    def __init__(self, sources: Sources, options: ServerOptions) -> None:
        self.sources, self._options = sources, options
        self._files: dict[str, bytes] = {}

    @contextmanager
    def opened(self, cancellation: Cancellation) -> Iterator[Mapping[str, bytes]]:
        """Decode the files within the block, which few requests are let into at once."""
        if not self.sources:
            yield {}
            return
        for param, source in self.sources.items():
            if param not in self._files:
                self._load(param, source, cancellation)
        with _decoders:
            cancellation.check()
            yield self._files

    def _load(self, param: str, source: str | UploadFile, cancellation: Cancellation) -> None:
        self._files[param] = load_media(
            source, self._options, param=param, max_bytes=MAX_PHOTO_BYTES, cancellation=cancellation
        )
        if sum(map(len, self._files.values())) > MAX_TOTAL_BYTES:
            message = f"the images are over {MAX_TOTAL_BYTES // MIB} MiB together; send fewer, or smaller"
            raise ApiError(413, message, param=param, code="too_large")
