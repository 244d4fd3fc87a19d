"""A request's photos, as bytes: the library would take a string for a path on this machine."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from starlette.datastructures import UploadFile

from omnihal.models.sensenova import SharedPhoto
from omnihal.server.budget import MIB
from omnihal.server.errors import ApiError, blaming
from omnihal.server.job import Run
from omnihal.server.media import load_media
from omnihal.server.options import ServerOptions

MAX_PHOTO_BYTES = 50 * MIB
MAX_TOTAL_BYTES = 128 * MIB

Sources = Mapping[str, str | UploadFile]
"""By the field that holds each, in order."""

_decoders = threading.Semaphore(2)  # A small file may hold a gigabyte of pixels.


class Photos:
    """The choices of a request share it, so that each photo is fetched and decoded once. It blocks."""

    def __init__(self, sources: Sources, options: ServerOptions) -> None:
        self.sources, self._options = sources, options
        self._files: dict[str, SharedPhoto] = {}
        self._size = 0

    @contextmanager
    def opened(self, run: Run) -> Iterator[Mapping[str, SharedPhoto]]:
        """Decode the files within the block, which few requests are let into at once."""
        if not self.sources:
            yield {}
            return
        for param, source in self.sources.items():
            if param not in self._files:
                self._load(param, source, run)
        names = {f"image {number}": param for number, param in enumerate(self.sources, 1)}
        with _decoders, blaming(names | {"image": names["image 1"]}):
            run.cancellation.check()
            yield self._files

    def _load(self, param: str, source: str | UploadFile, run: Run) -> None:
        data = load_media(source, self._options, run, param=param, max_bytes=MAX_PHOTO_BYTES)
        self._files[param] = SharedPhoto(data)
        self._size += len(data)
        if self._size > MAX_TOTAL_BYTES:
            message = f"the images are over {MAX_TOTAL_BYTES // MIB} MiB together; send fewer, or smaller"
            raise ApiError(413, message, param=param, code="too_large")
