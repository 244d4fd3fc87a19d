"""Checks the options of a request to draw."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from omnihal.models.protocols.image import ImageOptions
from omnihal.models.sampling import read_seed
from omnihal.models.sensenova.guidance import NORMS, Guidance, times
from omnihal.models.sensenova.inputs import fit
from omnihal.models.text.messages import listed
from omnihal.runtime import checks
from omnihal.runtime.errors import InvalidRequest

LONGEST_SIDE, MOST_PIXELS = 8192, 4096**2
MOST_STEPS = 1000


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


@dataclass(frozen=True)
class CheckedOptions:
    """The options, checked and with their defaults."""

    photos: Sequence[object]
    enlarge: bool
    size: tuple[int, int] | None
    think: bool
    guidance: Guidance
    times: list[float]
    """One more than there are steps."""
    previewed: set[int]
    """Steps, counted from 1."""
    seed: int


def read_options(options: ImageOptions, size_step: int) -> CheckedOptions:
    checks.known_options(options, ImageOptions)
    given = {**_DEFAULTS, **{name: value for name, value in options.items() if value is not None}}
    photos, steps = listed(given.get("images")), checks.integer("steps", given["steps"], 1, MOST_STEPS)
    return CheckedOptions(
        photos,
        checks.flag("resize_inputs", given["resize_inputs"]),
        _size(given.get("size"), size_step),
        checks.flag("think", given["think"]),
        _guidance(given, edits=bool(photos)),
        times(steps, checks.number("timestep_shift", given["timestep_shift"], 0.01, 100)),
        _evenly_spaced(checks.integer("previews", given["previews"], 0), steps),
        read_seed(given.get("seed"), bits=31),
    )


def _size(size: object, step: int) -> tuple[int, int] | None:
    if size is None:
        return None
    width, height = (checks.integer("a side of size", side, 1) for side in _pair("size", size))
    if max(width, height) > LONGEST_SIDE or width * height > MOST_PIXELS:
        raise InvalidRequest(
            f"size is {width}x{height}; the most is {LONGEST_SIDE} a side, and the area of 4096x4096"
        )
    if width % step or height % step:
        near = "x".join(map(str, fit((width, height), step, 0, MOST_PIXELS)))
        raise InvalidRequest(f"size is {width}x{height}; its sides must be multiples of {step}, as {near}")
    return width, height


def _pair(name: str, value: object) -> Sequence[object]:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise InvalidRequest(f"{name} must be a pair of numbers, not {checks.shown(value)}")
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
