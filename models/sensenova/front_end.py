"""Checks a request to read or draw images, and builds its prompts. No device work."""

import reprlib
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from omnihal.models.context import check_characters, check_tokens
from omnihal.models.photos import Photo
from omnihal.models.sensenova.blueprint import ImageBlueprint
from omnihal.models.sensenova.denoiser import StepSettings
from omnihal.models.sensenova.guidance import NORMS, Guidance, Prefix, times
from omnihal.models.sensenova.inputs import (
    LARGEST_INPUT,
    SMALLEST_TO_EDIT,
    SMALLEST_TO_READ,
    Input,
    fit,
    read_inputs,
)
from omnihal.models.sensenova.prompts import ROLES, Prompts, grid
from omnihal.models.text.detokenizer import Detokenizer
from omnihal.models.text.front_end import TextFrontEnd
from omnihal.models.text.messages import Message, listed
from omnihal.runtime import checks
from omnihal.runtime.checkpoint import Checkpoint
from omnihal.runtime.errors import CheckpointError, InvalidRequest
from omnihal.runtime.refinement import Pass, Refinement, Thought
from omnihal.runtime.rows import Rows
from omnihal.runtime.settings import Limits

LONGEST_SIDE, MOST_PIXELS = 8192, 4096**2
MOST_STEPS = 1000
MOST_THOUGHT = MOST_REPLY = 1024


class ImageOptions(TypedDict, total=False):
    images: Photo | Sequence[Photo] | None
    size: tuple[int, int] | None
    steps: int | None
    cfg_scale: float | None
    img_cfg_scale: float | None
    cfg_norm: str | None
    cfg_interval: tuple[float, float] | None
    timestep_shift: float | None
    think: bool | None
    seed: int | None
    resize_inputs: bool | None
    previews: int | None


_DEFAULTS: Mapping[str, Any] = {
    "steps": 50,
    "cfg_scale": 4.0,
    "img_cfg_scale": 1.0,
    "cfg_norm": "none",
    "cfg_interval": (0.0, 1.0),
    "timestep_shift": 3.0,
    "think": False,
    "resize_inputs": False,
    "previews": 0,
}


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
        self._prompts = Prompts(self._tokenizer)
        self._stop_ids |= self._prompts.ids_of("<|im_end|>")
        self.size_step = self.blueprint.denoiser.vision.side

    def thought_text(self) -> Detokenizer:
        return Detokenizer(self._tokenizer, verbatim=True, silent=self._prompts.ids_of("<|im_end|>"))

    def drawing(
        self, prompt: str, options: ImageOptions, limits: Limits | None, area: int | None = None
    ) -> Refinement:
        """Without `limits`, it checks all that needs no engine. `area` is for a picture that has no size."""
        checks.known_options(options, ImageOptions)
        given = {**_DEFAULTS, **{name: value for name, value in options.items() if value is not None}}
        if not checks.text("the prompt", prompt).strip():
            raise InvalidRequest("the prompt is empty")
        check_characters("the prompt", len(prompt), (limits or self.blueprint).max_context)
        sources, think = listed(given.get("images")), checks.flag("think", given["think"])
        guidance, size = _guidance(given, edits=bool(sources)), self._size(given.get("size"))
        schedule = times(
            checks.integer("steps", given["steps"], 1, MOST_STEPS),
            checks.number("timestep_shift", given["timestep_shift"], 0.01, 100),
        )
        previewed = _evenly_spaced(checks.integer("previews", given["previews"], 0), len(schedule) - 1)
        seed = checks.integer("seed", given.get("seed", secrets.randbits(31)), -(2**63), 2**64 - 1)
        enlarge = checks.flag("resize_inputs", given["resize_inputs"])

        images = read_inputs(sources, self.size_step, SMALLEST_TO_EDIT, enlarge)
        like, area = images[0].given_size if images else (1, 1), area or LARGEST_INPUT
        width, height = size or fit(like, self.size_step, area, area)
        positions = grid(height // self.size_step, width // self.size_step)
        noise = self.blueprint.noise_scale(len(positions))
        used: dict[Prefix, int] = {}
        steps = []
        for index, time in enumerate(schedule[:-1]):
            weights, norm = guidance.at(time, first=index == 0)
            settings = StepSettings(
                time, schedule[index + 1], noise / self.blueprint.most_noise, tuple(weights.values()), norm
            )
            branches = tuple(used.setdefault(prefix, len(used)) for prefix in weights)
            steps.append(Pass(branches, settings, index + 1 in previewed))
        prefixes = tuple(self._prefix(name, prompt, images, think) for name in used)
        room = self._room(prefixes, len(positions), think, limits)
        thought = self._thought(room) if think else None
        return Refinement(prefixes, (3, height, width), seed, noise, positions, tuple(steps), thought)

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

    def _size(self, size: object) -> tuple[int, int] | None:
        if size is None:
            return None
        step = self.size_step
        width, height = (checks.integer("a side of size", side, 1) for side in _pair("size", size))
        if max(width, height) > LONGEST_SIDE or width * height > MOST_PIXELS:
            raise InvalidRequest(
                f"size is {width}x{height}; the most is {LONGEST_SIDE} a side, and the area of 4096x4096"
            )
        if width % step or height % step:
            near = "x".join(map(str, fit((width, height), step, 0, MOST_PIXELS)))
            raise InvalidRequest(
                f"size is {width}x{height}; its sides must be multiples of {step}, as {near}"
            )
        return width, height


def _pair(name: str, value: object) -> Sequence[object]:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise InvalidRequest(f"{name} must be a pair of numbers, not {reprlib.repr(value)}")
    return value


def _guidance(given: Mapping[str, Any], edits: bool) -> Guidance:
    scale, image_scale = (checks.number(name, given[name], 0, 100) for name in ("cfg_scale", "img_cfg_scale"))
    norm = checks.choice("cfg_norm", given["cfg_norm"], NORMS)
    low, high = (
        checks.number("cfg_interval", end, 0, 1) for end in _pair("cfg_interval", given["cfg_interval"])
    )
    if low > high:
        raise InvalidRequest(f"cfg_interval runs from {low:g} back to {high:g}; give the lower end first")
    if edits and norm == "cfg_zero_star":
        raise InvalidRequest("cfg_norm 'cfg_zero_star' is not for edits; choose from: none, global, channel")
    if not edits and image_scale != 1:
        raise InvalidRequest("img_cfg_scale weighs the images to edit, and there are none; leave it out")
    return Guidance(scale, image_scale if edits else None, norm, (low, high))


def _evenly_spaced(count: int, steps: int) -> set[int]:
    """As many as there can be, of the steps before the last."""
    count = min(count, steps - 1)
    return {steps * number // (count + 1) for number in range(1, count + 1)}
