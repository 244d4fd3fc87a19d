"""`omnihal bench`."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, fields
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option

from omnihal.bench.workload import REPEATS, SPEECH_TOKENS, STEPS, TEXT_TOKENS
from omnihal.cli.bench_pictures import PictureFlags, picture_lines
from omnihal.cli.bench_server import TrafficFlags, print_report
from omnihal.cli.flags import JsonFlag, LoadFlags
from omnihal.cli.progress import progress

if TYPE_CHECKING:
    from omnihal.bench.benchmark import Result
    from omnihal.bench.pictures import PictureResult

_MODEL_HELP = (
    "A folder or a Hugging Face id. These have their sizes built in, and get random weights unless you "
    "pass --no-random-weights: Qwen3-TTS-12Hz-1.7B-CustomVoice and its four siblings, Qwen3-0.6B, Qwen3-8B, "
    "Qwen3-30B-A3B, SenseNova-U1.6-8B-MoT (or U1.5, or U1), tiny-speech, tiny-cloning, tiny-text, "
    "tiny-moe, tiny-image. With --url, the served name (the first listed)."
)
_STEPS_HELP = f"Tokens or frames to time ({STEPS}), or a picture's steps (8)."
_PROMPT_HELP = f"{TEXT_TOKENS} for text, {SPEECH_TOKENS} for speech, 340 for a picture."


def bench(
    picture: PictureFlags,
    traffic: TrafficFlags,
    load: LoadFlags,
    model: Annotated[str | None, Argument(help=_MODEL_HELP)] = None,
    batch: Annotated[list[int] | None, Option(min=1, max=1024, help="Requests at once. Repeatable.")] = None,
    steps: Annotated[int | None, Option(min=1, max=10**6, help=_STEPS_HELP)] = None,
    prompt_tokens: Annotated[int | None, Option(min=1, max=10**6, help=_PROMPT_HELP)] = None,
    repeats: Annotated[int, Option(min=1, max=1000, help="Runs that each median is taken from.")] = REPEATS,
    as_json: JsonFlag = False,
) -> None:
    """Measure latency and throughput: of the engine against the hardware's floor, or of a server."""
    if traffic.url is not None:
        own = {"batch": batch, "steps": steps, "prompt_tokens": prompt_tokens, "repeats": repeats != REPEATS}
        _refuse([*_changed(load), *_changed(picture), *filter(own.get, own)], "does not apply with --url")
        _bench_server(traffic, model, as_json)
        return
    _refuse(_changed(traffic), "needs --url")
    if model is None:
        raise BadParameter("name a model, or a server with --url", param_hint="MODEL")

    from omnihal.bench.benchmark import Workload, run_benchmark
    from omnihal.bench.pictures import run_picture_benchmark
    from omnihal.bench.subject import plan_for_timing
    from omnihal.models.protocols import Draws, Transcribes

    plan = plan_for_timing(model, load.settings())
    if isinstance(plan.processor, Transcribes):
        raise BadParameter(
            "bench times text, speech and image models, and this one transcribes", param_hint="MODEL"
        )
    if isinstance(plan.processor, Draws):
        _refuse(["batch"] if batch else [], "does not apply to pictures, which are timed one at a time")
        with progress() as show:
            drawn = run_picture_benchmark(model, plan, picture.drawing(steps, prompt_tokens), repeats, show)
        _print(drawn, picture_lines(drawn), as_json)
        return
    _refuse(_changed(picture), "needs an image model")
    with progress() as show:
        workload = Workload(tuple(batch or [1]), steps or STEPS, prompt_tokens, repeats)
        result = run_benchmark(model, plan, workload, show)
    _print(result, _lines(result), as_json)


def _changed(flags: LoadFlags | PictureFlags | TrafficFlags) -> list[str]:
    return [field.name for field in fields(flags) if getattr(flags, field.name) not in (field.default, [])]


def _refuse(names: list[str], reason: str) -> None:
    if names:
        raise BadParameter(f"it {reason}", param_hint="--" + names[0].replace("_", "-"))


def _bench_server(traffic: TrafficFlags, model: str | None, as_json: bool) -> None:
    from omnihal.bench.load import run_load

    with progress() as show:
        report = run_load(traffic.load(model), show)
    if as_json:
        print(json.dumps(asdict(report), indent=2))
    else:
        print_report(report)


def _print(result: "Result | PictureResult", lines: Iterable[str], as_json: bool) -> None:
    if as_json:
        print(json.dumps(asdict(result), indent=2))
        return
    where = result.hardware + ", simulated: these times say nothing about the hardware" * result.simulated
    weights = f"{result.quantize} weights in {result.dtype}" if result.quantize else f"{result.dtype} weights"
    print(f"{result.model}, {result.weights} {weights}, on {result.device} ({where})")
    print(*lines, sep="\n")
    stats = result.stats
    print(f"graph replays: {stats.graph_replays}; eager decode steps: {stats.eager_decode_steps}")


def _lines(result: "Result") -> Iterator[str]:
    yield f"floor: {result.floor_ms:.2f} ms a step, reading the weights at {result.bandwidth_gb_s:.0f} GB/s"
    yield f"first {'audio' if result.unit == 'frame' else 'token'}: {result.first_output_ms:.1f} ms"
    for row in result.batches:
        line = (
            f"batch {row.batch}: {row.step_ms:.2f} ms a step (floor: {row.share_of_floor:.0%} of that), "
            f"{row.per_second:.0f} {result.unit}s/s"
        )
        if row.times_real_time:
            line += f" without the codec; {row.times_real_time:.1f} times real time with it"
        yield line
