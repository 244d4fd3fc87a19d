"""Checks a request to read or draw images, and builds its prompts. No device work."""

from collections.abc import Sequence
from itertools import pairwise

from omnihal.models.context import check_characters, check_tokens
from omnihal.models.sensenova.blueprint import ImageBlueprint
from omnihal.models.sensenova.denoiser import StepSettings
from omnihal.models.sensenova.guidance import Prefix
from omnihal.models.sensenova.inputs import (
    LARGEST_INPUT,
    SMALLEST_TO_EDIT,
    SMALLEST_TO_READ,
    Input,
    fit,
    read_inputs,
)
from omnihal.models.sensenova.options import ImageOptions, Order, read_order
from omnihal.models.sensenova.prompts import ROLES, Prompts, grid
from omnihal.models.text.detokenizer import Detokenizer
from omnihal.models.text.front_end import TextFrontEnd
from omnihal.models.text.messages import Message
from omnihal.runtime import checks
from omnihal.runtime.checkpoint import Checkpoint
from omnihal.runtime.errors import CheckpointError, InvalidRequest
from omnihal.runtime.refinement import Pass, Refinement, Thought
from omnihal.runtime.rows import Rows
from omnihal.runtime.settings import Limits

MOST_THOUGHT = MOST_REPLY = 1024


class ImageFrontEnd(TextFrontEnd):
    blueprint: ImageBlueprint
    strips_replies = True
    _read_blueprint = staticmethod(ImageBlueprint.read)
    _default_max_tokens = MOST_REPLY
    _axes = 3
    _has_own_prompts = True

    def __init__(self, checkpoint: Checkpoint, random_weights: bool) -> None:
        super().__init__(checkpoint, random_weights)
        if self._tokenizer is None:
            raise CheckpointError(f"{checkpoint.name} has neither tokenizer.json nor vocab.json")
        self._prompts = Prompts(self._tokenizer, self.blueprint.vocabulary)
        self._stop_ids |= self._prompts.ids_of("<|im_end|>")
        self.size_step = self.blueprint.denoiser.vision.side

    def thought_text(self) -> Detokenizer:
        return Detokenizer(self._tokenizer, verbatim=True, silent=self._prompts.ids_of("<|im_end|>"))

    def drawing(
        self, prompt: str, options: ImageOptions, limits: Limits | None, area: int | None = None
    ) -> Refinement:
        """Without `limits`, it checks all that needs no engine. `area` is for a picture that has no size."""
        order = read_order(options, self.size_step)
        if not checks.text("the prompt", prompt).strip():
            raise InvalidRequest("the prompt is empty")
        check_characters("the prompt", len(prompt), (limits or self.blueprint).max_context)
        images = read_inputs(order.photos, self.size_step, SMALLEST_TO_EDIT, order.enlarge)
        like, area = images[0].given_size if images else (1, 1), area or LARGEST_INPUT
        width, height = order.size or fit(like, self.size_step, area, area)
        positions = grid(height // self.size_step, width // self.size_step)
        noise = self.blueprint.noise_scale(len(positions))
        steps, used = _passes(order, noise / self.blueprint.most_noise)
        prefixes = tuple(self._prefix(name, prompt, images, order.think) for name in used)
        room = self._room(prefixes, len(positions), order.think, limits)
        thought = self._thought(room) if order.think else None
        return Refinement(prefixes, (3, height, width), order.seed, noise, positions, steps, thought)

    def _chat(self, messages: Sequence[Message], bare: bool, max_context: int) -> Rows:
        roles = [checks.choice("role", message.role, ROLES) for message in messages]
        if any(role != "user" and message.images for role, message in zip(roles, messages, strict=True)):
            raise InvalidRequest("only the user's messages can have images")
        sources = [source for message in messages for source in message.images]
        images = iter(read_inputs(sources, self.size_step, SMALLEST_TO_READ))
        turns = zip(roles, messages, strict=True)
        rows = self._prompts.chat([(role, m.content, [next(images) for _ in m.images]) for role, m in turns])
        check_tokens("the prompt", len(rows), max_context, self.blueprint.max_context)
        return rows

    def _prefix(self, name: Prefix, prompt: str, images: Sequence[Input], think: bool) -> Rows:
        if name == "prompt":
            return self._prompts.to_draw(prompt, images, think)
        return self._prompts.unprompted(images if name == "images" else ())

    def _thought(self, room: int) -> Thought:
        ids_of = self._prompts.ids_of
        stops, suffix = ids_of("</think>", "<|im_end|>"), self._prompts.after_thought
        return Thought(min(MOST_THOUGHT, room), stops, ids_of("<|im_end|>"), suffix)

    def _room(self, prefixes: Sequence[Rows], rows: int, think: bool, limits: Limits | None) -> int:
        """How many tokens of thought fit. Refuses a request that does not fit even without one."""
        lengths = [len(prefix) + rows for prefix in prefixes]
        lengths[0] += len(self._prompts.after_thought) if think else 0
        context = (limits or self.blueprint).max_context
        if lengths[0] >= context:
            remedy = ", or raise max_context and kv_tokens" * (lengths[0] < self.blueprint.max_context)
            raise InvalidRequest(
                f"the prompt has {lengths[0] - rows} tokens and the picture {rows}, too many for a context "
                f"of {context}; ask for a smaller size, or give less{remedy}"
            )
        if limits is None:
            return context - lengths[0]
        others = sum(map(limits.pages_for, lengths[1:])) * limits.page_size
        if lengths[0] + others >= (pool := limits.pages * limits.page_size):
            raise InvalidRequest(
                f"with guidance this request needs {lengths[0] + others} tokens of KV, and the pool has "
                f"{pool}; ask for a smaller size, give fewer or smaller images, or raise kv_tokens"
            )
        return min(context, pool - others) - lengths[0]


def _passes(order: Order, noise_level: float) -> tuple[tuple[Pass, ...], list[Prefix]]:
    """With the prefixes that they use, which their branches count."""
    used: dict[Prefix, int] = {}
    passes = []
    for number, (time, following) in enumerate(pairwise(order.times), 1):
        weights, norm = order.guidance.at(time, first=number == 1)
        settings = StepSettings(time, following, noise_level, tuple(weights.values()), norm)
        branches = tuple(used.setdefault(prefix, len(used)) for prefix in weights)
        passes.append(Pass(branches, settings, number in order.previewed))
    return tuple(passes), list(used)
