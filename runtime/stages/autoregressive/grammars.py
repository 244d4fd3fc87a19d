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
from time import thread_time
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from omnihal.platforms.errors import describe
from omnihal.runtime.confined import Confined, Raised, TooCostly
from omnihal.runtime.errors import EngineError, InvalidRequest
from omnihal.runtime.layers.pipeline import TokenBytes

T = TypeVar("T")

# Otherwise llguidance writes out all the text that a grammar forces, and nothing bounds the time for that.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
_HEADER = f"{_OPTIONS}start: "
_CUSTOM = "\n// The caller's own.\n"
# Given a free choice of whitespace, a small model may write nothing else.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LONGEST_TOKEN = 255  # Bytes. llguidance can fail on a longer one, and shorter ones make up the same text.
_MOST_ITEMS = 21_000  # Enough for 5,000 optional properties in one object.
_MOST_SECONDS_A_TOKEN = 0.05  # Of the processor's time. A usual grammar takes microseconds.
_DEAD_END = "no text that the model can write matches it"
_TRIALS = threading.Semaphore(4)  # Each may take all the memory that a confined process is allowed.


def _llguidance() -> Any:
    try:
        import llguidance
    except ImportError as error:
        raise InvalidRequest("constraints and tools need llguidance; pip install llguidance") from error
    return llguidance


def json_grammar(schema: Mapping[str, object], cache_salt: bytes = b"") -> str:
    return _checked("json_schema", _HEADER + json_rule(schema), cache_salt)


def regex_grammar(regex: str, cache_salt: bytes = b"") -> str:
    return _checked("regex", f"{_HEADER}/{_llguidance().regex_to_lark(regex, 'd')}/", cache_salt)


@lru_cache(maxsize=64)
def custom_grammar(text: str, cache_salt: bytes = b"") -> str:
    """From Lark or GBNF. Our options come last, and so override any that it sets."""
    _llguidance()
    try:
        lark = _confined("grammar", "grammar_to_lark.py", text.removeprefix("\ufeff"))
    except Raised as error:
        cause = str(error).partition(": ")[2]
        raise InvalidRequest(f"grammar has no Lark rule 'start:', and is not GBNF: {cause}") from None
    return _checked("grammar", lark + _CUSTOM + _OPTIONS, cache_salt)


def json_rule(schema: Mapping[str, object]) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': _JSON_LAYOUT})}"


def nested_rule(grammar: str) -> str:
    return f"%lark {{\n{grammar}\n}}"


def composed_grammar(
    name: str, start: str, rules: Mapping[str, str], tokens: Mapping[str, int], cache_salt: bytes
) -> str:
    """From Lark `rules` by name. Each of `tokens` is a rule too, for one id. `name` is for errors."""
    grammar = _HEADER + start + "".join(f"\n{rule}: {body}" for rule, body in rules.items())
    # The check knows only single bytes, so control characters stand in for the tokens.
    _checked(name, grammar + "".join(f"\n{rule}: <[{n}]>" for n, rule in enumerate(tokens)), cache_salt)
    return grammar + "".join(f"\n{rule}: <[{id}]>" for rule, id in tokens.items())


@lru_cache(maxsize=64)
def _checked(name: str, grammar: str, cache_salt: bytes) -> str:
    """Compiles it over single bytes, which finds every fault that does not depend on the model.

    The salt is part of the cache's key, so that a quick answer tells no caller what another has sent.
    """
    tokenizer = _tokenizer([bytes([byte]) for byte in range(256)])
    try:
        _confined(name, "grammar_trial.py", grammar, _parser_limits(grammar))
    except Raised as error:
        raise EngineError(f"the process that checks a constraint failed: {error}") from None
    try:
        Matcher(tokenizer, grammar, frozenset())
    except EngineError as error:
        raise InvalidRequest(f"{name} cannot be used: {error}") from None
    return grammar


def _confined(name: str, script: str, *arguments: object) -> Any:
    try:
        with _TRIALS, closing(Confined(Path(__file__).with_name(script))) as call:
            return call(*arguments)
    except TooCostly as error:
        raise InvalidRequest(f"{name} {error} to compile; simplify it") from None


