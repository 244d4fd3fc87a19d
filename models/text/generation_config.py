"""What a checkpoint's generation_config.json asks of text replies: applied, or refused by name."""

from dataclasses import dataclass

from omnihal.models.sampling import SamplingDefaults, read_sampler
from omnihal.models.text.adjustments import read_penalty
from omnihal.models.text.stop_strings import read_stops
from omnihal.runtime.errors import InvalidRequest
from omnihal.runtime.loading.checkpoint import Checkpoint
from omnihal.runtime.loading.config import Config
from omnihal.runtime.loading.overrides import TOKEN_CAP
from omnihal.runtime.messages import Adjustments, Sampling

_FILE = "generation_config.json"
_DEFAULT_TOP_K = 50  # transformers leaves this value out when it saves a config.
_UNSET_MAX_LENGTH = 20  # transformers 4 wrote this value into configs whose author had set none.

# By key, the values that ask for nothing. Keys that only tune one of these features are ignored.
_UNIMPLEMENTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("num_beams", "guidance_scale", "encoder_repetition_penalty"), (1,)),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "token_healing"), (0,)),
    **dict.fromkeys(("sequence_bias", "force_words_ids", "constraints", "dola_layers"), ([], {})),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "max_time", "watermarking_config"), ()),
    "exponential_decay_length_penalty": (),
}
_UNIMPLEMENTED_IF_GREEDY: dict[str, tuple[object, ...]] = {"penalty_alpha": (0,)}
_UNIMPLEMENTED_IF_SAMPLED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff"), (0,)),
    "typical_p": (1,),
    "top_h": (),
}


@dataclass(frozen=True)
class GenerationConfig:
    source: Config
    sampling: SamplingDefaults
    adjustments: Adjustments
    stop_ids: frozenset[int]
    stop_strings: tuple[str, ...]
    banned: tuple[tuple[int, ...], ...]
    """Runs of ids that a reply may not complete."""
    banned_first: frozenset[int]
    max_new_tokens: int | None
    max_length: int | None
    """Of the prompt and the reply together, as is `min_length`."""
    min_new_tokens: int | None
    min_length: int
    token_cap: int
    """Of any reply, whatever its request asks for."""

    @staticmethod
    def read(checkpoint: Checkpoint) -> "GenerationConfig":
        """A checkpoint that has no such file keeps these keys in config.json."""
        model = Config.read(checkpoint, "config.json")
        config = Config.read(checkpoint, _FILE) if checkpoint.has(_FILE) else model
        samples = config.flag("do_sample")
        _refuse(config, _UNIMPLEMENTED | (_UNIMPLEMENTED_IF_SAMPLED if samples else _UNIMPLEMENTED_IF_GREEDY))
        sampler = read_sampler(config, "do_sample", "", Sampling(top_k=_DEFAULT_TOP_K if samples else 0))
        if (min_p := config.number("min_p", 0.0)) > 1:
            config.refuse("min_p", "which is not from 0 to 1")
        stop_ids = frozenset(config.integers("eos_token_id", model.integers("eos_token_id", ())))
        max_length = config.integer("max_length", _UNSET_MAX_LENGTH)
        return GenerationConfig(
            config,
            SamplingDefaults(
                (Sampling(sampler.temperature, sampler.top_k, sampler.top_p, min_p),),
                config.number("repetition_penalty", 1.0),
                config.number("temperature", 1.0) or 1.0,
            ),
            Adjustments(_penalty(config, "presence_penalty"), _penalty(config, "frequency_penalty")),
            stop_ids,
            _stop_strings(config),
            (*((id,) for id in config.integers("suppress_tokens", ())), *_bad_words(config, stop_ids)),
            frozenset(config.integers("begin_suppress_tokens", ())),
            config.integer("max_new_tokens") if config.has("max_new_tokens") else None,
            None if max_length == _UNSET_MAX_LENGTH else max_length,
            config.integer("min_new_tokens", low=0) if config.has("min_new_tokens") else None,
            config.integer("min_length", 0, low=0),
            config.integer(TOKEN_CAP, 2**31 - 1),
        )

    def max_tokens(self, prompt_tokens: int) -> int | None:
        if self.max_new_tokens is not None or self.max_length is None:
            return self.max_new_tokens
        if prompt_tokens >= self.max_length:
            raise InvalidRequest(
                f"the prompt has {prompt_tokens} tokens, and the max_length of {self.max_length} in "
                f"{self.source.file} must hold the reply too; shorten it, or set max_tokens"
            )
        return self.max_length - prompt_tokens

    def min_tokens(self, prompt_tokens: int) -> int:
        return max(self.min_length - prompt_tokens, 0) if self.min_new_tokens is None else self.min_new_tokens

    def check_sampling(self) -> None:
        """For a request that samples from a checkpoint that is greedy by default."""
        _refuse(self.source, _UNIMPLEMENTED_IF_SAMPLED, "set temperature to 0, or ")


def _refuse(config: Config, keys: dict[str, tuple[object, ...]], other_way: str = "") -> None:
    for key, neutral in keys.items():
        if config.has(key) and config.values[key] not in neutral:
            config.refuse(
                key,
                f"which omnihal does not implement; {other_way}remove that key from the file "
                "(`hf download MODEL --local-dir FOLDER` gives a copy to edit)",
            )


def _penalty(config: Config, key: str) -> float:
    try:
        return read_penalty(key, config.values[key]) if config.has(key) else 0.0
    except InvalidRequest as error:
        config.refuse(key, f"and {error}")


def _stop_strings(config: Config) -> tuple[str, ...]:
    try:
        return read_stops(config.values.get("stop_strings"))
    except InvalidRequest as error:
        config.refuse("stop_strings", f"and {error}")


def _bad_words(config: Config, stop_ids: frozenset[int]) -> list[tuple[int, ...]]:
    """As in transformers, a bad word that is just a stop token is allowed."""
    words = config.values.get("bad_words_ids") or []
    if not isinstance(words, list) or not all(
        isinstance(word, list) and word and all(type(id) is int and 0 <= id < 2**31 for id in word)
        for word in words
    ):
        config.refuse("bad_words_ids", "which is not a list of lists of ids")
    return [tuple(word) for word in words if len(word) > 1 or word[0] not in stop_ids]
