"""Finds the names of models, and of their parts, in code that must know none."""

import re
from collections.abc import Iterator

from ci.boundary.violation import Violation

_NAME = re.compile(
    r"qwen|llama|smol_?lm|sense_?nova|mistral|gemma\d*\b|whisper|talker|predictor|vocoder|\btts\b"
)
_WORD_BREAK = re.compile(r"_|(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")


def model_names(path: str, source: str) -> Iterator[Violation]:
    """Reads the text, since a comment or a file's name can name a model too."""
    for number, line in [(1, path), *enumerate(source.split("\n"), 1)]:
        if match := _NAME.search(line.lower()) or _NAME.search(_WORD_BREAK.sub(" ", line).lower()):
            yield Violation(path, number, "model-name", match[0])
