"""The requests to a speech model."""

import asyncio
import io
import itertools
import json
import random
import wave
from base64 import b64decode, b64encode
from collections.abc import Callable
from functools import partial
from random import Random

import numpy as np

from tests.stress.soak.answers import Answer, audio_part
from tests.stress.soak.prose import prose, seed, size
from tests.stress.soak.wire import Ask, Json, Refused, Wire, require

SPEECH, VOICES = "/v1/audio/speech", "/v1/audio/voices"
_FORMATS = ("wav", "wav", "pcm", "pcm", "flac", "mp3", "opus", "aac")
_NAMES = itertools.cycle(range(200))  # A hang-up leaves its voice behind, for a later upload to replace.

Voice = Callable[[Random], Json]


def _clip(rng: Random) -> bytes:
    times, file = np.arange(size(rng, 8_000, 40_000)) / 16_000, io.BytesIO()
    chord = sum(np.sin(times * rng.uniform(500, 9000) * (1 + times * rng.random())) for _ in range(4))
    with wave.open(file, "wb") as clip:
        clip.setparams((1, 2, 16_000, 0, "NONE", ""))
        clip.writeframes(np.asarray(chord * 5000, "<i2").tobytes())
    return file.getvalue()


def _cloned(rng: Random) -> Json:
    ways: list[Json] = [{"ref_text": prose(rng, 10, 40)}, {"x_vector_only_mode": True}]
    return rng.choice(ways) | {"ref_audio": f"data:audio/wav;base64,{b64encode(_clip(rng)).decode()}"}


def _fields(rng: Random, voice: Voice) -> Json:
    format = rng.choice(_FORMATS)
    # Below 48 kHz these two lack the bits for random weights' noise, and put in noise of their own.
    rates = [48_000] if format in ("opus", "aac") else [24_000, 24_000, 16_000, 48_000]
    return voice(rng) | {
        "max_frames": size(rng, 3, 40),
        "ignore_eos": True,
        "seed": seed(rng),
        "temperature": rng.choice([0, 0.9]),
        "non_streaming_mode": rng.random() < 0.5,
        "response_format": format,
        "sample_rate": rng.choice(rates),
        "speed": rng.choice([1, 1, 1, round(rng.uniform(0.7, 2), 2)]),
    }


async def _speak(wire: Wire, body: Json) -> Answer:
    if body.get("stream_format") == "sse":
        *deltas, done = await wire.events(SPEECH, json=body)
        require(done["type"] == "speech.audio.done", "the stream has no speech.audio.done")
        data = b"".join(b64decode(each["audio"]) for each in deltas)
    else:
        headers, data = await wire.send("POST", SPEECH, json=body)
        if "x-finish-reason" not in headers:
            ending = await wire.json("GET", f"{SPEECH}/{headers['x-request-id']}")
            require(ending["finish_reason"] in ("stop", "length"), f"a whole stream ended with {ending}")
    return [audio_part(data, body["response_format"], counted=body["ignore_eos"])]


async def clip(voice: Voice, delivery: Json, wire: Wire, rng: Random) -> Answer:
    return await _speak(wire, _fields(rng, voice) | delivery | {"input": prose(rng, 10, 200)})


async def long_text(voice: Voice, wire: Wire, rng: Random) -> Answer:
    """It has several parts, and the model ends each."""
    asked = {"input": prose(rng, 350, 800), "ignore_eos": False, "max_frames": 300, "temperature": 0.9}
    coding = {"response_format": "wav", "stream_format": rng.choice([None, "audio", "sse"])}
    return await _speak(wire, _fields(rng, voice) | asked | coding)


async def batch(voice: Voice, wire: Wire, rng: Random) -> Answer:
    shared, items = _fields(rng, voice), [{"input": prose(rng, 10, 100)} for _ in range(2)]
    reply = await wire.json("POST", f"{SPEECH}/batch", json=shared | {"items": [*items, {"input": " "}]})
    statuses = [each["status"] for each in reply["results"]]
    require(statuses == ["success", "success", "error"], f"the items ended with {statuses}")
    return [
        audio_part(b64decode(each["audio_data"]), shared["response_format"]) for each in reply["results"][:2]
    ]


