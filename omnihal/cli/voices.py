"""`omnihal voices`."""

import json
import sys
from dataclasses import fields
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from omnihal.cli.clip_words import TranscriberFlag, clip_words
from omnihal.cli.flags import DeviceFlags, JsonFlag

NameArgument = Annotated[str, typer.Argument(help="What --voice calls it. Case does not matter.")]
FolderFlag = Annotated[
    Path | None,
    typer.Option("--voices-dir", help="The folder of saved voices. By default, one in your data folder."),
]

voices = typer.Typer(name="voices", help="Save voices for a Base checkpoint to clone.", rich_markup_mode=None)


@voices.command()
def add(
    name: NameArgument,
    audio: Annotated[Path, typer.Argument(help="0.3 to 60 s of speech: wav, mp3, flac, ogg, m4a or webm.")],
    ref_text: Annotated[str | None, typer.Option(help="The clip's words, for cloning in context.")] = None,
    transcriber: TranscriberFlag = None,
    description: Annotated[str | None, typer.Option(help="A note for the list.")] = None,
    replace: Annotated[bool, typer.Option("--replace", help="Replace a voice of this name.")] = False,
    folder: FolderFlag = None,
) -> None:
    """Save a clip under a name."""
    from omnihal.speech.voices import Voices

    store = Voices(folder)
    if transcriber and not ref_text:
        ref_text = clip_words(transcriber, audio, DeviceFlags())
    voice = store.add(name, audio, ref_text, description=description, replace=replace)
    print(f"omnihal: saved {voice.name} ({voice.seconds:.1f} s) in {store.folder}", file=sys.stderr)


@voices.command("list")
def list_voices(as_json: JsonFlag = False, folder: FolderFlag = None) -> None:
    """Show the saved voices."""
    from omnihal.speech.voices import Voice, Voices

    store = Voices(folder)
    saved = store.list()
    if as_json:
        names = [field.name for field in fields(Voice) if field.repr]
        print(json.dumps([{name: getattr(voice, name) for name in names} for voice in saved], indent=2))
    elif not saved:
        print(f"omnihal: there are no voices in {store.folder}", file=sys.stderr)
    else:
        table = Table("name", "seconds", "ref_text", "description", box=None, pad_edge=False)
        table.columns[0].overflow = "fold"
        for voice in saved:
            table.add_row(voice.name, f"{voice.seconds:.1f}", _line(voice.ref_text), _line(voice.description))
        Console(markup=False, emoji=False, highlight=False).print(table)


@voices.command()
def remove(name: NameArgument, folder: FolderFlag = None) -> None:
    """Delete a saved voice and its clip."""
    from omnihal.speech.voices import Voices

    Voices(folder).remove(name)
    print(f"omnihal: removed {name}", file=sys.stderr)


def _line(text: str | None) -> str:
    """A server's clients write these texts, so no escape sequence in one may reach the terminal."""
    line = "".join(character if character.isprintable() else " " for character in text or "")
    return line if len(line) <= 60 else f"{line[:57]}..."
