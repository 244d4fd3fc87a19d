"""A model's default KV pool gives way when a second model of the process needs the memory."""

import subprocess
import sys

import pytest

from omnihal.platforms import simulation

PROGRAM = """
from unittest import mock

import omnihal

def load(**settings):
    device = {"device": "sim", "simulate": "memory=96MiB", "dtype": "float32", "strict": True}
    return omnihal.load("tiny-text", **device, random_weights=True, max_batch=64, **settings)

def write(model):
    return model.stream_text([1, 2, 3], max_tokens=3000, ignore_eos=True, temperature=0.1, seed=0)

def take(stream, count):
    return [id for _, chunk in zip(range(count), stream) for id in chunk.token_ids]

first = load()
expected, large = take(write(first), 40), first.stats().total_pages
stream = write(first)
early = take(stream, 5)
small = load(max_context=16, kv_tokens=16)
assert first.stats().total_pages == large, "a model that fits took memory from another"
with mock.patch("omnihal.runtime.engine.loaded_model.comfortable_bytes", return_value=2**60):
    omnihal.load("tiny-text", device="cpu", random_weights=True).close()
assert first.stats().total_pages == large, "a model that is short of the host's memory took the device's"
second = load()
assert first.max_context == second.max_context == 32_768, (first.max_context, second.max_context)
assert first.stats().total_pages == 32_768 // 16 < large and first.stats().preemptions == 1
assert early + take(stream, 35) == take(write(first), 40) == take(write(second), 40) == expected

for model in (first, small, second):
    model.close()
sleeper = load()
sleeper.sleep()
newcomer = load()
sleeper.wake()
assert take(write(sleeper), 40) == take(write(newcomer), 40) == expected
"""


def test_a_second_model_loads_and_wakes_with_defaults_and_the_firsts_stream_goes_on():
    if obstacle := simulation.obstacle("sim"):
        pytest.skip(obstacle)
    subprocess.run([sys.executable, "-c", PROGRAM], check=True, timeout=300)
