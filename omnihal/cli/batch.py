"""`omnihal batch`."""

import asyncio
import sys
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from omnihal.cli.flags import LoadFlags, ModelArgument
from omnihal.cli.progress import progress
from omnihal.cli.serve import check_server_extra
from omnihal.cli.text_input import read_text, text_source
from omnihal.server.flags import RequestFlags
from omnihal.server.options import ServerOptions

if TYPE_CHECKING:
    from omnihal.plan import Plan
    from omnihal.server.batch.requests import BatchRequest
    from omnihal.server.batch.results import Results

MAX_INPUT_BYTES = 512 * 2**20


def batch(
    model: ModelArgument,
    file: Annotated[Path, Argument(help="A request on each line, in OpenAI's batch format. - is stdin.")],
    output: Annotated[Path, Option("--output", "-o", help="A .jsonl file. The answers in it are kept.")],
    routes: RequestFlags,
    load: LoadFlags,
) -> None:
    """Answer a file of requests. Run again, it goes on where it stopped."""
    check_server_extra()

    from omnihal.output_file import check_not_an_input, check_output_path
    from omnihal.server.batch.requests import read_requests
    from omnihal.server.batch.results import open_results

    options, path = routes.options(), check_output_path(output, [".jsonl", ".ndjson"])
    check_not_an_input(path, [text_source(None, file)])
    text, plan = read_text(None, file, MAX_INPUT_BYTES), load.plan(model)
    requests = read_requests(text, str(file), _identity(plan))
    del text
    with open_results(path, requests) as results:
        if kept := len(results):
            _say(f"{output} has {kept} of the {len(requests)} answers already")
        try:
            if results.remaining:
                _answer(plan.download(), options, results, lambda: f"{len(results)} of {len(requests)}")
        except BaseException:
            if len(results) > kept:
                _say(f"stopped after {len(results)} of {len(requests)}; run the same command to go on")
            raise
        results.finish()
    _say(f"wrote {len(requests) - len(results.errors)} answers to {output}")
    if failed := next((each for each in requests if each.id in results.errors), None):
        _say(f"{len(results.errors)} failed, of which {failed.custom_id!r}: {results.errors[failed.id]}")
        raise Exit(1)


def _answer(plan: "Plan", options: ServerOptions, results: "Results", count: Callable[[], str]) -> None:
    from omnihal.server.batch.runner import run_batch
    from omnihal.server.listings import Listing
    from omnihal.server.server import Server

    def record(request: "BatchRequest", status: int, body: Any) -> None:
        results.add(request, status, body)
        show(f"Done {count()}" + (f", {len(results.errors)} failed" if results.errors else ""))

    server = Server([Listing(plan, options.model_names)], options)
    with progress(f"Loading {plan.checkpoint.name}") as show, closing(server):
        server.load(wait=True)
        show(f"Done {count()}")
        asyncio.run(run_batch(server, results.remaining, record))


def _identity(plan: "Plan") -> object:
    """What makes it another model. A run may go on with another device or batch size."""
    folder, settings = plan.checkpoint.folder, plan.settings
    name = str(folder.resolve()) if folder else plan.checkpoint.name
    overrides = settings.tokenizer, settings.chat_template, settings.override_generation_config
    weights = settings.random_weights, settings.lora, settings.lora_scale
    return name, *weights, settings.quantize, settings.kv_dtype, *overrides


def _say(message: str) -> None:
    print(f"omnihal: {message}", file=sys.stderr)
