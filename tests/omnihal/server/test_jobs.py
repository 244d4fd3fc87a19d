"""Jobs and their streamed replies, over works that have no model."""

import asyncio
import itertools
from types import SimpleNamespace

import pytest

pytest.importorskip("fastapi")

from prometheus_client import generate_latest

from omnihal.runtime.errors import EngineError, InvalidRequest
from omnihal.server import job as jobs
from omnihal.server.budget import Budget
from omnihal.server.errors import ApiError
from omnihal.server.job import Job, together
from omnihal.server.metrics import Metrics
from omnihal.server.options import ServerOptions
from omnihal.server.responses import StreamedReply


async def never(*_):
    await asyncio.Event().wait()


def respond(work, send, receive=never, stall_seconds=60, **reply):
    service = SimpleNamespace(
        options=ServerOptions(stall_seconds=stall_seconds),
        run=lambda work, receive, places: Job(Metrics(), Budget(), stall_seconds).run(work, receive),
    )
    asyncio.run(asyncio.wait_for(StreamedReply(service, work, "audio/pcm", **reply)({}, receive, send), 30))


def endless(made):
    async def work(job, write):
        for number in made:
            await write(b"%d" % number)

    return work


def test_a_hang_up_is_seen_between_writes_that_never_wait():
    made, gone = itertools.count(), asyncio.Event()

    async def send(message):
        gone.set()

    async def receive():
        await gone.wait()
        return {"type": "http.disconnect"}

    respond(endless(itertools.islice(made, 1000)), send, receive)
    assert next(made) <= 16


def test_a_reader_that_stalls_holds_little_and_is_dropped():
    made = itertools.count()

    async def send(message):
        if message["type"] == "http.response.body":
            await never()

    respond(endless(made), send, stall_seconds=0.2)
    assert next(made) == 1


@pytest.mark.parametrize("on_error", [None, lambda error: error.detail.encode()])
def test_a_failure_in_mid_stream_never_looks_like_the_end(on_error):
    sent = []

    async def work(job, write):
        await write(b"part ")
        raise EngineError("the device failed")

    async def send(message):
        sent.append(message)

    respond(work, send, on_error=on_error, ending=lambda: b"done")
    body, finished = b"".join(message["body"] for message in sent[1:]), not sent[-1]["more_body"]
    assert (body, finished) == ((b"part the device failed", True) if on_error else (b"part ", False))


def test_a_long_silence_is_filled_with_comments_and_is_no_stall(monkeypatch):
    monkeypatch.setattr("omnihal.server.responses.KEEP_ALIVE_SECONDS", 0.01)
    sent, heard = [], asyncio.Event()

    async def work(job, write):
        await write(b"")
        await heard.wait()
        await write(b"picture")

    async def send(message):
        sent.append(message.get("body", b""))
        if sent.count(b": working\n\n") == 3:
            heard.set()

    respond(work, send, stall_seconds=0.005, keep_alive=True)
    assert b"picture" in sent


def test_a_refusal_before_the_first_write_is_a_status_and_ends_the_other_choices():
    ended = []

    async def refuse():
        raise InvalidRequest("seed must be an integer")

    async def wait():
        try:
            await never()
        finally:
            ended.append(asyncio.current_task())

    async def main():
        with pytest.raises(ApiError) as raised:
            await Job(Metrics(), Budget(), 60).run(lambda job: together([wait(), refuse()]))
        assert (raised.value.status_code, raised.value.param, len(ended)) == (400, "seed", 1)

    asyncio.run(main())


def test_an_underrun_is_audio_that_comes_after_the_last_ran_out(monkeypatch):
    metrics, clock = Metrics(), [0.0]
    monkeypatch.setattr(jobs, "monotonic", lambda: clock[0])
    job = Job(metrics, Budget(), 300)
    for clock[0] in (5, 5.5, 6.9, 9, 9.9):  # A second each: only the fourth is late.
        job.output(1)

    async def slow_client():
        clock[0] = 110

    asyncio.run(job.send(slow_client()))
    job.output(1)
    text = generate_latest(metrics.registry).decode()
    assert "omnihal_underruns_total 1.0" in text
    assert "omnihal_first_output_seconds_sum 5.0" in text
