"""`omnihal generate`."""

import sys
from contextlib import ExitStack
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import typer

from omnihal.cli.flags import LoadFlags, ModelArgument, SamplingFlags
from omnihal.cli.progress import FIRST_STEP, progress
from omnihal.cli.text_input import read_text


def generate(
    model: ModelArgument,
    prompt: Annotated[str, typer.Argument(help="One user turn.")],
    load: LoadFlags,
    sampling: SamplingFlags,
    images: Annotated[
        list[str] | None, typer.Option("--image", metavar="PATH", help="A photo to ask about. Repeatable.")
    ] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The most tokens to write.")] = None,
    stop: Annotated[list[str] | None, typer.Option(help="End before this text. Repeatable.")] = None,
    json_schema: Annotated[str | None, typer.Option(help="A schema for the reply: JSON, or a file.")] = None,
    regex: Annotated[str | None, typer.Option(help="A pattern for the whole reply.")] = None,
) -> None:
    """Answer a prompt, streaming the text to standard output."""
    from omnihal.model import Model
    from omnihal.models.families import as_writer
    from omnihal.models.sensenova import SharedPhoto

    plan = load.plan(model)
    options: Any = {
        "images": [SharedPhoto(path) for path in images or ()],
        "max_tokens": max_tokens,
        "stop": stop,
        "regex": regex,
        **asdict(sampling),
    }
    if json_schema is not None:
        is_json = json_schema.lstrip().startswith("{")
        options["json_schema"] = json_schema if is_json else read_text(None, Path(json_schema))
    # Its checks come before the download.
    as_writer(plan.front_end).request(prompt, options, plan.max_context, streamed=True)
    plan, encoding = plan.download(), sys.stdout.encoding or "utf-8"
    with ExitStack() as stack:
        with progress(f"Loading {model}") as show:
            chunks = stack.enter_context(Model(plan)).stream_text(prompt, **options)
            show(FIRST_STEP)
            first = next(chunks)
        for chunk in chain([first], chunks):
            print(chunk.text.encode(encoding, "replace").decode(encoding), end="", flush=True)
        print(flush=True)
    if chunk.finish_reason == "length":
        print("omnihal: stopped at the length limit", file=sys.stderr)
