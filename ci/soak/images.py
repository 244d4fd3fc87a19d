"""The requests to an image model."""

import io
from base64 import b64decode, b64encode
from functools import partial
from random import Random

from PIL import Image

from ci.soak import text
from ci.soak.answers import Answer, Part, picture, words
from ci.soak.prose import prose, seed, size
from ci.soak.text import CHAT
from ci.soak.wire import Ask, Json, Wire, require

GENERATIONS, EDITS = "/v1/images/generations", "/v1/images/edits"


def _photo(draw: Random) -> bytes:
    colours, file = Image.frombytes("RGB", (4, 4), draw.randbytes(48)), io.BytesIO()
    width = size(draw, 48, 320)
    colours.resize((width, round(width * draw.uniform(0.6, 1.5)))).save(file, draw.choice(["png", "jpeg"]))
    return file.getvalue()


def _url(photo: bytes) -> str:
    return f"data:image/png;base64,{b64encode(photo).decode()}"


def _message(prompt: str, photos: list[bytes]) -> Json:
    shown: list[Json] = [{"type": "image_url", "image_url": {"url": _url(photo)}} for photo in photos]
    return {"role": "user", "content": [*shown, {"type": "text", "text": prompt}]}


def _fields(draw: Random) -> Json:
    return {
        "size": f"{32 * size(draw, 1, 10)}x{32 * size(draw, 1, 10)}",
        "steps": draw.randint(2, 5),
        "cfg_scale": draw.choice([1, 4]),
        "seed": seed(draw),
    }


def _picture(encoded: str) -> Part:
    return picture(b64decode(encoded.rpartition(",")[2]))


async def _pictures(wire: Wire, path: str, stream: bool, **request: object) -> Answer:
    if stream:
        events = await wire.events(path, **request)
        require(events[-1]["type"].endswith(".completed"), "the stream ends before its picture")
        entries = sorted((each for each in events if "b64_json" in each), key=lambda each: each["index"])
    else:
        entries = (await wire.json("POST", path, **request))["data"]
    thoughts = [words(each["thought"], "a thought") for each in entries if each.get("thought") is not None]
    return [*(_picture(each.get("b64_json") or each["url"]) for each in entries), *thoughts]


async def drawing(wire: Wire, draw: Random, stream: bool) -> Answer:
    body = _fields(draw) | {"prompt": prose(draw, 10, 120), "n": draw.choice([1, 1, 2]), "stream": stream}
    body |= {"partial_images": 2, "progress": True} if stream else {}
    return await _pictures(wire, GENERATIONS, stream, json=body)


async def other_format(wire: Wire, draw: Random) -> Answer:
    coding = {"output_format": draw.choice(["jpeg", "webp"]), "response_format": "url"}
    return await _pictures(
        wire, GENERATIONS, False, json=_fields(draw) | coding | {"prompt": prose(draw, 10, 120)}
    )


async def thought(wire: Wire, draw: Random) -> Answer:
    body: Json = _fields(draw) | {
        "prompt": prose(draw, 10, 120),
        "think": True,
        "stream": draw.random() < 0.5,
    }
    return await _pictures(wire, GENERATIONS, body["stream"], json=body)


async def uploaded_edit(wire: Wire, draw: Random) -> Answer:
    stream, files = draw.random() < 0.5, [("image[]", _photo(draw)) for _ in range(draw.choice([1, 1, 2]))]
    form = _fields(draw) | {"prompt": prose(draw, 10, 60), "stream": stream}
    return await _pictures(wire, EDITS, stream, data=form, files=files)


async def edit(wire: Wire, draw: Random) -> Answer:
    asked = {"prompt": prose(draw, 10, 60), "images": [{"image_url": _url(_photo(draw))}]}
    body = _fields(draw) | asked | {"img_cfg_scale": draw.choice([1, 2])}
    return await _pictures(wire, EDITS, False, json=body)


async def drawing_in_chat(wire: Wire, draw: Random) -> Answer:
    message = _message(prose(draw, 10, 60), [_photo(draw)] * draw.randrange(2))
    body = _fields(draw) | {"messages": [message], "modalities": ["image"]}
    if draw.random() < 0.5:
        said = (await wire.json("POST", CHAT, json=body))["choices"][0]["message"]
    else:
        *_, last, _, _ = await wire.events(CHAT, json=body | {"stream": True})
        said = last["choices"][0]["delta"]
    return [_picture(said["content"][0]["image_url"]["url"])]


async def photo_chat(wire: Wire, draw: Random) -> Answer:
    message = _message(prose(draw, 10, 100), [_photo(draw) for _ in range(draw.randint(1, 3))])
    body = {"messages": [message], "max_tokens": size(draw, 12, 160), "ignore_eos": True, "logprobs": True}
    return await text.reply(wire, CHAT, body | {"temperature": 0}, draw.random() < 0.5)


async def long_chat(wire: Wire, draw: Random) -> Answer:
    """Its choices outgrow what a picture leaves of the pool."""
    body = {"messages": [_message(prose(draw, 100, 200), [])], "n": 3, "max_tokens": 600, "ignore_eos": True}
    return await text.reply(wire, CHAT, body | {"temperature": 0.7, "seed": seed(draw)}, draw.random() < 0.5)


async def mistake(wire: Wire, draw: Random) -> Answer:
    good = _fields(draw) | {"prompt": prose(draw, 10, 60), "stream": draw.random() < 0.5}
    mistakes: list[tuple[str, Json]] = [
        (GENERATIONS, {"json": good | {"size": "100x100"}}),
        (GENERATIONS, {"json": good | {"size": "4096x4096"}}),
        (GENERATIONS, {"json": good | {"negative_prompt": "Fog."}}),
        (EDITS, {"json": good}),
        (EDITS, {"data": good, "files": {"image": _photo(draw)[:200]}}),
        (CHAT, {"json": {"messages": [_message("What is this?", [draw.randbytes(500)])]}}),
    ]
    path, request = draw.choice(mistakes)
    return await wire.refusal(400, "POST", path, **request)


REQUESTS: dict[str, Ask] = {
    "drawing": partial(drawing, stream=False),
    "streamed drawing": partial(drawing, stream=True),
    "other format": other_format,
    "thought": thought,
    "uploaded edit": uploaded_edit,
    "edit": edit,
    "drawing in a chat": drawing_in_chat,
    "photo chat": photo_chat,
    "long chat": long_chat,
    **{kind: text.REQUESTS[kind] for kind in ("streamed chat", "scoring", "constraint")},
    "mistake": mistake,
}
