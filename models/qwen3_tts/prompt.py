"""Lays a request out as the talker's tokens: each a text id, with or without codes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from omnihal.models.qwen3_tts.talker import TalkerConfig
from omnihal.models.tokenizer import Tokenizer
from omnihal.runtime.errors import CheckpointError
from omnihal.runtime.loading.config import Config
from omnihal.runtime.tokens import Ints, Tokens

RELEASED_VOICES = ("serena", "vivian", "uncle_fu", "ryan", "aiden", "ono_anna", "sohee", "eric", "dylan")

_NO_CODE = -1


@dataclass(frozen=True)
class Voicing:
    """All of a prompt but its text."""

    opening: Ints
    """The tokens for the instructions, the language and the voice."""
    vectors: Mapping[int, NDArray[np.float32]]
    text_first: bool
    ref_text: tuple[int, ...]
    ref_codes: Ints | None

    @property
    def code_tokens(self) -> int:
        return 1 + (0 if self.ref_codes is None else len(self.ref_codes))


class PromptLayout:
    def __init__(self, config: Config, talker: TalkerConfig, tokenizer: Tokenizer) -> None:
        section = config.section("talker_config")

        def text_id(name: str) -> int:
            return config.integer(f"{name}_token_id", low=0, below=talker.text_vocabulary)

        def names(key: str) -> dict[str, int]:
            table = section.section(key, optional=True)
            return {
                name.lower(): table.integer(name, low=0, below=talker.vocabulary) for name in table.values
            }

        self._tokenizer, self._codebooks = tokenizer, talker.codebooks
        self._text_vocabulary = talker.text_vocabulary
        self.pad, self._begin, self.end = text_id("tts_pad"), text_id("tts_bos"), text_id("tts_eos")
        self._turn = text_id("im_start"), text_id("im_end")
        self._role = [text_id("im_start"), text_id("assistant"), *self.encode("\n")]
        self._tags = {
            tag: section.integer(f"codec_{tag}_id", low=0, below=talker.vocabulary)
            for tag in ("pad", "bos", "think", "nothink", "think_bos", "think_eos")
        }
        voices, self._languages = names("spk_id"), names("codec_language_id")
        self.voices = {name: voices[name] for name in (*RELEASED_VOICES, *sorted(voices)) if name in voices}
        """The released voices, then others by name, in any order of the config. The first is the default."""
        dialects = section.section("spk_is_dialect", optional=True)
        self._dialects = {voice.lower(): str(name).lower() for voice, name in dialects.values.items() if name}
        if not set(self._dialects.values()) <= set(self._languages):
            section.refuse("spk_is_dialect", "which names a dialect that codec_language_id lacks")
        self.languages = ("auto", *(name for name in self._languages if "dialect" not in name))

    def encode(self, text: str) -> list[int]:
        ids = self._tokenizer.encode_literal(text)
        if max(ids, default=0) >= self._text_vocabulary:
            raise CheckpointError("the checkpoint's tokenizer gives ids that its text embedding lacks")
        return ids

    def voicing(
        self,
        voice: str | NDArray[np.float32] | None,
        language: str,
        instructions: str,
        text_first: bool,
        ref_text: str,
        ref_codes: Ints | None,
    ) -> Voicing:
        """`voice` is a name, a speaker embedding, or None for one that the instructions describe."""
        turn = []
        if instructions:
            turn = [self._turn[0], *self.encode(f"user\n{instructions}"), self._turn[1], *self.encode("\n")]
        pairs = [(id, _NO_CODE) for id in (*turn, *self._role)]
        name, vectors = voice if isinstance(voice, str) else "", {}
        pairs += [(self.pad, tag) for tag in self._language_tags(name, language)]
        if isinstance(voice, np.ndarray):
            vectors[len(pairs)] = voice
        if voice is not None:
            pairs.append((self.pad, self.voices[name] if name else _NO_CODE))
        pairs.append((self._begin, self._tags["pad"]))
        opening = self._blank_tokens(len(pairs))
        opening[:, :2] = pairs
        return Voicing(opening, vectors, text_first, tuple(self.encode(ref_text)), ref_codes)

    def tokens(self, voicing: Voicing, text: Sequence[int]) -> tuple[Tokens, list[int]]:
        """The prompt, and the text tokens that are streamed in after it, one with each frame.

        With `text_first` the prompt holds all the text. Otherwise the text runs alongside the codes.
        """
        queue, spoken = [*voicing.ref_text, *text], self._blank_tokens(voicing.code_tokens)
        spoken[:, 0], spoken[0, 1] = self.pad, self._tags["bos"]
        if voicing.ref_codes is not None:
            spoken[1:, 1:] = voicing.ref_codes
        read = self._blank_tokens(len(queue) * voicing.text_first)
        if voicing.text_first:
            read[:, 0], read[:, 1], queue = queue, self._tags["pad"], []
        else:
            spoken[: len(queue), 0], queue = queue[: len(spoken)], queue[len(spoken) :]
        prompt = Tokens.causal(np.concatenate([voicing.opening, read, spoken]))
        return replace(prompt, vectors=voicing.vectors), queue

    def length(self, voicing: Voicing, text: int) -> int:
        """The prompt and the streamed text tokens together, for a text of this many ids."""
        text, codes = text + len(voicing.ref_text), voicing.code_tokens
        return len(voicing.opening) + (text + codes if voicing.text_first else max(text, codes))

    def text_in_prompt(self, voicing: Voicing) -> int:
        """How many of the text's ids the prompt takes, where the text runs alongside the codes."""
        return voicing.code_tokens - len(voicing.ref_text)

    def _blank_tokens(self, count: int) -> Ints:
        return np.full((count, 1 + self._codebooks), _NO_CODE, np.int64)

    def _language_tags(self, voice: str, language: str) -> Sequence[int]:
        tags = self._tags
        if language in ("auto", "chinese"):
            language = self._dialects.get(voice, language)
        if language == "auto":
            return tags["nothink"], tags["think_bos"], tags["think_eos"]
        return tags["think"], tags["think_bos"], self._languages[language], tags["think_eos"]
