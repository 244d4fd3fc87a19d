"""Follows a request's outputs through its grammar, with llguidance, and says which ids may come next."""

import json
import re
import textwrap
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from omnihal.platforms.errors import describe
from omnihal.runtime.confined import Confined, Raised, TooCostly
from omnihal.runtime.errors import EngineError, InvalidRequest

Spellings = Callable[[], Sequence[bytes]]
"""Reads the bytes of each id of a model. They are empty for an id that is no text."""

# Otherwise llguidance spells out all the text that a grammar forces, and nothing bounds the time for that.
_HEADER = '%llguidance {"no_forcing": true}\nstart: '
# Given a free choice of whitespace, a small model may write nothing else.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LONGEST_TOKEN = 255  # Bytes. llguidance can fail on a longer one, and shorter ones spell the same text.
_DEAD_END = "no text that the model can write matches it"
_TRIALS = threading.Semaphore(4)  # Each may take all the memory that a confined process is allowed.


def _llguidance() -> Any:
    try:
        import llguidance
    except ImportError as error:
        raise InvalidRequest("json_schema and regex need llguidance; pip install llguidance") from error
    return llguidance


def json_grammar(schema: Mapping[str, object]) -> str:
    source = json.dumps({**schema, "x-guidance": _JSON_LAYOUT})
    return _checked("json_schema", f"{_HEADER}%json {source}")


def regex_grammar(regex: str) -> str:
    return _checked("regex", f"{_HEADER}/{_llguidance().regex_to_lark(regex, 'd')}/")


@lru_cache(maxsize=64)
def _checked(name: str, grammar: str) -> str:
    """Compiles it over single bytes, which finds every fault that does not depend on the model."""
    tokenizer = _tokenizer([bytes([byte]) for byte in range(256)])
    try:
        with _TRIALS, closing(Confined(Path(__file__).with_name("grammar_trial.py"))) as trial:
            trial(grammar)
    except TooCostly as error:
        raise InvalidRequest(f"{name} {error} to compile; simplify it") from None
    except Raised as error:
        raise EngineError(f"the process that checks a constraint failed: {error}") from None
    try:
        Matcher(tokenizer, grammar, frozenset())
    except EngineError as error:
        raise InvalidRequest(f"{name} cannot be used: {error}") from None
    return grammar


def mask_words(vocabulary: int) -> int:
    return vocabulary // 32 + 1  # With a bit for llguidance's end token.


class _Vocabulary:
    """What llguidance reads. Its end token is an extra one, which stands for each of a request's stops."""

    bos_token_id = None

    def __init__(self, spellings: Sequence[bytes]) -> None:
        self.tokens = [*(s if len(s) <= _LONGEST_TOKEN else b"" for s in spellings), b"\xff<end>"]
        self.eos_token_id = len(spellings)
        self.special_token_ids = [self.eos_token_id]

    def __call__(self, text: bytes) -> list[int]:
        """Only forced text is ever tokenised, and there is none."""
        return []


def _tokenizer(spellings: Sequence[bytes]) -> Any:
    library = _llguidance()
    return library.LLTokenizer(library.TokenizerWrapper(_Vocabulary(spellings)))


class Matcher:
    """Its state lives on the host, so a preemption leaves it alone."""

    def __init__(self, tokenizer: Any, grammar: str, stop_ids: frozenset[int]) -> None:
        library = _llguidance()
        self._matcher = library.LLMatcher(tokenizer, grammar, log_level=0)
        self._end = tokenizer.eos_token
        self._stop_ids = [id for id in stop_ids if id < self._end]
        self._look_ahead()

    def advance(self, id: int) -> None:
        """Takes an id that is not a stop."""
        self._matcher.consume_token(id)
        self._look_ahead()

    def _look_ahead(self) -> None:
        words = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)[: mask_words(self._end)].copy()
        if self._matcher.is_error():
            raise EngineError(_cause(self._matcher.get_error()))
        may_end = bool(words[self._end // 32] >> self._end % 32 & 1)
        for id, allowed in [(self._end, False), *((id, may_end) for id in self._stop_ids)]:
            bit = np.uint32(1 << id % 32)
            words[id // 32] = words[id // 32] | bit if allowed else words[id // 32] & ~bit
        self.mask = words.view(np.int32)
        """Bit `id % 32` of word `id // 32` is set if that id may come next."""
        self.exhausted = not words.any()
        """The text is complete, and the model has no stop to say so with."""
        if self.exhausted and not may_end:
            raise EngineError(_DEAD_END)


def _cause(message: str) -> str:
    """Without llguidance's dump of its state and of the grammar, or its advice on options that we fix."""
    if message.startswith("NoExtension"):
        return _DEAD_END
    if "grammar.symbols.len()" in message:
        return "schema too large"
    message = re.split(r"\n +\d+ \| |\n<(?:state|backtrace)>|\. Enable '", message)[0]
    message = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", message)
    return textwrap.shorten(message.rpartition("\nerror: ")[2], 300)


class Grammars:
    """Compiles off the engine's thread. llguidance lets go of the interpreter while it does."""

    def __init__(self, spellings: Spellings) -> None:
        self._spellings = spellings
        self._tokenizer: Any = None
        self._lock = threading.Lock()

    def warm_up(self) -> None:
        with suppress(InvalidRequest):  # Only the requests that need what is missing should hear of it.
            self._vocabulary()

    def compile(self, grammar: str, stop_ids: frozenset[int]) -> "Future[Matcher]":
        future: Future[Matcher] = Future()

        def work() -> None:
            try:
                future.set_result(Matcher(self._vocabulary(), grammar, stop_ids))
            except BaseException as error:  # A panic in Rust is not an Exception.
                future.set_exception(EngineError(describe(error)))

        threading.Thread(target=work, name="omnihal grammar", daemon=False).start()
        return future

    def _vocabulary(self) -> Any:
        with self._lock:
            if self._tokenizer is None:
                _llguidance()  # Before the tokenizer's files are read for nothing.
                self._tokenizer = _tokenizer(self._spellings())
            return self._tokenizer
