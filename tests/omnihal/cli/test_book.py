"""What `omnihal speak` makes of the files that people have."""

import io
import zipfile
from pathlib import Path

import pytest

from omnihal.cli import run
from omnihal.cli.book import read_book
from tests.speech_cases import CUSTOM_VOICE

SRT = "1\r\n00:00:01,000 --> 00:00:02,000\r\nHello.\r\n"
MARKDOWN = """\ufeff---
title: Not said
---
# The *ferry*

It **leaves** at [nine](https://example.com/times), from `pier_2` &amp; 3.[^1]<!-- or ten -->

> - [x] A coat
> - ![A map](map.png)

2. Board
3. Sit<br>down

***

| Day | Time |
| --- | --- |
| Monday | 9 |

```sh
ring twice
```
<div><style>p {}</style>Fin</div>

[^1]: Not on Sundays.
"""


def archive(*names):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as file:
        for name in names:
            file.writestr(name, "application/epub+zip" * (name == "mimetype"))
    return data.getvalue()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def refusal(capsys, *arguments):
    assert run(["speak", str(CUSTOM_VOICE), *arguments, "-o", "out.wav"]) == 2
    assert not list(Path().glob("out*"))
    return capsys.readouterr().err


def test_markdown_is_read_as_prose():
    Path("book.MD").write_text(MARKDOWN, "utf-8")
    assert [each.strip() for each in read_book(None, Path("book.MD"), None).split("\n\n")] == [
        *("The ferry", "It leaves at nine, from pier_2 & 3.", "A coat", "A map", "2. Board", "3. Sit down"),
        *("Day, Time", "Monday, 9", "ring twice", "Fin", "Not on Sundays."),
    ]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("---\n\nIt began so: at nine.\n\n---\n\nIt ended.", "It began so: at nine.\n\nIt ended."),
        ("---\r\n# A comment\r\ntags:\r\n- a\r\n---\r\nIt ended.", "It ended."),
    ],
)
def test_a_rule_at_the_top_is_no_front_matter(text, said):
    Path("book.md").write_bytes(text.encode())
    assert read_book(None, Path("book.md"), None) == said


@pytest.mark.parametrize(
    "deep",
    ["".join(f"{'  ' * n}- a\n" for n in range(10)), "*" * 999 + "a" + "*" * 999],
    ids=["list", "bold"],
)
def test_markdown_that_is_too_deep_to_read_is_refused(capsys, deep):
    Path("book.md").write_text(f"Start.\n\n{deep}\n\nThe end.")
    assert "nested too deeply at line" in refusal(capsys, "--file", "book.md")


def test_a_terminals_colours_are_not_spoken():
    Path("log.txt").write_text("\x1b[1;32mDone\x1b[0m.")
    assert read_book(None, Path("log.txt"), None) == "Done."


@pytest.mark.parametrize(
    ("text", "saved", "named"),
    [
        ("“Déjà vu”", "cp1252", "windows-1252"),
        ("一二三", "gb18030", "GBK"),
        ("一二三", "utf-16-be", "utf-16-be"),
        ("Déjà", "utf-8-sig", "cp1252"),
    ],
)
def test_an_encoding_is_named(text, saved, named):
    Path("book.txt").write_text(text, saved)
    assert read_book(None, Path("book.txt"), named) == text


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "--encoding cp1252"),
        (["--encoding", "ascii"], "not ascii at byte 1"),
        (["--encoding", "klingon"], "unknown encoding 'klingon'"),
        (["--encoding", "base64"], "unknown encoding 'base64'"),
    ],
)
def test_a_wrong_encoding_is_refused(capsys, flags, cause):
    Path("book.txt").write_text("Déjà", "cp1252")
    assert cause in refusal(capsys, "--file", "book.txt", *flags)


@pytest.mark.parametrize(
    ("format", "data"),
    [
        ("EPUB", archive("mimetype")),
        ("DOCX", archive("[Content_Types].xml", "word/document.xml")),
        ("PDF", b"%PDF-1.7\n%\xe2\xe3"),
        ("RTF", rb"{\rtf1\ansi Hello.}"),
        ("SRT", SRT.encode("utf-8-sig")),
        ("SRT", SRT.encode("utf-16")),
        ("SRT", f"{SRT}é".encode("cp1252")),
        ("HTML", b"<!DOCTYPE html><p>Hello."),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_format_is_named_whatever_its_suffix(capsys, format, data):
    Path("book.txt").write_bytes(data)
    assert format in refusal(capsys, "--file", "book.txt")
    assert format in refusal(capsys, f"book.{format.lower()}")


@pytest.mark.parametrize("name", ["book.txt", "my book", "mistyped.md"])
def test_a_files_name_is_not_spoken(capsys, name):
    Path("book.txt").touch(), Path("my book").touch()
    assert "put --file before it" in refusal(capsys, name)
    assert read_book(f"Open {name}", None, None) == f"Open {name}"
