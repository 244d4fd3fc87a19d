"""A chat's messages, as the turns that the library takes."""

import reprlib
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from omnihal.models.photos import MOST_IMAGES, PLACEHOLDER
from omnihal.models.protocols import as_writer
from omnihal.models.protocols.text import MOST_MESSAGES
from omnihal.server.errors import ApiError
from omnihal.server.job import Job
from omnihal.server.photos import blaming_photos, load_photos
from omnihal.server.schema import Items
from omnihal.server.service import Service
from omnihal.server.text.fields import Fields
from omnihal.server.unsupported import MESSAGE, UNSUPPORTED, refuse_unsupported


@dataclass(frozen=True)
class Turn:
    role: str
    content: str
    photos: dict[str, str]
    """URLs, by the field that holds each."""
    reasoning: str | None = None
    calls: tuple[Mapping[str, object], ...] = ()
    call_id: str | None = None

    def message(self, files: Mapping[str, object]) -> dict[str, object]:
        images = [files[param] for param in self.photos]
        more = {
            "images": images,
            "reasoning": self.reasoning,
            "tool_calls": self.calls,
            "tool_call_id": self.call_id,
        }
        return {"role": self.role, "content": self.content} | {
            key: each for key, each in more.items() if each
        }


class ImageUrl(Fields):
    url: str


class Part(Fields):
    type: str
    text: str | None = None
    image_url: ImageUrl | str | None = None


class Function(Fields):
    name: str
    arguments: str | dict[str, Any] | None = None


class Call(Fields):
    id: str | None = None
    function: Function


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[Part] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[Call] | None = None
    tool_call_id: str | None = None

    def turn(self, where: str, sees: bool) -> Turn:
        refuse_unsupported(self.model_extra, MESSAGE, f"{where}.")
        role = "system" if self.role == "developer" else self.role
        if self.content is None and role != "assistant":
            raise ApiError(400, f"{where} has no content", param=f"{where}.content")
        calls = tuple({"id": call.id, **dict(call.function)} for call in self.tool_calls or ())
        more = (self.reasoning or self.reasoning_content, calls, self.tool_call_id)
        if not isinstance(self.content, list):
            return Turn(role, self.content or "", {}, *more)
        texts: list[str | None] = []  # None stands for an image.
        photos = {}
        for index, part in enumerate(self.content):
            param = f"{where}.content[{index}]"
            if sees and part.type == "image_url":
                photos[param] = _url(part, role, param)
                texts.append(None)
            else:
                texts.append(_text(part, sees, param))
        return Turn(role, _joined(texts), photos, *more)


Messages = Annotated[Items[Message], Field(min_length=1, max_length=MOST_MESSAGES)]


def read_turns(service: Service, messages: Sequence[Message]) -> list[Turn]:
    sees = as_writer(service.plan.processor).reads_images
    return [message.turn(f"messages[{i}]", sees) for i, message in enumerate(messages)]


@asynccontextmanager
async def with_photos(turns: Sequence[Turn], service: Service, job: Job) -> AsyncIterator[Any]:
    """The library's messages. Within it, a refusal of a photo names the field that holds it."""
    sources = {param: url for turn in turns for param, url in turn.photos.items()}
    if len(sources) > MOST_IMAGES:
        raise ApiError(400, f"a chat may hold at most {MOST_IMAGES} images; send fewer", param="messages")
    photos = await load_photos(sources, service.options, job.share)
    with blaming_photos(sources):
        yield [turn.message(photos) for turn in turns]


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
