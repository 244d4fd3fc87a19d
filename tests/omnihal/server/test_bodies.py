import asyncio
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("fastapi")

from omnihal.server.bodies import MAX_DEPTH, MAX_HELD_BYTES, HeldBytes, JsonShape, LimitedBody
from omnihal.server.errors import ApiError


@given(st.text('[]{}"\\,a', max_size=12), st.integers(1, 9), st.sampled_from([0, 1]))
def test_depth_is_counted_outside_strings_however_the_text_is_cut(string, size, excess):
    value = string
    for _ in range(MAX_DEPTH + excess):
        value = [string, value]
    text, shape, refused = json.dumps(value).encode(), JsonShape(), False
    try:
        for start in range(0, len(text), size):
            shape.add(text[start : start + size])
    except ApiError:
        refused = True
    assert refused == bool(excess)


def status_of(receive, held):
    body = LimitedBody({"headers": []}, receive, 0.05, held)
    with pytest.raises(ApiError) as raised:
        asyncio.run(body())
    body.release()
    return raised.value.status_code


def test_a_body_that_does_not_come_is_timed_out():
    assert status_of(lambda: asyncio.sleep(60), HeldBytes()) == 408


def test_all_bodies_together_are_bounded():
    held = HeldBytes()
    held.total = MAX_HELD_BYTES
    assert status_of(lambda: asyncio.sleep(0, {"body": b"{}"}), held) == 429
    assert held.total == MAX_HELD_BYTES
