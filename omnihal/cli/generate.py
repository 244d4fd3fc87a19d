"""`omnihal generate`."""

import sys
from dataclasses import asdict
from typing import Annotated

import typer

import omnihal
from omnihal.cli.flags import LoadFlags, ModelArgument, SamplingFlags
from omnihal.cli.progress import progress


def generate(
    model: ModelArgument,
    prompt: Annotated[str, typer.Argument(help="One user turn.")],
    load: LoadFlags,
    sampling: SamplingFlags,
    max_tokens: Annotated[int | None, typer.Option(help="The most tokens to write.")] = None,
) -> None:
    """Answer a prompt, streaming the text to standard output."""
    with progress(f"Loading {model}"):
        loaded = omnihal.load(model, **load.settings())
    with loaded:
        for chunk in loaded.stream_text(prompt, max_tokens=max_tokens, **asdict(sampling)):
            encoding = sys.stdout.encoding or "utf-8"
            print(chunk.text.encode(encoding, "replace").decode(encoding), end="", flush=True)
        print()
    if chunk.finish_reason == "length":
        print("omnihal: stopped at the length limit", file=sys.stderr)
