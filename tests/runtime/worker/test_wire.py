"""A worker's messages, over a socket pair."""

import socket
import sys

import numpy as np
import pytest

from omnihal.runtime.extra_outputs import ExtraOutputs
from omnihal.runtime.messages import Encoded, Output
from omnihal.runtime.worker.wire import Sender, pack, receive_all, unpack


def test_a_step_keeps_its_order_and_everything_beside_its_tokens():
    token = np.array([[7]])
    step = [
        Output(1, token, prompt_extras=ExtraOutputs([])),
        Output(1, token + 1),
        Output(2, token, np.ones(2, np.float32)),
        Encoded(3, {}),
        Output(4, token + 2),
        Output(1, token, finish_reason="stop"),
    ]
    assert repr(unpack(pack(step))) == repr(step)
    assert sum(isinstance(each, tuple) for each in pack(step)) == 2


@pytest.mark.parametrize("system", sorted({sys.platform, "win32"}))
def test_arrays_arrive_whole_and_writable_however_many_a_step_has(monkeypatch, system):
    random = np.random.default_rng(0)
    chunks = [random.random(size, np.float32) for size in (0, 1, 2047, 2048, 1_000_000, *[2500] * 1100)]
    step = [*chunks, chunks[4].reshape(1000, 1000).T, chunks[4][::3]]
    ours, theirs = socket.socketpair()
    with ours, theirs, monkeypatch.context() as patch:
        patch.setattr(sys, "platform", system)
        sender, received = Sender(theirs), []
        for message in (step[:4], step, step[:4]):
            sender.send(message)
        while len(received) < 3:
            received += receive_all(ours)
    assert list(map(len, received)) == [4, len(step), 4]
    for message in received:
        for got, sent in zip(message, step, strict=False):
            assert np.array_equal(got, sent) and got.flags.writeable and got.flags.aligned


def test_a_sender_never_waits_and_messages_of_any_size_arrive_in_order():
    messages = [bytes([n % 256]) * size for n, size in enumerate([1, 3_000_000, 0, *[40_000, 9] * 100])]
    ours, theirs = socket.socketpair()
    with ours, theirs:
        sender, received = Sender(theirs), []
        for batch in (messages, messages[2:]):
            for message in batch:
                sender.send(message)
            while len(received) < len(batch):
                received += receive_all(ours)
            assert received == batch
            received.clear()
            sender.flush()
        sender.send("last")
        theirs.send(b"\xff")
        theirs.shutdown(socket.SHUT_WR)
        assert receive_all(ours) == ["last"]
        with pytest.raises(EOFError):
            receive_all(ours)
