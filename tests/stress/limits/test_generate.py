"""Inputs to `generate`."""

from functools import reduce
from typing import Any

import numpy as np
import pytest

import omnihal
from tests.stress.limits.caps import MIB, case, refused
from tests.stress.limits.files import text_checkpoint

pytestmark = pytest.mark.limits


def _schema(schema: object) -> dict[str, Any]:
    return {"json_schema": schema}


def _nested(levels: int, keys: str) -> dict[str, Any]:
    return _schema(
        reduce(lambda inner, _: dict.fromkeys(keys.split(), inner), range(levels), dict[str, Any]())
    )


def _references(count: int, loop: bool = False) -> dict[str, Any]:
    links = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(count)}
    return _schema(
        {"$ref": "#/$defs/0", "$defs": links | {str(count): {"$ref": "#/$defs/0"} if loop else {}}}
    )


def _numbered(keyword: str, count: int) -> dict[str, Any]:
    return _schema({keyword: {f"p{n}": {} for n in range(count)}})


_TURN = {"role": "user", "content": "Hi"}
_CROSSED = {"allOf": [{"type": "string", "pattern": f"a{n}"} for n in range(3000)]}


CASES = [
    case("100 million characters", "too many for a context", lambda: {"prompt": "a" * 10**8}),
    case("A million digits, which are tokenised", "tokens", lambda: {"prompt": "1" * 10**6}),
    case("A million spaces", "tokens", lambda: {"prompt": " " * 10**6 + "a"}),
    case("100,000 typed special tokens", "context", lambda: {"prompt": "<|im_end|>" * 10**5}),
    case("100 million token ids", "context of 32768", lambda: {"prompt": np.ones(10**8, "u1")}),
    case("10,001 messages", "most is 10000", lambda: {"prompt": [_TURN] * 10_001}),
    case("max_tokens of 5,000 digits", "max_tokens must", lambda: {"max_tokens": 10**5000}),
    case("65 stop strings", "at most 64", lambda: {"stop": ["a"] * 65}),
    case("A stop of 1,025 characters", "1024", lambda: {"stop": "a" * 1025}),
    case("21 logprobs", "0 to 20", lambda: {"logprobs": 21}),
    case("100 million named ids", "at most 128", lambda: {"logprob_token_ids": np.ones(10**8, "u1")}),
    case("A regex of 32,769 characters", "32768", lambda: {"regex": "a" * 32_769}),
    case("A regex of 1,001 repetitions", "at most 1000", lambda: {"regex": "a?" * 1001}),
    case("A regex of 1,000 nested groups", "nest", lambda: {"regex": "(" * 1000 + "a" + ")" * 1000}),
    case("A schema of 100 MiB", "262144", lambda: _schema(" " * 100 * MIB)),
    case("A dict that spells out to 2^50 values", "262144", lambda: _nested(50, "items not")),
    case("A schema of 65 levels", "64 levels", lambda: _nested(64, "items")),
    case("A schema of 100,000 levels", "64 levels", lambda: _schema("[" * 100_000)),
    case("5,001 properties", "5000", lambda: _numbered("properties", 5001)),
    case("101 patternProperties", "at most 100", lambda: _numbered("patternProperties", 101)),
    case("A chain of 5,000 references", "too many", lambda: _references(5000)),
    case("A loop of references", "cannot be used", lambda: _references(3, loop=True)),
    case("3,000 patterns that must all match", "time or memory", lambda: _schema(_CROSSED)),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = text_checkpoint(tmp_path_factory.mktemp("limits") / "text")
    with omnihal.load(folder, device="cpu", random_weights=True) as model:
        yield model


@pytest.mark.parametrize(("says", "arguments"), CASES)
def test_generate_refuses_and_serves_the_next_request(model, says, arguments):
    def ordinary():
        return model.generate("Hi", max_tokens=3, regex="[a-z]+", temperature=0).token_ids

    before, options = ordinary(), {"prompt": "Hi", "max_tokens": 1} | arguments()
    with refused(says):
        model.generate(**options)
    assert ordinary() == before
