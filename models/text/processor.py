"""Checks a text request and builds its prompt. No device work."""

from collections.abc import Mapping, Sequence

import numpy as np

from omnihal.models.context import check_characters, check_tokens
from omnihal.models.detokenizer import Detokenizer
from omnihal.models.output_options import read_output_options
from omnihal.models.protocols.text import CONSTRAINTS, Prompt, TextOptions, Writes
from omnihal.models.sampling import ignores_eos, read_cache_salt
from omnihal.models.text.adjustments import read_adjustments
from omnihal.models.text.chat_format import CHAT_OPTIONS, ChatFormat, continues
from omnihal.models.text.chat_template import ChatTemplate
from omnihal.models.text.constraints import read_grammar
from omnihal.models.text.decoder import TextConfig
from omnihal.models.text.generation_config import GenerationConfig
from omnihal.models.text.messages import Message, listed, read_messages
from omnihal.models.text.reply_grammar import reply_grammar
from omnihal.models.text.reply_shape import ReplyShape
from omnihal.models.text.reply_text import ReplyText
from omnihal.models.text.sizes import SIZES
from omnihal.models.text.stop_strings import read_stop_ids, read_stops
from omnihal.models.text.tags import TAGS
from omnihal.models.tokenizer import load_tokenizer
from omnihal.runtime import checks
from omnihal.runtime.errors import InvalidRequest
from omnihal.runtime.loading.checkpoint import Checkpoint
from omnihal.runtime.loading.config import Config
from omnihal.runtime.messages import Request
from omnihal.runtime.tokens import Tokens


