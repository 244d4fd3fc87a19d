"""An open-loop load on a server: each request leaves at its own time, whatever became of those before.

Nothing here imports torch. omnihal's errors do, so they are named only where they are raised.
"""

import asyncio
import json
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any

import httpx

import omnihal
from omnihal.bench import traffic
from omnihal.bench.caller import Caller, describe
from omnihal.bench.clients import Clients
from omnihal.bench.figures import Row, summarise
from omnihal.bench.replies import BadReply, error_message, whole_body

MAX_REQUESTS = 1_000_000
_TICK = 0.01
_LEAD = 0.003  # Seconds in which to build a request, so that this is not timed as the server's.


@dataclass(frozen=True)
class Load:
    url: str
    model: str | None
    route: str | None
    """speech or chat. None takes the first of them that the server answers."""
    rates: tuple[float, ...]
    requests: int | None
    duration: float | None
    voice: str | None
    extra: Mapping[str, Any]
    api_key: str | None
    timeout: float
    seed: int
    characters: int | None = None
    """Cuts each text short."""


@dataclass(frozen=True)
class Report:
    url: str
    model: str
    route: str
    voice: str | None
    seed: int
    rows: tuple[Row, ...]


def run_load(load: Load, show: Callable[[str], None]) -> Report:
    schedules = [_schedule(load, rate) for rate in load.rates]
    _allow_many_sockets()
    return asyncio.run(_run(load, schedules, show))


def _schedule(load: Load, rate: float) -> list[float]:
    times = traffic.arrivals(rate, load.seed, load.requests or MAX_REQUESTS + 1, load.duration)
    if not 1 <= len(times) <= MAX_REQUESTS:
        raise omnihal.InvalidRequest(
            f"--rate {rate:g} gives {'too many' if times else 'no'} requests in that time; "
            f"choose a --duration that holds from 1 to {MAX_REQUESTS:,}"
        )
    return times


def _allow_many_sockets() -> None:
    if sys.platform == "win32":  # It has no such limit.
        return
    with suppress(ValueError, OSError):
        import resource

        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _api_root(url: str) -> httpx.URL:
    with suppress(httpx.InvalidURL):
        root = httpx.URL(url.rstrip("/").removesuffix("/v1") + "/v1/")
        if root.scheme in ("http", "https") and root.host and (root.port or 0) < 2**16:
            return root
    raise omnihal.InvalidRequest(f"--url must be like http://127.0.0.1:8000, not {url!r}")


async def _run(load: Load, schedules: Sequence[Sequence[float]], show: Callable[[str], None]) -> Report:
    root, rows = _api_root(load.url), []
    texts = (text[: load.characters] for text in traffic.texts(load.seed))
    async with aclosing(Clients(root, load.api_key)) as clients:
        show("Sending one untimed request")
        caller = await _find_route(clients, load, next(texts))
        for rate, times in zip(load.rates, schedules, strict=True):
            show(f"Sending {len(times)} requests at {rate:g} a second")
            rows.append(await _offer(caller, rate, times, texts))
    route = "speech" if caller.speech else "chat"
    return Report(
        str(root.copy_with(userinfo=b"")), caller.model, route, caller.voice, load.seed, tuple(rows)
    )


async def _find_route(clients: Clients, load: Load, text: str) -> Caller:
    """Sends an untimed request, so that a mistake shows at once and not as a run of failures."""
    models = await _listed(clients, "models", "data", load.timeout)
    if not (model := load.model or next(iter(models or ()), None)):
        raise omnihal.InvalidRequest("the server lists no model; name one: omnihal bench --url URL MODEL")
    problems = []
    for route in [load.route] if load.route else ["speech"] if load.voice else ["speech", "chat"]:
        voice = load.voice
        if route == "speech" and not voice and "ref_audio" not in load.extra:
            voices = await _listed(clients, "audio/voices", "voices", load.timeout)
            voice = "alloy" if voices is None else next(iter(voices), None)
        caller = Caller(clients, model, route == "speech", voice, load.extra, load.timeout)
        trace = await caller.call(text, time.perf_counter(), 0)
        if trace.problem is None:
            return caller
        problems.append(f"{route}: {trace.problem}")
        if trace.status not in (400, 404, 405, 422, 501):
            break
    raise omnihal.InvalidRequest(f"the first request failed ({'; '.join(problems)})")


async def _listed(clients: Clients, path: str, key: str, timeout: float) -> list[str] | None:
    """The names that a listing gives, as strings or as records. None if the server has no such listing."""

    async def fetch() -> tuple[int, bytes]:
        with clients.borrow() as client:
            async with client.stream("GET", path) as response:
                return response.status_code, await whole_body(response)

    try:
        status, body = await asyncio.wait_for(fetch(), timeout)
    except httpx.HTTPError as error:
        raise omnihal.InvalidRequest(f"no server answers at --url ({describe(error)})") from None
    except (asyncio.TimeoutError, BadReply) as error:
        cause = str(error) or f"not finished after {timeout:g} s"
        raise omnihal.InvalidRequest(f"cannot read /v1/{path} at --url: {cause}") from None
    if status == 401:
        raise omnihal.InvalidRequest(f"check --api-key (401: {error_message(body)})")
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        return [each if isinstance(each, str) else each["id"] for each in json.loads(body)[key]]
    return None


async def _offer(caller: Caller, rate: float, times: Sequence[float], texts: Iterator[str]) -> Row:
    start, lag = time.perf_counter() + _LEAD, 0.0

    async def sleep_until(moment: float) -> None:
        nonlocal lag
        await asyncio.sleep(moment - time.perf_counter())
        lag = max(lag, time.perf_counter() - moment)

    async def watch() -> None:  # A loop that is late also reads late, between arrivals and after the last.
        while True:
            await sleep_until(time.perf_counter() + _TICK)

    watcher, calls = asyncio.create_task(watch()), []
    for due in times:
        await sleep_until(start + due - _LEAD)
        calls.append(asyncio.create_task(caller.call(next(texts), start, due)))
    traces = await asyncio.gather(*calls)
    watcher.cancel()
    return summarise(rate, traces, caller.speech, lag)
