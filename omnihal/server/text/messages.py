"""A chat's messages, as the turns that the library takes."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from omnihal.models.sensenova.prompts import PLACEHOLDER
from omnihal.server.errors import ApiError
from omnihal.server.schema import Items
from omnihal.server.text.fields import Fields
from omnihal.server.unsupported import MESSAGE, UNSUPPORTED, refuse_unsupported


@dataclass(frozen=True)
class Turn:
    role: str
    content: str
    photos: dict[str, str]
    """URLs, by the field that holds each."""

    def message(self, files: Mapping[str, object]) -> dict[str, object]:
        images = {"images": [files[param] for param in self.photos]} if self.photos else {}
        return {"role": self.role, "content": self.content, **images}


class ImageUrl(Fields):
    url: str


class Part(Fields):
    type: str
    text: str | None = None
    image_url: ImageUrl | str | None = None


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Items[Part] | None = None

    def turn(self, where: str, sees: bool) -> Turn:
        refuse_unsupported(self.model_extra, MESSAGE, f"{where}.")
        role = "system" if self.role == "developer" else self.role
        if self.content is None and role != "assistant":
            raise ApiError(400, f"{where} has no content", param=f"{where}.content")
        if not isinstance(self.content, list):
            return Turn(role, self.content or "", {})
        texts: list[str | None] = []  # None stands for an image.
        photos = {}
        for index, part in enumerate(self.content):
            param = f"{where}.content[{index}]"
            if sees and part.type == "image_url":
                photos[param] = _url(part, role, param)
                texts.append(None)
            else:
                texts.append(_text(part, sees, param))
        return Turn(role, _joined(texts), photos)


def _joined(texts: list[str | None]) -> str:
    """Images are left for the model to place as it was trained, unless text stands between them."""
    places = [index for index, text in enumerate(texts) if text is None]
    apart = bool(places) and places[-1] - places[0] >= len(places)
    if apart and not any(PLACEHOLDER in text for text in texts if text):
        texts = [PLACEHOLDER if text is None else text for text in texts]
    return "\n".join(text for text in texts if text is not None)


def _url(part: Part, role: str, where: str) -> str:
    if role != "user":
        raise ApiError(400, f"{where} is an image, which only a user's message may hold", param=where)
    if part.image_url is None:
        raise ApiError(400, f"{where} has no image_url", param=f"{where}.image_url")
    return part.image_url if isinstance(part.image_url, str) else part.image_url.url


def _text(part: Part, sees: bool, where: str) -> str:
    if part.type != "text":
        read = "text and image_url" if sees else "text"
        message = f"{where} is of type {reprlib.repr(part.type)}, and this model reads only {read}"
        raise ApiError(400, message, param=where, code=UNSUPPORTED)
    if part.text is None:
        raise ApiError(400, f"{where} has no text", param=f"{where}.text")
    return part.text
