"""Checks a text request and builds its prompt. No device work."""

from collections.abc import Mapping, Sequence

import numpy as np

from omnihal.models.context import check_characters, check_tokens
from omnihal.models.photos import Photo
from omnihal.models.readings import ReadingOptions, read_wanted
from omnihal.models.sampling import SamplingDefaults, SamplingOptions, ignores_eos, read_sampler
from omnihal.models.text.chat_template import ChatTemplate
from omnihal.models.text.constraints import read_grammar
from omnihal.models.text.decoder import TextBlueprint
from omnihal.models.text.detokenizer import Detokenizer
from omnihal.models.text.messages import Message, Prompt, listed, read_messages
from omnihal.models.text.stop_strings import read_stops
from omnihal.models.tokenizer import load_tokenizer
from omnihal.runtime import checks
from omnihal.runtime.checkpoint import Checkpoint
from omnihal.runtime.config import Config
from omnihal.runtime.errors import InvalidRequest
from omnihal.runtime.messages import Request, Sampling
from omnihal.runtime.rows import Rows


class TextOptions(SamplingOptions, ReadingOptions, total=False):
    images: Photo | Sequence[Photo] | None
    max_tokens: int | None
    stop: str | Sequence[str] | None
    prompt_logprobs: int | None
    json_schema: Mapping[str, object] | str | type | None
    regex: str | None


class TextFrontEnd:
    strips_replies = False
    _read_blueprint = staticmethod(TextBlueprint.read)
    _default_max_tokens = 2**31 - 1
    _axes = 1
    _has_own_prompts = False

    def __init__(self, checkpoint: Checkpoint, random_weights: bool) -> None:
        config = Config.read(checkpoint, "config.json")
        generation = Config.read(checkpoint, "generation_config.json", optional=True)
        self.blueprint = self._read_blueprint(config)
        self._tokenizer = load_tokenizer(checkpoint, random_weights)
        self._defaults = SamplingDefaults(
            (read_sampler(generation, "do_sample", "", Sampling()),),
            generation.number("repetition_penalty", 1.0),
        )
        self._stop_ids = frozenset(generation.integers("eos_token_id", config.integers("eos_token_id", ())))
        self._max_tokens = generation.integer("max_new_tokens", self._default_max_tokens)
        self._template = None
        if self._tokenizer and not self._has_own_prompts:
            self._template = ChatTemplate.load(checkpoint, self._tokenizer)

    def close(self) -> None:
        if self._template:
            self._template.close()

    def detokenizer(self, verbatim: bool = False) -> Detokenizer:
        return Detokenizer(self._tokenizer, verbatim)

    def encode(self, text: str, max_context: int) -> list[int]:
        """A prompt with no chat template around it."""
        if self._tokenizer is None:
            raise InvalidRequest("this checkpoint has no tokenizer.json; give the prompt as token ids")
        check_characters("the prompt", len(checks.text("the prompt", text)), max_context)
        return self._tokenizer.encode(text, whole_prompt=True)

    def token_bytes(self, id: int) -> bytes:
        id = checks.integer("a token id", id, 0, self.blueprint.vocabulary - 1)
        return self._tokenizer.token_bytes(id) if self._tokenizer else b""

    def request(self, prompt: Prompt, options: TextOptions, max_context: int, streamed: bool) -> Request:
        checks.known_options(options, TextOptions)
        max_tokens = options.get("max_tokens")
        rows = self._rows(prompt, options.get("images"), max_context)
        request = Request(
            rows,
            self._max_tokens if max_tokens is None else checks.integer("max_tokens", max_tokens, 1),
            penalised=rows.inputs[rows.is_token, 0],
            stop_ids=frozenset() if ignores_eos(options) else self._stop_ids,
            streamed=streamed,
            wanted=read_wanted(options, self.blueprint.vocabulary, options.get("prompt_logprobs")),
            grammar=self._grammar(options),
        )
        return self._defaults.apply(request, options)

    def _grammar(self, options: TextOptions) -> str | None:
        schema, regex, stops = (
            options.get("json_schema"),
            options.get("regex"),
            read_stops(options.get("stop")),
        )
        name = "json_schema" if schema is not None else "regex" if regex is not None else None
        if (name or stops) and self._tokenizer is None:
            raise InvalidRequest(f"this checkpoint has no tokenizer.json, which {name or 'stop'} needs")
        if name and stops:
            raise InvalidRequest(f"a stop string could cut a reply short of its {name}; leave stop out")
        if name and ignores_eos(options):
            raise InvalidRequest(f"a reply ends where its {name} does; leave ignore_eos out")
        return read_grammar(schema, regex)

    def _rows(self, prompt: object, images: object, max_context: int) -> Rows:
        if isinstance(prompt, np.ndarray) and prompt.ndim == 1:
            check_tokens("the prompt", len(prompt), max_context, self.blueprint.max_context)
            prompt = prompt.tolist()
        if not isinstance(prompt, str | list | tuple):
            raise InvalidRequest(
                f"the prompt must be a string, or a list of messages or ids, not {type(prompt).__name__}"
            )
        if not (prompt.strip() if isinstance(prompt, str) else prompt):
            raise InvalidRequest("the prompt is empty")
        if not isinstance(prompt, str) and not isinstance(prompt[0], Mapping):
            if listed(images):
                raise InvalidRequest("a prompt of token ids has no place for images; give text or messages")
            return self._token_rows(prompt, max_context)
        if self._tokenizer is None:
            raise InvalidRequest("this checkpoint has no tokenizer.json; give the prompt as token ids")
        return self._chat(read_messages(prompt, images, max_context), isinstance(prompt, str), max_context)

    def _chat(self, messages: Sequence[Message], bare: bool, max_context: int) -> Rows:
        """`bare` says that the caller gave one string."""
        assert self._tokenizer is not None
        if any(message.images for message in messages):
            raise InvalidRequest("this model reads only text; leave images out")
        if self._template:
            ids = self._template.encode(
                [{"role": m.role, "content": m.content} for m in messages], max_context
            )
        elif bare:
            ids = self._tokenizer.encode(messages[0].content, whole_prompt=True)
        else:
            raise InvalidRequest("this checkpoint has no chat template; give a string or token ids")
        return self._token_rows(ids, max_context)

    def _token_rows(self, ids: Sequence[object], max_context: int) -> Rows:
        if not ids:
            raise InvalidRequest("the prompt is empty once templated and tokenised; check its roles")
        check_tokens("the prompt", len(ids), max_context, self.blueprint.max_context)
        tokens = [checks.integer("a token id", id, 0, self.blueprint.vocabulary - 1) for id in ids]
        return Rows.causal(np.array(tokens, np.int64)[:, None], self._axes)
