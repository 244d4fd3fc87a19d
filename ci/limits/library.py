"""Inputs to the calls of a loaded model."""

import contextlib
import io
import json
import shutil
from collections.abc import Callable, Sequence
from functools import partial, reduce
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

import omnihal
from ci.limits.files import gif, jpeg, png, silent_flac, tiff, wav
from ci.limits.subject import IMAGE, MIB, SPEECH, Attempt, Case, Subject
from omnihal import cli


def refusal(call: Callable[[], object]) -> str | None:
    try:
        call()
    except omnihal.InvalidRequest as error:
        return str(error)
    return None


def text_checkpoint(folder: Path) -> Path:
    """For random weights, with a real tokenizer and a chat template."""
    folder.mkdir()
    for name in ("vocab.json", "merges.txt", "tokenizer_config.json"):
        shutil.copy(IMAGE / name, folder)
    config = json.loads((IMAGE / "config.json").read_text())["llm_config"]
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 32_768}))
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    )
    return folder


def _schema(schema: object) -> dict[str, Any]:
    return {"json_schema": schema}


def _nested(levels: int, keys: str) -> dict[str, Any]:
    return _schema(
        reduce(lambda inner, _: dict.fromkeys(keys.split(), inner), range(levels), dict[str, Any]())
    )


def _references(count: int, loop: bool = False) -> dict[str, Any]:
    links = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(count)}
    return _schema(
        {"$ref": "#/$defs/0", "$defs": links | {str(count): {"$ref": "#/$defs/0"} if loop else {}}}
    )


def _numbered(keyword: str, count: int) -> dict[str, Any]:
    return _schema({keyword: {f"p{n}": {} for n in range(count)}})


_TURN = {"role": "user", "content": "Hi"}
_CROSSED = {"allOf": [{"type": "string", "pattern": f"a{n}"} for n in range(3000)]}


class Text(Subject):
    title = "generate"
    cases: ClassVar[Sequence[Case]] = (
        Case("100 million characters", "too many for a context", lambda: {"prompt": "a" * 10**8}),
        Case("A million digits, which are tokenised", "tokens", lambda: {"prompt": "1" * 10**6}),
        Case("A million spaces", "tokens", lambda: {"prompt": " " * 10**6 + "a"}),
        Case("100,000 typed special tokens", "context", lambda: {"prompt": "<|im_end|>" * 10**5}),
        Case("100 million token ids", "context of 32768", lambda: {"prompt": np.ones(10**8, "u1")}),
        Case("10,001 messages", "most is 10000", lambda: {"prompt": [_TURN] * 10_001}),
        Case("max_tokens of 5,000 digits", "max_tokens must", lambda: {"max_tokens": 10**5000}),
        Case("65 stop strings", "at most 64", lambda: {"stop": ["a"] * 65}),
        Case("A stop of 1,025 characters", "1024", lambda: {"stop": "a" * 1025}),
        Case("21 logprobs", "0 to 20", lambda: {"logprobs": 21}),
        Case("100 million named ids", "at most 128", lambda: {"logprob_token_ids": np.ones(10**8, "u1")}),
        Case("A regex of 32,769 characters", "32768", lambda: {"regex": "a" * 32_769}),
        Case("A regex of 1,001 repetitions", "at most 1000", lambda: {"regex": "a?" * 1001}),
        Case("A regex of 1,000 nested groups", "nest", lambda: {"regex": "(" * 1000 + "a" + ")" * 1000}),
        Case("A schema of 100 MiB", "262144", lambda: _schema(" " * 100 * MIB)),
        Case("A dict that spells out to 2^50 values", "262144", lambda: _nested(50, "items not")),
        Case("A schema of 65 levels", "64 levels", lambda: _nested(64, "items")),
        Case("A schema of 100,000 levels", "64 levels", lambda: _schema("[" * 100_000)),
        Case("5,001 properties", "5000", lambda: _numbered("properties", 5001)),
        Case("101 patternProperties", "at most 100", lambda: _numbered("patternProperties", 101)),
        Case("A chain of 5,000 references", "too many", lambda: _references(5000)),
        Case("A loop of references", "cannot be used", lambda: _references(3, loop=True)),
        Case("3,000 patterns that must all match", "time or memory", lambda: _schema(_CROSSED)),
    )

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.model: Any = omnihal.load(text_checkpoint(folder / "text"), device="cpu", random_weights=True)

    def prepare(self, prompt: Any = "Hi", **options: Any) -> Attempt:
        return partial(refusal, partial(self.model.generate, prompt, **({"max_tokens": 1} | options)))

    def sample(self) -> object:
        return self.model.generate("Hi", max_tokens=3, regex="[a-z]+", temperature=0).token_ids


def _photo(data: bytes, count: int = 1) -> dict[str, Any]:
    return {"images": [data] * count}


