"""Jobs and their responses, over plain generators."""

import asyncio
import itertools
import threading

import pytest

pytest.importorskip("fastapi")

from omnihal.runtime.errors import EngineError, InvalidRequest
from omnihal.server import job as jobs
from omnihal.server.budget import Budget
from omnihal.server.errors import ApiError
from omnihal.server.job import BUFFERED_ITEMS, Job, Run
from omnihal.server.metrics import Metrics
from omnihal.server.responses import JobResponse


def begin(*works, stall_seconds=60):
    job, released = Job(works, Metrics(), Budget(), stall_seconds), threading.Event()
    job.begin(lambda job: released.set())
    return job, released


def test_work_never_runs_on_the_event_loop():
    def work(run):
        yield threading.current_thread()

    async def main():
        return [thread async for thread in begin(work, work)[0]]

    assert len(set(asyncio.run(main())) - {threading.current_thread()}) == 2


def test_a_hang_up_is_seen_between_the_items_that_wait():
    sent, gone = [], asyncio.Event()

    async def send(message):
        sent.append(message)
        gone.set()

    async def receive():
        await gone.wait()
        return {"type": "http.disconnect"}

    async def main():
        job, released = begin(lambda run: iter([b"a"] * BUFFERED_ITEMS))
        assert released.wait(10)
        await JobResponse(job, "audio/pcm")({}, receive, send)

    asyncio.run(main())
    assert len(sent) < BUFFERED_ITEMS // 2


def test_a_reader_that_stalls_holds_little_and_is_dropped():
    made = itertools.count()

    async def never(*message):
        if not message or message[0]["type"] == "http.response.body":
            await asyncio.Event().wait()

    async def main():
        job, released = begin(lambda run: (b"%d" % i for i in made), stall_seconds=0.2)
        await asyncio.wait_for(JobResponse(job, "audio/pcm")({}, never, never), 10)
        assert released.wait(10)

    asyncio.run(main())
    assert next(made) <= BUFFERED_ITEMS + 2


@pytest.mark.parametrize("on_error", [None, lambda error: error.detail.encode()])
def test_a_failure_in_mid_stream_never_looks_like_the_end(on_error):
    sent = []

    def work(run):
        yield b"part "
        raise EngineError("the device failed")

    async def send(message):
        sent.append(message)

    async def main():
        response = JobResponse(begin(work)[0], "audio/pcm", on_error=on_error, ending=lambda: b"done")
        await response({}, asyncio.Event().wait, send)

    asyncio.run(main())
    body, finished = b"".join(message["body"] for message in sent[1:]), not sent[-1]["more_body"]
    assert (body, finished) == ((b"part the device failed", True) if on_error else (b"part ", False))


def test_a_long_silence_is_filled_with_comments_and_is_no_stall(monkeypatch):
    monkeypatch.setattr("omnihal.server.responses.KEEP_ALIVE_SECONDS", 0.01)
    sent, heard = [], threading.Event()

    def work(run):
        yield b""
        heard.wait(60)
        yield b"picture"

    async def send(message):
        sent.append(message.get("body", b""))
        if sent.count(b": working\n\n") == 3:
            heard.set()

    async def main():
        response = JobResponse(begin(work, stall_seconds=0.001)[0], "text/event-stream", keep_alive=True)
        await response({}, asyncio.Event().wait, send)

    asyncio.run(main())
    assert heard.is_set() and b"picture" in sent


def test_any_work_can_refuse_before_the_first_item():
    def refuse(run):
        raise InvalidRequest("seed must be an integer")

    async def main():
        with pytest.raises(ApiError) as raised:
            await anext(begin(lambda run: iter([1]), refuse)[0])
        assert (raised.value.status_code, raised.value.param) == (400, "seed")

    asyncio.run(main())


def test_an_underrun_is_audio_that_comes_after_the_last_ran_out(monkeypatch):
    metrics, clock = Metrics(), [0.0]
    monkeypatch.setattr(jobs, "monotonic", lambda: clock[0])
    run = Run(metrics, Budget())
    for clock[0] in (5, 5.5, 6.9, 9, 9.9):  # A second each: only the fourth is late.
        run.output(1)
    run.excuse(100)
    clock[0] = 110
    run.output(1)
    text = metrics.render(None).decode()
    assert "omnihal_underruns_total 1.0" in text
    assert "omnihal_first_output_seconds_sum 5.0" in text
