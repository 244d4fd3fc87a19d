"""Reads the text that `omnihal speak` is to say, and refuses what would be read out as noise."""

import os
import re
from pathlib import Path

import omnihal
from omnihal.cli import markdown
from omnihal.cli.text_input import decode, read_bytes, text_source
from omnihal.speech.order import MAX_CHARACTERS

_PANDOC = "convert it to text, as with: pandoc FILE -t plain -o book.txt"
_EXPORT = "save it as plain text"
_CUES = "remove the times, and save the words as plain text"
# A format's suffixes, its name, how its files start, and the way out.
_FORMATS = [
    (".epub", "an EPUB book", r"PK\x03\x04.*application/epub\+zip", _PANDOC),
    (".odt", "an OpenDocument (ODT) file", r"PK\x03\x04.*application/vnd\.oasis", _PANDOC),
    (".docx", "a Word (DOCX) document", r"PK\x03\x04.*word/", _PANDOC),
    (".zip", "a ZIP archive", r"PK\x03\x04", "unpack it, and give a text file"),
    (".doc", "a Word (DOC) document", r"\xd0\xcf\x11\xe0", _EXPORT),
    (".mobi .azw3", "a Kindle (MOBI) book", r".{60}BOOKMOBI", _EXPORT),
    (".pdf", "a PDF document", r"%PDF-\d", "convert it to text, as with: pdftotext FILE book.txt"),
    (".rtf", "an RTF document", r"\{\\rtf", _PANDOC),
    (".html .htm", "an HTML page", r"(<\?xml[^>]*>\s*)?(?i:<!doctype html|<html)", _PANDOC),
    (".srt", "SRT subtitles", r"\d+\s+\d+:\d\d:\d\d[,.]\d+ *-->", _CUES),
    (".vtt", "WebVTT subtitles", r"WEBVTT\s", _CUES),
]
_TEXT_SUFFIXES = (".txt", ".text", *markdown.SUFFIXES)
_HEAD = 4096
_TERMINAL_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def read_book(argument: str | None, file: Path | None, encoding: str | None) -> str:
    source = text_source(argument, file)
    if source is None:
        _refuse_a_file_name(argument or "")
        if encoding is not None:
            raise omnihal.InvalidRequest("--encoding is for --file or standard input; leave it out")
        return argument or ""
    name, data = read_bytes(source)
    _refuse_other_formats(name, data[:_HEAD].decode("latin-1"))
    text = decode(
        data, name, encoding, remedy="name the right one, as with --encoding cp1252, or save it as UTF-8"
    )
    _refuse_other_formats(name, text[:_HEAD])  # Subtitles and pages also come in UTF-16.
    text = _TERMINAL_COLOUR.sub("", text)
    if name.lower().endswith(markdown.SUFFIXES) and len(text) <= MAX_CHARACTERS:  # More is refused later.
        return markdown.prose(text)
    return text


def _refuse_other_formats(name: str, head: str) -> None:
    for _, format, start, remedy in _FORMATS:
        if re.match(rf"(?:\ufeff|\xef\xbb\xbf)?\s*{start}", head, re.DOTALL):
            raise _unread(name, format, remedy)


def _refuse_a_file_name(argument: str) -> None:
    """It is not read either: a script that passes on other people's text must not read out its own files."""
    if len(argument.split()) > 1 and not os.path.isfile(os.path.expanduser(argument)):
        return
    suffix = os.path.splitext(argument)[1].lower()
    for suffixes, format, _, remedy in _FORMATS:
        if suffix in suffixes.split():
            raise _unread(argument, format, remedy)
    if suffix in _TEXT_SUFFIXES or os.path.isfile(os.path.expanduser(argument)):
        raise omnihal.InvalidRequest(
            f"{argument} is a file's name; put --file before it to read the file, "
            "or send it on standard input to say the name"
        )


def _unread(name: str, format: str, remedy: str) -> Exception:
    return omnihal.InvalidRequest(f"{name} is {format}, and speak reads only text and Markdown; {remedy}")
