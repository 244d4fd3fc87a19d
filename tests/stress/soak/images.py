"""The requests to an image model."""

import io
from base64 import b64decode, b64encode
from functools import partial
from random import Random

from PIL import Image

from tests.stress.soak import text
from tests.stress.soak.answers import Answer, Part, picture, words
from tests.stress.soak.prose import prose, seed, size
from tests.stress.soak.text import CHAT
from tests.stress.soak.wire import Ask, Json, Wire, require

GENERATIONS, EDITS = "/v1/images/generations", "/v1/images/edits"


def _photo(rng: Random, shape: tuple[int, int] | None = None) -> bytes:
    colours, file = Image.frombytes("RGB", (4, 4), rng.randbytes(48)), io.BytesIO()
    width = size(rng, 48, 320)
    colours.resize(shape or (width, round(width * rng.uniform(0.6, 1.5)))).save(
        file, rng.choice(["png", "jpeg"])
    )
    return file.getvalue()


def _url(photo: bytes) -> str:
    return f"data:image/png;base64,{b64encode(photo).decode()}"


def _message(prompt: str, photos: list[bytes]) -> Json:
    shown: list[Json] = [{"type": "image_url", "image_url": {"url": _url(photo)}} for photo in photos]
    return {"role": "user", "content": [*shown, {"type": "text", "text": prompt}]}


def _fields(rng: Random) -> Json:
    return {
        "size": f"{32 * size(rng, 1, 10)}x{32 * size(rng, 1, 10)}",
        "steps": rng.randint(2, 5),
        "cfg_scale": rng.choice([1, 4]),
        "seed": seed(rng),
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


async def drawing(wire: Wire, rng: Random, stream: bool) -> Answer:
    body = _fields(rng) | {"prompt": prose(rng, 10, 120), "n": rng.choice([1, 1, 2]), "stream": stream}
    body |= {"partial_images": 2, "progress": True} if stream else {}
    return await _pictures(wire, GENERATIONS, stream, json=body)


async def other_format(wire: Wire, rng: Random) -> Answer:
    coding = {"output_format": rng.choice(["jpeg", "webp"]), "response_format": "url"}
    return await _pictures(
        wire, GENERATIONS, False, json=_fields(rng) | coding | {"prompt": prose(rng, 10, 120)}
    )


async def thought(wire: Wire, rng: Random) -> Answer:
    body: Json = _fields(rng) | {
        "prompt": prose(rng, 10, 120),
        "think": True,
        "stream": rng.random() < 0.5,
    }
    return await _pictures(wire, GENERATIONS, body["stream"], json=body)


async def uploaded_edit(wire: Wire, rng: Random) -> Answer:
    stream, files = rng.random() < 0.5, [("image[]", _photo(rng)) for _ in range(rng.choice([1, 1, 2]))]
    form = _fields(rng) | {"prompt": prose(rng, 10, 60), "stream": stream}
    return await _pictures(wire, EDITS, stream, data=form, files=files)


async def edit(wire: Wire, rng: Random) -> Answer:
    asked = {"prompt": prose(rng, 10, 60), "images": [{"image_url": _url(_photo(rng))}]}
    body = _fields(rng) | asked | {"img_cfg_scale": rng.choice([1, 2])}
    return await _pictures(wire, EDITS, False, json=body)


def _any_shape(rng: Random) -> tuple[int, int]:
    """None is larger than the other pictures: a rare new peak stays in the heap, and looks like a leak."""
    wide, high = rng.choice([(w, h) for w in range(1, 49) for h in range(1, 49) if w * h <= 100])
    return 32 * wide, 32 * high


async def new_size(wire: Wire, rng: Random) -> Answer:
    """Sizes seldom repeat, so a library that keeps something for each shape makes the worker grow."""
    asked = {"prompt": prose(rng, 10, 60), "images": [{"image_url": _url(_photo(rng, _any_shape(rng)))}]}
    body = _fields(rng) | asked | {"size": "{}x{}".format(*_any_shape(rng)), "steps": 1}
    return await _pictures(wire, EDITS, False, json=body)


async def drawing_in_chat(wire: Wire, rng: Random) -> Answer:
    message = _message(prose(rng, 10, 60), [_photo(rng)] * rng.randrange(2))
    body = _fields(rng) | {"messages": [message], "modalities": ["image"]}
    if rng.random() < 0.5:
        said = (await wire.json("POST", CHAT, json=body))["choices"][0]["message"]
    else:
        *_, last, _, _ = await wire.events(CHAT, json=body | {"stream": True})
        said = last["choices"][0]["delta"]
    return [_picture(said["content"][0]["image_url"]["url"])]


async def photo_chat(wire: Wire, rng: Random) -> Answer:
    message = _message(prose(rng, 10, 100), [_photo(rng) for _ in range(rng.randint(1, 3))])
    body = {"messages": [message], "max_tokens": size(rng, 12, 160), "ignore_eos": True, "logprobs": True}
    return await text.reply(wire, CHAT, body | {"temperature": 0}, rng.random() < 0.5)


async def long_chat(wire: Wire, rng: Random) -> Answer:
    """Its choices outgrow what a picture leaves of the pool."""
    body = {"messages": [_message(prose(rng, 100, 200), [])], "n": 3, "max_tokens": 600, "ignore_eos": True}
    return await text.reply(wire, CHAT, body | {"temperature": 0.7, "seed": seed(rng)}, rng.random() < 0.5)


async def mistake(wire: Wire, rng: Random) -> Answer:
    good = _fields(rng) | {"prompt": prose(rng, 10, 60), "stream": rng.random() < 0.5}
    mistakes: list[tuple[str, Json]] = [
        (GENERATIONS, {"json": good | {"size": "100x100"}}),
        (GENERATIONS, {"json": good | {"size": "4096x4096"}}),
        (GENERATIONS, {"json": good | {"negative_prompt": "Fog."}}),
        (EDITS, {"json": good}),
        (EDITS, {"data": good, "files": {"image": _photo(rng)[:200]}}),
        (CHAT, {"json": {"messages": [_message("What is this?", [rng.randbytes(500)])]}}),
    ]
    path, request = rng.choice(mistakes)
    return await wire.refusal(400, "POST", path, **request)


REQUESTS: dict[str, Ask] = {
    "drawing": partial(drawing, stream=False),
    "streamed drawing": partial(drawing, stream=True),
    "other format": other_format,
    "thought": thought,
    "uploaded edit": uploaded_edit,
    "edit": edit,
    "new size": new_size,
    "drawing in a chat": drawing_in_chat,
    "photo chat": photo_chat,
    "long chat": long_chat,
    **{kind: text.REQUESTS[kind] for kind in ("streamed chat", "scoring", "constraint")},
    "mistake": mistake,
}
