"""omnihal's side. It makes the public calls, and watches what they send to the engine."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import omnihal
from ci.compare.cases import Case
from ci.compare.side import PHOTO_TOKEN, Run, Side
from omnihal.runtime.tokens import Tokens
from omnihal.runtime.worker.client import Client

_LIKELIEST = 5
_ROOM = {"image": {"max_context": 8192, "kv_tokens": 12288}}


@contextmanager
def open_model(side: Side) -> Iterator[Run]:
    config = json.loads((Path(side.checkpoint) / "config.json").read_text(encoding="utf-8-sig"))
    settings = _ROOM.get(side.family, {"kv_tokens": 2048})
    with omnihal.load(
        side.checkpoint, device=side.device, simulate=side.simulate, dtype=side.dtype, max_batch=4, **settings
    ) as model:
        calls: dict[str, Callable[..., dict[str, Any]]] = {
            "speak": partial(_speak, config),
            "generate": _generate,
            "image": _draw,
        }
        yield lambda case: calls[case.call](model, case) | {"fallbacks": "; ".join(model.stats().fallbacks)}


def _watching() -> Any:
    return mock.patch.object(Client, "submit", autospec=True, side_effect=Client.submit)


def _speak(config: dict[str, Any], model: omnihal.Model, case: Case) -> dict[str, Any]:
    with _watching() as submit:
        speech = model.speak(case.prompt, **case.options, logprobs=_LIKELIEST)
    request = submit.call_args.args[1]
    marks = [config[f"tts_{name}_token_id"] for name in ("pad", "bos", "eos")]
    ids = np.concatenate([request.prompt.inputs[:, 0], request.streamed_text[:, 0]])
    end = list(request.stop_ids) if speech.finish_reason == "stop" else []
    result = {
        "prompt_ids": ids[~np.isin(ids, marks)],
        "choices": [*speech.codes.flat, *end],
        "audio": speech.audio,
        "sample_rate": speech.sample_rate,
        **_likeliest(speech.logprobs),
    }
    if request.prompt.vectors:
        (result["speaker"],) = request.prompt.vectors.values()
    if request.primer is not None:
        result["clip_codes"] = request.primer
    return result


def _generate(model: omnihal.Model, case: Case) -> dict[str, Any]:
    with _watching() as submit:
        reply = model.generate(case.prompt, **case.options, logprobs=_LIKELIEST)
    return {
        "prompt_ids": _ids(submit.call_args.args[1].prompt),
        "choices": reply.token_ids,
        "text": reply.text,
        **_likeliest(reply.logprobs),
    }


def _draw(model: omnihal.Model, case: Case) -> dict[str, Any]:
    with _watching() as submit:
        picture = model.image(case.prompt, **case.options)
    return {"prompt_ids": _ids(submit.call_args.args[1].prefixes[0]), "pixels": picture.pixels}


def _ids(tokens: Tokens) -> Any:
    return np.where(tokens.is_token, tokens.inputs[:, 0], PHOTO_TOKEN)


def _likeliest(logprobs: Sequence[omnihal.Logprobs] | None) -> dict[str, Any]:
    assert logprobs is not None
    return {
        "likeliest": [list(entry.top) for entry in logprobs],
        "logprobs": [list(entry.top.values()) for entry in logprobs],
    }


if __name__ == "__main__":
    Side.load(sys.argv[1]).run_cases(open_model)
