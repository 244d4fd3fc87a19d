"""What `import omnihal` and the command line offer is the list in public_names.txt.

A release keeps every line of it. Add a line only for something that is meant to be kept.
"""

import dataclasses
import inspect
from pathlib import Path

import typer

import omnihal
from omnihal.cli import app
from omnihal.models.protocols.image import ImageOptions
from omnihal.models.protocols.speech import SpeechOptions
from omnihal.models.protocols.text import TextOptions
from omnihal.models.protocols.transcription import TranscriptionOptions
from omnihal.runtime.settings import Settings

LIST = Path(__file__).with_name("public_names.txt").read_text(encoding="utf-8")


def call(function):
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature([p for p in bare if p.name != "self"])).replace(" ", "")


def members(kind):
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    own = {name: call(member) for name, member in vars(kind).items() if inspect.isfunction(member)}
    return [name + own.get(name, "") for name in {*fields, *vars(kind)} if not name.startswith("_")]


def python_names():
    for name in omnihal.__all__:
        item = getattr(omnihal, name)
        if inspect.isfunction(item):
            yield "omnihal", name + call(item)
        elif issubclass(item, Exception):
            bases = [base.__name__ for base in item.__mro__[1:]]
            yield "omnihal", f"{name}({','.join(b for b in bases if b in [*omnihal.__all__, 'ValueError'])})"
        else:
            yield from ((name, member) for member in members(item))
    with omnihal.load("tiny-text", device="cpu", random_weights=True, max_context=16) as model:
        yield from (("Model", name) for name in vars(model) if not name.startswith("_"))
    yield from (("load", f"{field.name}={field.default!r}") for field in dataclasses.fields(Settings))
    calls = {"generate": TextOptions, "speak": SpeechOptions, "image": ImageOptions}
    for verb, options in (calls | {"transcribe": TranscriptionOptions}).items():
        yield from ((f"Model.{verb}", name) for name in options.__annotations__)


def flags(command, name):
    for parameter in command.params:
        yield from ((name, flag) for flag in (*parameter.opts, *parameter.secondary_opts))
    for child, each in getattr(command, "commands", {}).items():
        yield from flags(each, f"{name} {child}")


def offered():
    return {*python_names(), *flags(typer.main.get_command(app), "$ omnihal")}


def listed():
    """A paragraph is an owner's line, and then its names."""
    paragraphs = (paragraph.split("\n", 1) for paragraph in LIST.split("\n\n"))
    return {(owner, name) for owner, names in paragraphs for name in names.split()}


def test_the_public_names_are_those_of_the_list():
    found = offered()
    assert listed() - found == set(), "programs may use these"
    assert found - listed() == set(), "hide these, or add them to the list"
