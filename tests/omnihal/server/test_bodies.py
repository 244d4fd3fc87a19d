import asyncio
import json

import pytest

pytest.importorskip("fastapi")

from omnihal.server.bodies import VALUE_BYTES, LimitedBody
from omnihal.server.budget import ALWAYS_GRANTED, MAX_HELD_BYTES, MIB, Budget, Share
from omnihal.server.errors import ApiError
from omnihal.server.json_input import MAX_OBJECTS, MAX_VALUES, read_json
from omnihal.server.turnstile import Turnstile


def test_json_is_read_as_clients_write_it():
    value = {"prompt": '{"a": {"b": 1}} é' * MAX_OBJECTS, "seed": 2**64}
    for text in (
        json.dumps(value).encode(),
        json.dumps(value, ensure_ascii=False, indent=2).encode("utf-8-sig"),
    ):
        assert read_json(text) == value


@pytest.mark.parametrize(
    ("text", "status", "limit"),
    [
        (b"[" * 202 + b"]" * 202, 400, "200 deep"),
        (b"9" * 4301, 400, "4300 digits"),
        ("{}".encode("utf-16"), 400, "UTF-8"),
        (b"[" + b"0," * MAX_VALUES + b"0]", 413, "500000 values"),
        (b"[" + b'{ "a": 1},' * MAX_OBJECTS + b"{}]", 413, "30000 objects"),
    ],
    ids=["depth", "digits", "encoding", "values", "objects"],
)
def test_json_past_a_limit_is_refused_with_that_limit(text, status, limit):
    with pytest.raises(ApiError, match=f"^{status}: .*{limit}"):
        read_json(text)


def read(budget, *pieces):
    """The status of a body of which only these pieces come, and what it then holds."""
    share, waiting = Share(budget), list(pieces)

    async def receive():
        return {"body": waiting.pop(0), "more_body": True} if waiting else await asyncio.sleep(5, {})

    async def main():
        body = LimitedBody({"headers": []}, receive, 0.1, share, Turnstile(1))
        try:
            while (await body()).get("more_body"):
                pass
        except ApiError as error:
            return error.status_code, share.size
        return 200, share.size

    return asyncio.run(main())


def test_a_body_that_stops_is_timed_out_however_quickly_it_began():
    assert read(Budget()) == (408, 0)
    assert read(Budget(), b" " * MIB) == (408, MIB)


def test_all_bodies_together_are_bounded_and_small_ones_still_pass():
    budget = Budget()
    Share(budget).add(MAX_HELD_BYTES)
    assert read(budget, b" " * (ALWAYS_GRANTED + 1)) == (429, 0)
    assert read(budget, b"[" + b"1," * (ALWAYS_GRANTED // VALUE_BYTES)) == (429, 0)
    assert budget.total == MAX_HELD_BYTES
    assert read(budget, b'"Hi"') == (408, 4)