class Images(Subject):
    title = "image"
    cases = (
        Case("A side of 8,224", "8192 a side", lambda: {"size": (8224, 32)}),
        Case("4096x4128", "area of 4096x4096", lambda: {"size": (4096, 4128)}),
        Case("4096x4096 in a context of 2,048", "context of 2048", lambda: {"size": (4096, 4096)}),
        Case("An edit of two 2K photos in that", "context of 2048", lambda: _photo(jpeg(2048), 2)),
        Case("1,001 steps", "1 to 1000", lambda: {"steps": 1001}),
        Case("100 million characters", "characters", lambda: {"prompt": "a" * 10**8}),
        Case("17 photos", "most is 16", lambda: _photo(jpeg(), 17)),
        Case("A photo of 257 MiB", "256 MiB", lambda: _photo(bytes(257 * MIB))),
        Case("A PNG of 10 billion pixels", "250,000,000", lambda: _photo(png(10**5, 10**5))),
        Case("A PNG of 1x250,000,000", "200 times", lambda: _photo(png(1, 250_000_000))),
        Case("16 PNGs of 225 million pixels", "together", lambda: _photo(png(15_000, 15_000), 16)),
        Case("One such, cut at its last row", "truncated", lambda: _photo(png(15_000, 15_000, rows=14_999))),
        Case("A PNG of a million chunks", "200,000 chunks", lambda: _photo(png(9, 9, *[b"prVt"] * 10**6))),
        Case("A JPEG of 10,000 scans", "100 progressive", lambda: _photo(jpeg(8192, scans=10_000))),
        Case("A JPEG of 10 million segments", "metadata", lambda: _photo(jpeg(segments=10**7))),
        Case("A GIF whose frame is 65535x65535", "more pixels", lambda: _photo(gif(65_535))),
        Case("A GIF with a comment of 50 MB", "metadata", lambda: _photo(gif(comment_blocks=200_000))),
        Case("A TIFF of 5,000 tags on one MiB", "metadata|damaged", lambda: _photo(tiff(5000, MIB))),
    )

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.model: Any = omnihal.load(IMAGE, device="cpu", max_context=2048)

    def prepare(self, prompt: str = "A fox.", **options: Any) -> Attempt:
        return partial(
            refusal, partial(self.model.image, prompt, **({"size": (32, 32), "steps": 1} | options))
        )

    def sample(self) -> object:
        return self.model.image("A fox.", size=(32, 32), steps=1, seed=0).image.tobytes()


class Speech(Subject):
    title = "speak"
    cases = (
        Case("1,000,004 characters", "stream_speech", lambda: {"text": "Hi. " * 250_001}),
        Case("100 million, streamed", "10,?000,?000", lambda: {"text": "a" * 10**8, "how": "stream"}),
        Case("A text file of 65 MiB", "64 MiB", lambda: {"text": "a" * 65 * MIB, "how": "file"}),
        Case("A ref_text of 10,001 characters", "10,?000", lambda: {"ref_text": "a" * 10_001}),
        Case("Instructions of 10,001 characters", "10,?000", lambda: {"instructions": "a" * 10_001}),
        Case("A reference that outgrows the context", "context", lambda: {"ref_audio": wav(59)}),
        Case("A speed of 5", "0.25 to 4", lambda: {"speed": 5}),
        Case("A voice's name of 101 characters", "100", lambda: {"text": "a" * 101, "how": "save"}),
        Case("A 10,001st voice", "10,?000 saved", lambda: {"how": "save", "saved": 10_000}),
        Case("A reference of 0.2 s", "0.3 s", lambda: {"ref_audio": wav(0.2)}),
        Case("A reference of 61 s", "60 s", lambda: {"ref_audio": wav(61)}),
        Case("An hour of silence in a small FLAC", "60 s", lambda: {"ref_audio": silent_flac(60)}),
        Case("A reference of 101 MiB", "100 MiB", lambda: {"ref_audio": wav() + bytes(101 * MIB)}),
        Case("A reference at 400 kHz", "384", lambda: {"ref_audio": wav(rate=400_000)}),
        Case("A reference of 17 channels", "16", lambda: {"ref_audio": wav(channels=17)}),
        Case(
            "An embedding of 100 million numbers",
            "speaker_embedding must",
            lambda: {"speaker_embedding": np.ones(10**8, "u1"), "ref_audio": None, "ref_text": None},
        ),
    )

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.model = omnihal.load(SPEECH / "base", device="cpu", max_context=512, voices_dir=folder)
        self._usual: dict[str, Any] = {"ref_audio": wav(), "ref_text": "Hello.", "max_frames": 2, "seed": 0}

    def prepare(self, text: str = "Hi.", how: str = "whole", **options: Any) -> Attempt:
        if how == "file":
            (file := self.folder / "text.txt").write_text(text)
            return partial(
                _command, "speak", SPEECH / "custom-voice", "--file", file, "-o", self.folder / "a.wav"
            )
        if how == "save":
            (folder := self.folder / "voices").mkdir(exist_ok=True)
            for number in range(options.get("saved", 0)):
                (folder / f"{number:064}.voice").touch()
            return partial(refusal, partial(omnihal.Voices(folder).add, text, wav()))
        call = self.model.stream_speech if how == "stream" else self.model.speak
        return partial(refusal, partial(call, text, **(self._usual | options)))

    def sample(self) -> object:
        return self.model.speak("Hi.", **self._usual).codes.tolist()


def _command(*arguments: object) -> str | None:
    with contextlib.redirect_stderr(io.StringIO()) as said:
        return said.getvalue().strip() if cli.run(list(map(str, arguments))) == cli.MISTAKE else None
