import asyncio
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("fastapi")

from omnihal.server.bodies import VALUE_BYTES, LimitedBody
from omnihal.server.budget import ALWAYS_GRANTED, MAX_HELD_BYTES, MIB, Budget, Share
from omnihal.server.errors import ApiError
from omnihal.server.json_shape import MAX_DEPTH, MAX_DIGITS, JsonShape


def is_refused(text, size):
    shape = JsonShape()
    try:
        for start in range(0, len(text), size):
            shape.add(text[start : start + size])
    except ApiError:
        return True
    return False


@given(st.text('[]{}"\\,a', max_size=12), st.integers(1, 9), st.sampled_from([0, 1]))
def test_depth_is_counted_outside_strings_however_the_text_is_cut(string, size, excess):
    value = string
    for _ in range(MAX_DEPTH + excess):
        value = [string, value]
    assert is_refused(json.dumps(value).encode(), size) == bool(excess)


@pytest.mark.parametrize("size", [1, 7, MIB])
def test_a_number_that_would_be_slow_to_read_is_refused(size):
    longest = "9" * MAX_DIGITS
    assert not is_refused(f'[{longest},{longest},"{longest}9"]'.encode(), size)
    assert is_refused(f"[{longest}9]".encode(), size)


def read(budget, *pieces):
    """The status of a body of which only these pieces come, and what it then holds."""
    share, waiting = Share(budget), list(pieces)

    async def receive():
        return {"body": waiting.pop(0), "more_body": True} if waiting else await asyncio.sleep(5, {})

    async def main():
        body = LimitedBody({"headers": []}, receive, 0.1, share)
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