def _parser_limits(grammar: str) -> dict[str, int]:
    """Each optional property that may come next takes four of the parser's items, and nine characters.

    A short grammar, or a caller's own, keeps llguidance's limits, which bound a step of an ambiguous one.
    """
    items = 2000 if _CUSTOM in grammar else min(max(len(grammar) // 2, 2000), _MOST_ITEMS)
    return {"max_items_in_row": items, "step_max_items": 25 * items}


def is_slow(grammar: str) -> bool:
    """A mask costs about 30 ms for each thousand properties that may come next, and each is a JSON key.

    What a caller's own grammar costs cannot be told from its text.
    """
    return grammar.count('": ') > 1000 or _CUSTOM in grammar


def in_background(function: Callable[[], T]) -> "Future[T]":
    """On a thread of its own. llguidance lets go of the interpreter, except while it consumes a token."""
    future: Future[T] = Future()

    def work() -> None:
        try:
            future.set_result(function())
        except BaseException as error:  # A panic in Rust is not an Exception.
            future.set_exception(error if isinstance(error, InvalidRequest) else EngineError(describe(error)))

    threading.Thread(target=work, name="omnihal grammar", daemon=False).start()
    return future


def mask_words(vocabulary: int) -> int:
    return vocabulary // 32 + 1  # With a bit for llguidance's end token.


def mask_ids(mask: NDArray[np.int32]) -> NDArray[np.int32]:
    """Those that it allows, in rising order. Most masks have few words that are not zero."""
    words = np.flatnonzero(mask)
    bits = np.flatnonzero(np.unpackbits(mask[words].view(np.uint8), bitorder="little"))
    return (words[bits // 32] * 32 + bits % 32).astype(np.int32)


class _Vocabulary:
    """What llguidance reads. Its end token is an extra one, which stands for each of a request's stops."""

    bos_token_id = None

    def __init__(self, token_bytes: Sequence[bytes]) -> None:
        self.tokens = [*(s if len(s) <= _LONGEST_TOKEN else b"" for s in token_bytes), b"\xff<end>"]
        self.eos_token_id = len(token_bytes)
        self.special_token_ids = [self.eos_token_id]

    def __call__(self, text: bytes) -> list[int]:
        """Only forced text is ever tokenised, and there is none."""
        return []


def _tokenizer(token_bytes: Sequence[bytes]) -> Any:
    library = _llguidance()
    return library.LLTokenizer(library.TokenizerWrapper(_Vocabulary(token_bytes)))


class Matcher:
    """Its state lives on the host, so a preemption leaves it alone."""

    def __init__(self, tokenizer: Any, grammar: str, stop_ids: frozenset[int]) -> None:
        library = _llguidance()
        limits = library.LLParserLimits(**_parser_limits(grammar))
        self._matcher = library.LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
        self._end, self._is_custom = tokenizer.eos_token, _CUSTOM in grammar
        self._stop_ids = [id for id in stop_ids if id < self._end]
        self._look_ahead()

    def __copy__(self) -> "Matcher":
        twin = object.__new__(Matcher)
        vars(twin).update(vars(self), _matcher=self._matcher.deep_copy())
        return twin

    def advance(self, id: int) -> None:
        """Takes an id that is not a stop."""
        if self._is_custom:
            self._consume_within_limit(id)
        else:
            self._matcher.consume_token(id)
        self._look_ahead()

    def _consume_within_limit(self, id: int) -> None:
        """A token holds the interpreter, for a time that an ambiguous grammar makes grow with the text."""
        start = thread_time()
        self._matcher.consume_token(id)
        if thread_time() - start > _MOST_SECONDS_A_TOKEN:
            raise EngineError("its text can be parsed in too many ways; make the grammar unambiguous")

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
    """Compiles off the engine's thread."""

    def __init__(self, token_bytes: TokenBytes) -> None:
        self._token_bytes = token_bytes
        self._tokenizer: Any = None
        self._lock = threading.Lock()

    def warm_up(self) -> None:
        with suppress(InvalidRequest):  # Only the requests that need what is missing should hear of it.
            self._vocabulary()

    def compile(self, grammar: str, stop_ids: frozenset[int]) -> "Future[Matcher]":
        return in_background(lambda: Matcher(self._vocabulary(), grammar, stop_ids))

    def spell(self, id: int) -> bytes:
        """Empty for an id that is no text."""
        return bytes(self._vocabulary().decode_bytes([id]))

    def _vocabulary(self) -> Any:
        with self._lock:
            if self._tokenizer is None:
                _llguidance()  # Before the tokenizer's files are read for nothing.
                self._tokenizer = _tokenizer(self._token_bytes())
            return self._tokenizer