async def live_text(voice: Voice, wire: Wire, rng: Random) -> Answer:
    """Its text is cut differently each time, which must not change the audio."""
    fields, parts = _fields(rng, voice), []
    async with wire.websocket(f"{SPEECH}/stream") as connection:
        await connection.send(json.dumps({"type": "session.config", **fields}))
        await wire.receive(connection)
        for text in [prose(rng, 10, 120) for _ in range(rng.randint(1, 2))]:
            while text:
                cut = random.randint(1, 30)
                await connection.send(json.dumps({"type": "input.text", "text": text[:cut]}))
                await asyncio.sleep(random.choices([0, 0.05, 2.5], [30, 20, 1])[0])  # 2 s frees its slot.
                text = text[cut:]
            await connection.send(json.dumps({"type": "input.done"}))
            data = b""
            while (message := await wire.receive(connection))["type"] != "session.done":
                data += message.get("data", b"")
            parts.append(audio_part(data, fields["response_format"]))
    return parts


async def realtime(voice: Voice, wire: Wire, rng: Random) -> Answer:
    """Three responses side by side, of which the last is cancelled."""
    audio: dict[str, bytes] = {}
    async with wire.websocket("/v1/realtime") as connection:
        for _ in range(3):
            output = _fields(rng, voice) | {"response_format": "pcm", "sample_rate": 24_000}
            item = {"role": "user", "content": [{"type": "input_text", "text": prose(rng, 10, 100)}]}
            response = {"conversation": "none", "input": [item], "audio": {"output": output}}
            await connection.send(json.dumps({"type": "response.create", "response": response}))
        ended = 0
        while ended < 3:
            try:
                event = await wire.receive(connection)
            except Refused as refused:
                if refused.code == "response_cancel_not_active":  # It had ended already.
                    continue
                raise
            ended += event["type"] == "response.done"
            if event["type"] == "response.created":
                audio[id := event["response"]["id"]] = b""
                if len(audio) == 3:
                    await connection.send(json.dumps({"type": "response.cancel", "response_id": id}))
            elif event["type"] == "response.output_audio.delta":
                audio[event["response_id"]] += b64decode(event["delta"])
    return [audio_part(data, "pcm") for data in list(audio.values())[:2]]


async def saved_voice(wire: Wire, rng: Random) -> Answer:
    name = f"voice {next(_NAMES)}"
    form = {"name": name, "ref_text": prose(rng, 10, 40), "replace": True}
    await wire.send("POST", VOICES, data=form, files={"audio_sample": _clip(rng)})
    listed = [each["name"] for each in (await wire.json("GET", VOICES))["voices"]]
    require(name in listed, "a saved voice is not listed")
    answer = await clip(lambda rng: {"voice": name}, {}, wire, rng)
    await wire.send("DELETE", f"{VOICES}/{name}")
    await wire.refusal(400, "POST", SPEECH, json={"input": "Gone.", "voice": name})
    return answer


async def mistake(voice: Voice, wire: Wire, rng: Random) -> Answer:
    good = _fields(rng, voice) | {"input": prose(rng, 10, 60), "stream": rng.random() < 0.5}
    mistakes: list[tuple[int, str, Json]] = [
        (400, SPEECH, {"json": good | {"input": " "}}),
        (400, SPEECH, {"json": good | {"speed": 9}}),
        (400, SPEECH, {"json": good | {"language": "Elvish"}}),
        (400, SPEECH, {"json": good | _cloned(rng) | {"ref_audio": "data:audio/wav;base64,UklGRg=="}}),
        (413, SPEECH, {"json": good | {"input": "Far too long. " * 100_000}}),
        (400, VOICES, {"data": {"name": "noise"}, "files": {"audio_sample": rng.randbytes(5000)}}),
        (400, "/v1/completions", {"json": {"prompt": "Hello."}}),
    ]
    status, path, request = rng.choice(mistakes)
    return await wire.refusal(status, "POST", path, **request)


async def requests(wire: Wire) -> dict[str, Ask]:
    """A checkpoint has voices built in, clones them, or has them described."""
    names = [each["name"] for each in (await wire.json("GET", VOICES))["voices"]]
    voice: Voice = _cloned
    if names:
        voice = lambda rng: {"voice": rng.choice(names)}  # noqa: E731
    else:
        try:
            await clip(_cloned, {}, wire, Random(0))
        except Refused as refused:
            if "VoiceDesign" not in str(refused):
                raise
            voice = lambda rng: {"instructions": prose(rng, 10, 60)}  # noqa: E731
    return {
        "clip": partial(clip, voice, {}),
        "stream": partial(clip, voice, {"stream": True}),
        "events": partial(clip, voice, {"stream_format": "sse"}),
        "long text": partial(long_text, voice),
        "batch": partial(batch, voice),
        "live text": partial(live_text, voice),
        "realtime": partial(realtime, voice),
        **({"saved voice": saved_voice} if voice is _cloned else {}),
        "mistake": partial(mistake, voice),
    }
