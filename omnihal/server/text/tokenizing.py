"""`POST /tokenize` and `/detokenize`, in vLLM's shape."""

from typing import Any

from fastapi import APIRouter, Request, Response

from omnihal.runtime.worker.pools import offload
from omnihal.server.bodies import MAX_JSON_BYTES, body_limit
from omnihal.server.errors import ApiError, blaming
from omnihal.server.job import Job
from omnihal.server.json_input import JsonRoute
from omnihal.server.responses import compact_json, whole_response
from omnihal.server.schema import Items, without_nulls
from omnihal.server.server import Served
from omnihal.server.text.chat_fields import CHAT_SYNONYMS, ChatFields
from omnihal.server.text.fields import Fields
from omnihal.server.text.messages import Messages, read_turns, with_photos
from omnihal.server.text.tokens import token_name
from omnihal.server.unsupported import UNSUPPORTED, refuse_unsupported

router = APIRouter(route_class=JsonRoute)


class TokenizeBody(ChatFields):
    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class DetokenizeBody(Fields):
    model: str | None = None
    tokens: Items[int]


@router.post("/tokenize")
@body_limit(MAX_JSON_BYTES)
async def tokenize(body: TokenizeBody, request: Request, server: Served) -> Response:
    service = server.find("text", body.model)
    refuse_unsupported(
        body.model_extra, dict.fromkeys(("chat_template", "documents", "mm_processor_kwargs"), ())
    )
    options: Any = without_nulls(body.chat_options())
    if (body.prompt is None) == (body.messages is None) or (body.prompt is not None and options):
        raise ApiError(400, "give either prompt, or messages and the fields of a chat", param="prompt")
    if body.messages and body.add_special_tokens:
        message = "add_special_tokens is for a prompt; a chat's template adds its own"
        raise ApiError(400, message, param="add_special_tokens", code=UNSUPPORTED)
    turns, writer = read_turns(service, body.messages or []), service.writer
    context = service.ready.limits.max_context

    def written(messages: Any) -> bytes:
        if body.prompt is None:
            ids = writer.tokenize(messages, options)
        else:
            ids = writer.tokenize_text(body.prompt, start=body.add_special_tokens is not False)
        names = [token_name(writer.token_bytes(id)) for id in ids] if body.return_token_strs else None
        return compact_json(
            {"count": len(ids), "max_model_len": context, "tokens": ids, "token_strs": names}
        ).encode()

    async def work(job: Job) -> bytes:
        with blaming(CHAT_SYNONYMS | ({"prompt": "messages"} if turns else {})):
            async with with_photos(turns, service, job) as messages:
                return await offload(
                    "photos" if any(turn.photos for turn in turns) else "inputs", written, messages
                )

    return whole_response([await service.run(work, request.receive)], "application/json")


@router.post("/detokenize")
async def detokenize(body: DetokenizeBody, request: Request, server: Served) -> Response:
    service = server.find("text", body.model)
    writer = service.writer

    async def work(job: Job) -> bytes:
        with blaming({"prompt": "tokens", "ids": "tokens"}):
            return await offload(
                "outputs", lambda: compact_json({"prompt": writer.detokenize(body.tokens)}).encode()
            )

    return whole_response([await service.run(work, request.receive)], "application/json")
