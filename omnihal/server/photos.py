"""A request's photos, as bytes: the library would take a string for a path on this machine."""

from collections.abc import Mapping
from contextlib import AbstractContextManager

from omnihal.models.photos import SharedPhoto
from omnihal.server.budget import MIB, Share
from omnihal.server.errors import ApiError, blaming
from omnihal.server.media import load_media
from omnihal.server.options import ServerOptions

MAX_PHOTO_BYTES = 50 * MIB
MAX_TOTAL_BYTES = 128 * MIB

Sources = Mapping[str, str | bytes]
"""By the field that holds each, in order."""


async def load_photos(sources: Sources, options: ServerOptions, share: Share) -> dict[str, SharedPhoto]:
    """The choices of a request share them, so that each is decoded once."""
    photos, size = {}, 0
    for param, source in sources.items():
        data = await load_media(source, options, share, param=param, max_bytes=MAX_PHOTO_BYTES)
        photos[param] = SharedPhoto(data)
        if (size := size + len(data)) > MAX_TOTAL_BYTES:
            message = f"the images are over {MAX_TOTAL_BYTES // MIB} MiB together; send fewer, or smaller"
            raise ApiError(413, message, param=param, code="too_large")
    return photos


def blaming_photos(sources: Sources) -> AbstractContextManager[None]:
    """Within it, the refusal of a photo names the field that held it."""
    names = {f"image {number}": param for number, param in enumerate(sources, 1)}
    return blaming(names and names | {"image": names["image 1"]})
