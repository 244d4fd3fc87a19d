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
from omnihal.cli.text_input import read_text, text_source


def generate(
    model: ModelArgument,
    load: LoadFlags,
    sampling: SamplingFlags,
    prompt: Annotated[
        str | None, typer.Argument(help="One user turn. Left out, or -, it is read from stdin.")
    ] = None,
    file: Annotated[Path | None, typer.Option(help="Read the prompt from this file.")] = None,
    images: Annotated[
        list[str] | None, typer.Option("--image", metavar="PATH", help="A photo to ask about. Repeatable.")
    ] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The most tokens to write.")] = None,
    min_tokens: Annotated[int | None, typer.Option(help="Tokens before which the reply cannot end.")] = None,
    min_p: Annotated[float | None, typer.Option(help="The least probability, over the likeliest's.")] = None,
    presence_penalty: Annotated[float | None, typer.Option(help="On each token that the reply has.")] = None,
    frequency_penalty: Annotated[float | None, typer.Option(help="On each time that it has a token.")] = None,
    logit_bias: Annotated[str | None, typer.Option(metavar="JSON", help="From token id to a number.")] = None,
    stop_token_ids: Annotated[list[int] | None, typer.Option(help="End at this token. Repeatable.")] = None,
    skip_special_tokens: Annotated[bool, typer.Option(help="Leave them out of the text.")] = True,
    stop: Annotated[list[str] | None, typer.Option(help="End before this text. Repeatable.")] = None,
    json_schema: Annotated[str | None, typer.Option(help="A schema for the reply: JSON, or a file.")] = None,
    regex: Annotated[str | None, typer.Option(help="A pattern for the whole reply.")] = None,
    think: Annotated[
        bool | None, typer.Option(help="Think first. The thought goes to standard error.")
    ] = None,
) -> None:
    """Answer a prompt, streaming the text to standard output."""
    from omnihal.model import Model
    from omnihal.models.photos import SharedPhoto
    from omnihal.models.protocols import as_writer
    from omnihal.runtime.errors import InvalidRequest
    from omnihal.runtime.settings import json_object

    source = text_source(prompt, file)
    if isinstance(source, int) and json_schema == "-":
        raise InvalidRequest("the prompt and --json-schema cannot both come from standard input")
    if prompt is None or source is not None:
        prompt = read_text(prompt, file).rstrip("\n")  # The line end that `echo` or an editor adds.
    plan = load.plan(model)
    options: Any = {
        "images": [SharedPhoto(path) for path in images or ()],
        "max_tokens": max_tokens,
        "min_tokens": min_tokens,
        "min_p": min_p,
        "presence_penalty": presence_penalty,
        "frequency_penalty": frequency_penalty,
        "logit_bias": None if logit_bias is None else json_object("logit_bias", logit_bias),
        "stop_token_ids": stop_token_ids,
        "skip_special_tokens": skip_special_tokens,
        "stop": stop,
        "regex": regex,
        "think": think,
        **asdict(sampling),
    }
    if json_schema is not None:
        is_json = json_schema.lstrip().startswith("{")
        options["json_schema"] = json_schema if is_json else read_text(None, Path(json_schema))
    # Its checks come before the download.
    as_writer(plan.processor).request(prompt, options, plan.max_context, streamed=True)
    plan, encoding = plan.download(), sys.stdout.encoding or "utf-8"
    with ExitStack() as stack:
        with progress(f"Loading {model}") as show:
            chunks = stack.enter_context(Model(plan)).stream_text(prompt, **options)
            show(FIRST_STEP)
            first = next(chunks)
        thinking = False
        for chunk in chain([first], chunks):
            if chunk.reasoning:
                print(chunk.reasoning, end="", file=sys.stderr, flush=True)
                thinking = True
            if thinking and (chunk.text or chunk.finish_reason):
                print(file=sys.stderr, flush=True)
                thinking = False
            print(chunk.text.encode(encoding, "replace").decode(encoding), end="", flush=True)
        print(flush=True)
    if chunk.finish_reason == "length":
        print("omnihal: stopped at the length limit", file=sys.stderr)
