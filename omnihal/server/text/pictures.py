"""A chat whose reply is a picture."""

from collections.abc import Sequence

from pydantic import ValidationError

from omnihal.image.results import PictureChunk
from omnihal.server.errors import ApiError, as_api_error
from omnihal.server.image.drawing import Drawing, check_drawings
from omnihal.server.image.fields import NESTS, SYNONYMS, ImageFields
from omnihal.server.job import Job
from omnihal.server.service import Service
from omnihal.server.text.chat_fields import ChatFields
from omnihal.server.text.fields import ADJUSTMENTS, TextBody
from omnihal.server.text.messages import Turn
from omnihal.server.text.reply import Choice, Choices, Json
from omnihal.server.unsupported import REQUEST, refuse_unsupported

_OF_TEXT = (
    *("stop", "stop_token_ids", "ignore_eos", "min_tokens", *ADJUSTMENTS),
    *(
        "logprobs",
        "prompt_logprobs",
        "logprob_token_ids",
        "return_token_ids",
        "routed_experts",
        "kept_tokens",
    ),
)
_SHARED = {"think", "n", "seed", "temperature", "top_p", "top_k", "min_p", "repetition_penalty"}


def refuse_image_fields(service: Service, body: TextBody) -> None:
    """For a chat whose reply is text."""
    for name in (*ImageFields.model_fields, *SYNONYMS, *NESTS):
        if (body.model_extra or {}).get(name):
            way_out = 'set modalities to ["image"]' if "image" in service.kinds else "leave it out"
            raise ApiError(400, f"{name} is for drawing; {way_out}", param=name)


def picture_choices(service: Service, body: TextBody, turns: Sequence[Turn]) -> Choices:
    if [turn.role for turn in turns] != ["user"]:
        message = (
            "a picture is drawn from one user message alone; put in it the prompt, and any image to edit"
        )
        raise ApiError(400, message, param="messages")
    fields, painter = _fields(body), service.painter

    async def check(job: Job) -> list[_Picture]:
        drawings = await check_drawings(
            job, painter, service.options, fields, turns[0].content, turns[0].photos
        )
        return [_Picture(drawing, bool(body.stream)) for drawing in drawings]

    return Choices(fields.n, check, are_slow=True)


class _Picture(Choice[PictureChunk]):
    def __init__(self, drawing: Drawing, streamed: bool) -> None:
        super().__init__(drawing.chunks)
        self._drawing, self._streamed = drawing, streamed

    def note(self, chunk: PictureChunk, job: Job) -> bool:
        self._drawing.note(chunk, job)
        tokens = self._drawing.tokens
        self.prompt_tokens, self.completion_tokens = tokens.prompt, tokens.thought + tokens.picture
        return chunk.picture is not None

    def entries(self, chunk: PictureChunk) -> list[Json]:
        going = {"logprobs": None, "finish_reason": None}
        thinks = self._streamed and chunk.thought
        entries: list[Json] = [going | {"delta": {"reasoning_content": chunk.thought}}] if thinks else []
        if not (picture := chunk.picture):
            return entries
        shown = [{"type": "image_url", "image_url": {"url": self._drawing.url(picture.image)}}]
        ended = going | {"finish_reason": "stop", "seed": picture.seed}
        if self._streamed:
            return [*entries, going | {"delta": {"content": shown}}, ended | {"delta": {}}]
        said = {"content": shown, "reasoning_content": picture.thought, "refusal": None}
        return [ended | {"message": {"role": "assistant"} | said}]


def _fields(body: TextBody) -> ImageFields:
    extra = body.model_extra or {}
    refuse_unsupported(extra, {name: each for name, each in REQUEST.items() if name not in NESTS})
    refuse_unsupported({name: getattr(body, name) for name in ChatFields.model_fields}, REQUEST)
    asked = [name for name in _OF_TEXT if getattr(body, name)]
    asked += [constraint.field] if (constraint := body.constraint()) else []
    asked += ["skip_special_tokens"] if body.skip_special_tokens is False else []
    if asked:
        raise ApiError(400, f"{asked[0]} is for a reply of text; leave it out", param=asked[0])
    try:
        fields = ImageFields.model_validate(extra | body.model_dump(include=_SHARED))
    except ValidationError as error:
        raise as_api_error(error) from None
    for name in ("max_completion_tokens", "max_tokens", "n_predict"):
        if fields.think and (getattr(body, name) or 0) > 0:
            raise ApiError(400, f"{name} cannot bound the thought before a picture; leave it out", param=name)
    if fields.previews:
        raise ApiError(400, "a chat has no previews; use /v1/images/generations", param="partial_images")
    return fields
