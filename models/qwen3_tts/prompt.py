"""Lays a request out as the talker's rows: each a text id, with or without codes."""

from collections.abc import Sequence

import numpy as np

from omnihal.models.config import Config
from omnihal.models.qwen3_tts.talker import TalkerConfig
from omnihal.models.tokenizer import Tokenizer
from omnihal.runtime.rows import Ints

_NO_CODE = -1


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
        self._pad, self._begin, self._end = text_id("tts_pad"), text_id("tts_bos"), text_id("tts_eos")
        self._turn = text_id("im_start"), text_id("im_end")
        self._role = [text_id("im_start"), text_id("assistant"), *tokenizer.encode("\n")]
        self._tags = {
            tag: section.integer(f"codec_{tag}_id", low=0, below=talker.vocabulary)
            for tag in ("pad", "bos", "think", "nothink", "think_bos", "think_eos")
        }
        self.voices, self._languages = names("spk_id"), names("codec_language_id")
        dialects = section.section("spk_is_dialect", optional=True)
        self._dialects = {voice.lower(): str(name).lower() for voice, name in dialects.values.items() if name}
        if not set(self._dialects.values()) <= set(self._languages):
            section.refuse("spk_is_dialect", "which names a dialect that codec_language_id lacks")
        self.languages = ("auto", *(name for name in self._languages if "dialect" not in name))

    def rows(
        self, text: str, voice: str, language: str, instructions: str, text_first: bool
    ) -> tuple[Ints, Ints]:
        """The prompt, and the text ids that go with the frames after it.

        With `text_first` the prompt holds all the text. Otherwise the text runs alongside the frames.
        """
        tags, encode = self._tags, self._tokenizer.encode
        opening = self._role
        if instructions:
            opening = [
                self._turn[0],
                *encode(f"user\n{instructions}"),
                self._turn[1],
                *encode("\n"),
                *opening,
            ]
        pairs = [(id, _NO_CODE) for id in opening]
        pairs += [(self._pad, tag) for tag in (*self._language_tags(voice, language), self.voices[voice])]
        pairs.append((self._begin, tags["pad"]))
        queue = [*encode(text), self._end]
        if text_first:
            pairs += [*((id, tags["pad"]) for id in queue), (self._pad, tags["bos"])]
            queue = []
        else:
            pairs.append((queue.pop(0), tags["bos"]))
        rows = np.full((len(pairs), 1 + self._codebooks), _NO_CODE, np.int64)
        rows[:, :2] = pairs
        return rows, np.array([*queue, self._pad], np.int64)[:, None]

    def _language_tags(self, voice: str, language: str) -> Sequence[int]:
        tags = self._tags
        if language in ("auto", "chinese"):
            language = self._dialects.get(voice, language)
        if language == "auto":
            return tags["nothink"], tags["think_bos"], tags["think_eos"]
        return tags["think"], tags["think_bos"], self._languages[language], tags["think_eos"]
