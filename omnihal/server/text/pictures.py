"""A chat whose reply is a picture."""

from collections.abc import Iterator, Sequence
from functools import partial

from pydantic import ValidationError

from omnihal.image.results import Picture, PictureChunk
from omnihal.server.errors import ApiError, as_api_error
from omnihal.server.image.drawing import Drawing, Tokens
from omnihal.server.image.fields import NESTS, SYNONYMS, ImageFields
from omnihal.server.job import Run
from omnihal.server.service import Service
from omnihal.server.text.fields import TextBody
from omnihal.server.text.messages import Turn
from omnihal.server.text.reply import Choice, Json, Usage
from omnihal.server.unsupported import REQUEST, refuse_unsupported

_OF_TEXT = ("stop", "json_schema", "regex", "logprobs", "logprob_token_ids", "ignore_eos")
_SHARED = {"n", "seed", "temperature", "top_p", "top_k", "repetition_penalty"}


def refuse_image_fields(service: Service, body: TextBody) -> None:
    """For a chat whose reply is text."""
    for name in (*ImageFields.model_fields, *SYNONYMS, *NESTS):
        if (body.model_extra or {}).get(name):
            way_out = 'set modalities to ["image"]' if service.kind == "image" else "leave it out"
            raise ApiError(400, f"{name} is for drawing; {way_out}", param=name)


def picture_choices(service: Service, body: TextBody, turns: Sequence[Turn]) -> list[Choice]:
    if [turn.role for turn in turns] != ["user"]:
        message = (
            "a picture is drawn from one user message alone; put in it the prompt, and any image to edit"
        )
        raise ApiError(400, message, param="messages")
    fields = _fields(body)
    drawing = Drawing(service, fields, turns[0].content, turns[0].photos)

    def shown(picture: Picture) -> list[Json]:
        return [{"type": "image_url", "image_url": {"url": drawing.url(picture.image)}}]

    def entries(chunks: Iterator[PictureChunk], tokens: Tokens, usage: Usage) -> Iterator[Json]:
        going = {"logprobs": None, "finish_reason": None}
        if body.stream:
            yield going | {"delta": {}}  # The response begins, however long its wait in the queue.
        for chunk in chunks:
            if body.stream and chunk.thought:
                yield going | {"delta": {"reasoning_content": chunk.thought}}
            if not (picture := chunk.picture):
                continue
            usage.prompt_tokens, usage.completion_tokens = tokens.prompt, tokens.thought + tokens.picture
            ended = going | {"finish_reason": "stop", "seed": picture.seed}
            if body.stream:
                yield going | {"delta": {"content": shown(picture)}}
                yield ended | {"delta": {}}
            else:
                said = {"content": shown(picture), "reasoning_content": picture.thought, "refusal": None}
                yield ended | {"message": {"role": "assistant"} | said}

    def choice(index: int, run: Run, usage: Usage) -> Iterator[Json]:
        return entries(drawing.chunks(index, run), drawing.tokens[index], usage)

    return [partial(choice, index) for index in range(fields.n)]


def _fields(body: TextBody) -> ImageFields:
    extra = body.model_extra or {}
    refuse_unsupported(extra, {name: each for name, each in REQUEST.items() if name not in NESTS})
    asked = [name for name in _OF_TEXT if getattr(body, name)]
    asked += ["response_format"] if body.response_format and body.response_format.type != "text" else []
    if asked:
        raise ApiError(400, f"{asked[0]} is for a reply of text; leave it out", param=asked[0])
    try:
        fields = ImageFields.model_validate(extra | body.model_dump(include=_SHARED))
    except ValidationError as error:
        raise as_api_error(error) from None
    for name in ("max_completion_tokens", "max_tokens"):
        if fields.think and getattr(body, name):
            raise ApiError(400, f"{name} cannot bound the thought before a picture; leave it out", param=name)
    if fields.previews:
        raise ApiError(400, "a chat has no previews; use /v1/images/generations", param="partial_images")
    return fields
