"""The requests to a text model."""

import json
import re
from functools import partial
from random import Random

from tests.stress.soak.answers import Answer, Part, logprobs, words
from tests.stress.soak.prose import prose, seed, size
from tests.stress.soak.wire import Ask, Json, Wire, require

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_SAMPLINGS: list[Json] = [
    {"temperature": 0},
    {"temperature": 0, "repetition_penalty": 1.3},
    {"temperature": 0, "frequency_penalty": 0.5, "logit_bias": {"7": 2}},
    {"temperature": 0.7},
    {"temperature": 1, "top_k": 20, "top_p": 0.9},
]


def _sampling(rng: Random) -> Json:
    return rng.choice(_SAMPLINGS) | {"seed": seed(rng)}


def _bounded(rng: Random) -> Json:
    return _sampling(rng) | {"max_tokens": size(rng, 12, 160), "ignore_eos": True}


def _messages(rng: Random) -> list[Json]:
    """Many begin alike, for the prefix cache."""
    system = [{"role": "system", "content": prose(Random(seed(rng)), 80, 80)}] * rng.randrange(2)
    return [*system, {"role": "user", "content": prose(rng, 10, 160)}]


async def reply(wire: Wire, path: str, body: Json, stream: bool) -> Answer:
    """Each choice's text, and its logprobs if it has any."""
    if stream:
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        *chunks, done = await wire.events(path, json=body | streaming)
        require(not done, "the stream has no [DONE]")
    else:
        chunks = [await wire.json("POST", path, json=body)]
    entries, usage = [entry for chunk in chunks for entry in chunk["choices"]], chunks[-1]["usage"]
    length = usage["completion_tokens"] if body.get("ignore_eos") else "any"
    parts: list[Part] = []
    for index in sorted({entry["index"] for entry in entries}):
        own = [entry for entry in entries if entry["index"] == index]
        require(own[-1]["finish_reason"], "a choice has no finish_reason")
        text = "".join(e.get("text") or e.get("message", e.get("delta", {})).get("content", "") for e in own)
        if "regex" in body:
            require(re.fullmatch(body["regex"], text), f"{text!r} breaks its regex")
        if "json_schema" in body:
            require(set(json.loads(text)) == {*body["json_schema"]["required"]}, f"{text} breaks its schema")
        parts.append(words(text, f"a choice, of {usage['prompt_tokens']} tokens in and {length} out"))
        if values := [value for entry in own for value in _logprobs(entry["logprobs"] or {})]:
            parts.append(logprobs(values))
    return parts


def _logprobs(table: Json) -> list[float]:
    chosen = [each["logprob"] for each in table.get("content", ())] + table.get("token_logprobs", [])
    return [value for value in chosen if value is not None]


async def chat(wire: Wire, rng: Random, stream: bool) -> Answer:
    body = _bounded(rng) | {"messages": _messages(rng), "n": rng.choice([1, 1, 3])}
    return await reply(wire, CHAT, body, stream)


async def chat_with_logprobs(wire: Wire, rng: Random) -> Answer:
    asked = {"messages": _messages(rng), "logprobs": True, "top_logprobs": rng.choice([0, 3, 20])}
    return await reply(wire, CHAT, _bounded(rng) | asked, rng.random() < 0.5)


async def completion(wire: Wire, rng: Random, stream: bool) -> Answer:
    ids = rng.choices(range(3, 250), k=size(rng, 2, 300))
    prompt = rng.choice([prose(rng, 10, 280), ids, [prose(rng, 10, 60), prose(rng, 10, 200)]])
    return await reply(wire, COMPLETIONS, _bounded(rng) | {"prompt": prompt}, stream)


async def scoring(wire: Wire, rng: Random) -> Answer:
    asked = {"prompt": prose(rng, 30, 280), "echo": True, "logprobs": 2, "max_tokens": rng.choice([0, 20])}
    return await reply(wire, COMPLETIONS, _bounded(rng) | asked, rng.random() < 0.5)


async def stopping(wire: Wire, rng: Random) -> Answer:
    asked = {"messages": _messages(rng), "stop": list("eqZ"), "ignore_eos": False, "logprobs": True}
    return await reply(wire, CHAT, _bounded(rng) | asked, rng.random() < 0.5)


async def constrained(wire: Wire, rng: Random) -> Answer:
    fields = {"name": {"type": "string", "pattern": f"^[a-z]{{{rng.randint(8, 30)}}}$"}}
    fields[f"open{rng.randrange(100)}"] = {"type": "boolean"}
    schema = {"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False}
    regex = f"[a-z]{{{rng.randint(8, 40)}}}-[0-9]{{{rng.randint(1, 9)}}}"
    choices: list[Json] = [{"json_schema": schema}, {"regex": regex}]
    asked = rng.choice(choices) | {"messages": _messages(rng), "max_tokens": 160, "logprobs": True}
    return await reply(wire, CHAT, _sampling(rng) | asked, rng.random() < 0.5)


async def mistake(wire: Wire, rng: Random) -> Answer:
    good = {"messages": _messages(rng), "stream": rng.random() < 0.5}
    mistakes: list[tuple[int, str, Json]] = [
        (400, CHAT, {"content": b'{"messages": [', "headers": {"content-type": "application/json"}}),
        (400, CHAT, {"json": good | {"temperature": -1}}),
        (400, CHAT, {"json": good | {"regex": "("}}),
        (400, CHAT, {"json": good | {"tools": [{"type": "function"}]}}),
        (404, CHAT, {"json": good | {"model": "another"}}),
        (400, COMPLETIONS, {"json": {"prompt": ["Fine.", prose(rng, 40_000, 40_000)]}}),
        (400, COMPLETIONS, {"json": {"prompt": [5, 2**30]}}),
        (400, "/v1/audio/speech", {"json": {"input": "Hello."}}),
    ]
    status, path, request = rng.choice(mistakes)
    return await wire.refusal(status, "POST", path, **request)


REQUESTS: dict[str, Ask] = {
    "chat": partial(chat, stream=False),
    "streamed chat": partial(chat, stream=True),
    "chat with logprobs": chat_with_logprobs,
    "completion": partial(completion, stream=False),
    "streamed completion": partial(completion, stream=True),
    "scoring": scoring,
    "stop strings": stopping,
    "constraint": constrained,
    "mistake": mistake,
}