class TextProcessor(Writes):
    built_in_sizes = SIZES
    model_config: TextConfig
    strips_replies = False
    read_config = staticmethod(TextConfig.read)
    _default_max_tokens = 2**31 - 1
    _axes = 1
    _has_own_prompts = False

    def __init__(self, checkpoint: Checkpoint, random_weights: bool) -> None:
        self.model_config = self.read_config(Config.read(checkpoint, "config.json"))
        self.vocabulary = self.model_config.vocabulary
        self._generation = GenerationConfig.read(checkpoint)
        self._tokenizer = load_tokenizer(checkpoint, random_weights, TAGS)
        self._stop_ids = self._generation.stop_ids
        # Fine-tunes often name the end of a turn only in the tokenizer's config.
        if self._tokenizer and self._tokenizer.end_id is not None:
            self._stop_ids |= {self._tokenizer.end_id}
        if self._generation.stop_strings and self._tokenizer is None:
            self._generation.source.refuse("stop_strings", "which needs a tokenizer.json")
        self.sampling_temperature = self._generation.sampling.temperature
        self._format = None
        if self._tokenizer:
            template = None if self._has_own_prompts else ChatTemplate.load(checkpoint, self._tokenizer)
            self._format = ChatFormat(template, self._tokenizer)

    def detokenizer(self, verbatim: bool = False) -> Detokenizer:
        return Detokenizer(self._tokenizer, verbatim)

    def reply_text(self, prompt: Prompt, options: TextOptions, request: Request) -> ReplyText:
        stops, shape = read_stops(options.get("stop")), self._shape(prompt, options, request.prompt)
        constrained = shape.has_schema if shape and shape.may_call else request.grammar is not None
        # The checkpoint's stop strings end a reply as its stop tokens do, but never cut a constrained one.
        if not ignores_eos(options) and not constrained:
            stops += self._generation.stop_strings
        # After token ids or a begun message, or under a constraint, spaces at the ends are the reply's own.
        verbatim = not _is_chat(prompt) or continues(options) or constrained
        strips = self.strips_replies and not verbatim
        min_tokens = options.get("min_tokens") or 0
        skips = options.get("skip_special_tokens")
        skips = skips is None or checks.flag("skip_special_tokens", skips)
        return ReplyText(self._tokenizer, request.stop_ids, stops, min_tokens, verbatim, strips, skips, shape)

    def tokenize(self, prompt: Prompt, options: TextOptions, max_context: int) -> list[int]:
        checks.known_options(options, TextOptions)
        return list(self._prompt_tokens(prompt, options, max_context).inputs[:, 0].tolist())

    def detokenize(self, ids: Sequence[int]) -> str:
        if self._tokenizer is None:
            raise InvalidRequest("this checkpoint has no tokenizer.json, so its ids stand for no text")
        return self._tokenizer.decode(
            checks.integers("a token id", ids, 0, self.vocabulary - 1), special=True
        )

    def encode(self, text: str, max_context: int, start: bool = True) -> list[int]:
        if self._tokenizer is None:
            raise InvalidRequest("this checkpoint has no tokenizer.json; give the prompt as token ids")
        check_characters("the prompt", len(checks.text("the prompt", text)), max_context)
        return self._tokenizer.encode_prompt(text) if start else self._tokenizer.encode_markup(text)

    def token_bytes(self, id: int) -> bytes:
        id = checks.integer("a token id", id, 0, self.model_config.vocabulary - 1)
        return self._tokenizer.token_bytes(id) if self._tokenizer else b""

    def adds_text(self, id: int) -> bool:
        return self._tokenizer is not None and id not in self._tokenizer.special_ids

    def request(self, prompt: Prompt, options: TextOptions, max_context: int, streamed: bool) -> Request:
        checks.known_options(options, TextOptions)
        tokens = self._prompt_tokens(prompt, options, max_context)
        shape = self._shape(prompt, options, tokens)
        min_tokens, max_tokens = self._lengths(options, len(tokens))
        stop_ids = frozenset() if ignores_eos(options) else self._stop_ids
        stop_ids |= read_stop_ids(options.get("stop_token_ids"), self.vocabulary)
        request = Request(
            tokens,
            min(max_tokens, self._generation.token_cap),
            penalised=tokens.inputs[tokens.is_token, 0],
            adjustments=read_adjustments(options, self.vocabulary, self._generation.adjustments),
            stop_ids=stop_ids,
            min_outputs=min_tokens if stop_ids else 0,
            banned=self._generation.banned + (shape.banned if shape else ()),
            banned_first=self._generation.banned_first,
            streamed=streamed,
            output_options=read_output_options(
                options, self.model_config.vocabulary, options.get("prompt_logprobs")
            ),
            grammar=self._grammar(options, shape),
        )
        request = self._generation.sampling.apply(request, options, options.get("min_p"))
        if request.sampling[0].temperature:
            self._generation.check_sampling()
        return request

    def _lengths(self, options: TextOptions, prompt_tokens: int) -> tuple[int, int]:
        """The reply's least and greatest length. A bound that the caller sets overrides a default one."""
        least, most = options.get("min_tokens"), options.get("max_tokens")
        asked = 0 if least is None else checks.integer("min_tokens", least, 0)
        if most is None:
            most = max(self._generation.max_tokens(prompt_tokens) or self._default_max_tokens, asked)
        elif (most := checks.integer("max_tokens", most, 1)) < asked:
            raise InvalidRequest(f"min_tokens is {asked}, above the max_tokens of {most}; raise max_tokens")
        return self._generation.min_tokens(prompt_tokens) if least is None else asked, most

    def _shape(self, prompt: Prompt, options: TextOptions, tokens: Tokens) -> ReplyShape | None:
        return self._format.shape(prompt, options, tokens) if self._format and _is_chat(prompt) else None

    def _grammar(self, options: TextOptions, shape: ReplyShape | None) -> str | None:
        schema, stops = options.get("json_schema"), read_stops(options.get("stop"))
        name = next((name for name in CONSTRAINTS if options.get(name) is not None), None)
        if (name or stops) and self._tokenizer is None:
            raise InvalidRequest(f"this checkpoint has no tokenizer.json, which {name or 'stop'} needs")
        if name and ignores_eos(options):
            raise InvalidRequest(f"a reply ends where its {name} does; leave ignore_eos out")
        if shape and shape.may_call and ignores_eos(options):
            raise InvalidRequest("a reply ends where its calls to tools do; leave ignore_eos out")
        salt = read_cache_salt(options.get("cache_salt"))
        grammar = read_grammar(schema, options.get("regex"), options.get("grammar"), salt)
        return reply_grammar(shape, grammar, schema, salt) if shape else grammar

    def _prompt_tokens(self, prompt: object, options: TextOptions, max_context: int) -> Tokens:
        if isinstance(prompt, np.ndarray) and prompt.ndim == 1:
            check_tokens("the prompt", len(prompt), max_context, self.model_config.max_context)
            prompt = prompt.tolist()
        if not isinstance(prompt, str | list | tuple):
            raise InvalidRequest(
                f"the prompt must be a string, or a list of messages or ids, not {type(prompt).__name__}"
            )
        if not (prompt.strip() if isinstance(prompt, str) else prompt):
            raise InvalidRequest("the prompt is empty")
        if not _is_chat(prompt):
            given = (
                ["images"] if listed(options.get("images")) else [n for n in CHAT_OPTIONS if options.get(n)]
            )
            if given:
                raise InvalidRequest(
                    f"a prompt of token ids has no place for {given[0]}; give text or messages"
                )
            return self._from_ids(prompt, max_context)
        if self._format is None:
            raise InvalidRequest("this checkpoint has no tokenizer.json; give the prompt as token ids")
        messages = read_messages(prompt, options.get("images"), max_context)
        if not self.reads_images and any(message.images for message in messages):
            raise InvalidRequest("this model reads only text; leave images out")
        messages, variables = self._format.turns(messages, options)
        if self._format.template is None:
            return self._chat(messages, isinstance(prompt, str), max_context)
        ids = self._format.encode(messages, variables, continues(options), max_context)
        return self._from_ids(ids, max_context)

    def _chat(self, messages: Sequence[Message], bare: bool, max_context: int) -> Tokens:
        """With no chat template. `bare` says that the caller gave one string, which is the whole prompt."""
        assert self._tokenizer is not None
        if not bare:
            raise InvalidRequest("this checkpoint has no chat template; give a string or token ids")
        return self._from_ids(self._tokenizer.encode_prompt(messages[0].content), max_context)

    def _from_ids(self, ids: Sequence[object], max_context: int) -> Tokens:
        if not ids:
            raise InvalidRequest("the prompt is empty once templated and tokenised; check its roles")
        check_tokens("the prompt", len(ids), max_context, self.model_config.max_context)
        tokens = checks.integers("a token id", ids, 0, self.model_config.vocabulary - 1)
        return Tokens.causal(np.array(tokens, np.int64)[:, None], self._axes)


def _is_chat(prompt: Sequence[object]) -> bool:
    return isinstance(prompt, str) or isinstance(prompt[0], Mapping)
