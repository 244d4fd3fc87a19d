"""Checks a request to read or draw images, and builds its prompts. No device work."""

from collections.abc import Sequence
from itertools import pairwise

from omnihal.models.context import check_characters, check_tokens
from omnihal.models.detokenizer import Detokenizer
from omnihal.models.protocols.image import Draws, ImageOptions
from omnihal.models.sensenova.config import ImageConfig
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
from omnihal.models.sensenova.options import CheckedOptions, read_options
from omnihal.models.sensenova.prompts import ROLES, Prompts, grid
from omnihal.models.sensenova.sizes import SIZES
from omnihal.models.text.messages import Message
from omnihal.models.text.processor import TextProcessor
from omnihal.runtime import checks
from omnihal.runtime.diffusion_request import DenoisingStep, DiffusionRequest, Thought
from omnihal.runtime.errors import CheckpointError, InvalidRequest
from omnihal.runtime.limits import Limits
from omnihal.runtime.loading.checkpoint import Checkpoint
from omnihal.runtime.tokens import Tokens

MOST_THOUGHT = MOST_REPLY = 1024


class ImageProcessor(TextProcessor, Draws):
    built_in_sizes = SIZES
    reads_images = True
    model_config: ImageConfig
    strips_replies = True
    read_config = staticmethod(ImageConfig.read)
    _default_max_tokens = MOST_REPLY
    _axes = 3
    _has_own_prompts = True

    def __init__(self, checkpoint: Checkpoint, random_weights: bool) -> None:
        super().__init__(checkpoint, random_weights)
        if self._tokenizer is None:
            raise CheckpointError(f"{checkpoint.name} has neither tokenizer.json nor vocab.json")
        self._prompts = Prompts(self._tokenizer, self.model_config.vocabulary)
        self._stop_ids |= self._prompts.ids_of("<|im_end|>")
        self.denoiser_stack = self.model_config.stack
        self.size_step = self.model_config.denoiser.vision.side

    def thought_text(self) -> Detokenizer:
        return Detokenizer(self._tokenizer, verbatim=True, silent=self._prompts.ids_of("<|im_end|>"))

    def drawing(
        self, prompt: str, options: ImageOptions, limits: Limits | None, area: int | None = None
    ) -> DiffusionRequest:
        checked = read_options(options, self.size_step)
        if not checks.text("the prompt", prompt).strip():
            raise InvalidRequest("the prompt is empty")
        check_characters("the prompt", len(prompt), (limits or self.model_config).max_context)
        images = read_inputs(checked.photos, self.size_step, SMALLEST_TO_EDIT, checked.enlarge)
        like, area = images[0].given_size if images else (1, 1), area or LARGEST_INPUT
        width, height = checked.size or fit(like, self.size_step, area, area)
        positions = grid(height // self.size_step, width // self.size_step)
        noise = self.model_config.noise_scale(len(positions))
        steps, used = _denoising_steps(checked, noise / self.model_config.most_noise)
        prefixes = tuple(self._prefix(name, prompt, images, checked.think) for name in used)
        room = self._room(prefixes, len(positions), checked.think, limits)
        thought = self._thought(room) if checked.think else None
        return DiffusionRequest(prefixes, (3, height, width), checked.seed, noise, positions, steps, thought)

    def _chat(self, messages: Sequence[Message], bare: bool, max_context: int) -> Tokens:
        roles = [checks.choice("role", message.role, ROLES) for message in messages]
        if any(role != "user" and message.images for role, message in zip(roles, messages, strict=True)):
            raise InvalidRequest("only the user's messages can have images")
        sources = [source for message in messages for source in message.images]
        images = iter(read_inputs(sources, self.size_step, SMALLEST_TO_READ))
        turns = zip(roles, messages, strict=True)
        chat = self._prompts.chat([(role, m.content, [next(images) for _ in m.images]) for role, m in turns])
        check_tokens("the prompt", len(chat), max_context, self.model_config.max_context)
        return chat

    def _prefix(self, name: Prefix, prompt: str, images: Sequence[Input], think: bool) -> Tokens:
        if name == "prompt":
            return self._prompts.to_draw(prompt, images, think)
        return self._prompts.unprompted(images if name == "images" else ())

    def _thought(self, room: int) -> Thought:
        ids_of = self._prompts.ids_of
        stops, suffix = ids_of("</think>", "<|im_end|>"), self._prompts.after_thought
        return Thought(min(MOST_THOUGHT, room), stops, ids_of("<|im_end|>"), suffix)

    def _room(self, prefixes: Sequence[Tokens], picture: int, think: bool, limits: Limits | None) -> int:
        """How many tokens of thought fit. `picture` is in tokens. Refuses a request that leaves no room."""
        lengths = [len(prefix) + picture for prefix in prefixes]
        lengths[0] += len(self._prompts.after_thought) if think else 0
        context = (limits or self.model_config).max_context
        if lengths[0] >= context:
            remedy = ", or raise max_context and kv_tokens" * (lengths[0] < self.model_config.max_context)
            raise InvalidRequest(
                f"the prompt has {lengths[0] - picture} tokens and the picture {picture}, too many for a "
                f"context of {context}; ask for a smaller size, or give less{remedy}"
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


def _denoising_steps(
    checked: CheckedOptions, noise_level: float
) -> tuple[tuple[DenoisingStep, ...], list[Prefix]]:
    """The steps, and the prefixes that they use. A step's `branches` are indices into those prefixes."""
    used: dict[Prefix, int] = {}
    steps = []
    for number, (time, following) in enumerate(pairwise(checked.times), 1):
        weights, norm = checked.guidance.at(time, first=number == 1)
        settings = StepSettings(time, following, noise_level, tuple(weights.values()), norm)
        branches = tuple(used.setdefault(prefix, len(used)) for prefix in weights)
        steps.append(DenoisingStep(branches, settings, number in checked.previewed))
    return tuple(steps), list(used)
