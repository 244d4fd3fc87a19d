"""The rows that edit a picture on the device, against the CPU."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray

from omnihal.conformance.reference import built_in_job, replies_of
from omnihal.models.families import as_painter, open_front_end
from omnihal.models.sensenova import ImageOptions
from omnihal.platforms import Platform
from omnihal.platforms.conformance import Row
from omnihal.platforms.conformance.row import require
from omnihal.runtime.engine import open_engine
from omnihal.runtime.refinement import Progress

MODEL = "tiny-image"
TOLERANCE = {"float32": 1e-4, "float16": 0.01, "bfloat16": 0.06}
"""Of the difference from the CPU's float32 picture, as a share of that picture's norm."""


def draw(platform: Platform, dtype: str) -> NDArray[np.float32]:
    """An edit with three guidance branches, made after the weights have been to the host and back."""
    from PIL import Image

    job = built_in_job(MODEL, dtype)
    job = replace(job, settings=replace(job.settings, max_context=1024))
    photo = Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 24, 3), np.uint8))
    options = ImageOptions(
        images=[photo], size=(96, 64), steps=3, cfg_scale=3, img_cfg_scale=1.5, cfg_norm="channel", seed=7
    )
    front_end = as_painter(open_front_end(job.checkpoint, random_weights=True))
    with open_engine(platform, job) as engine:
        engine.sleep(1)
        engine.wake()
        engine.submit(0, front_end.drawing("Paint the ferry red.", options, engine.ready.limits))
        *_, last = replies_of(engine)
        fallbacks = engine.stats().fallbacks
    require(not fallbacks, f"it falls back from {''.join(fallbacks[:1])}")
    assert isinstance(last, Progress) and last.sample is not None
    return last.sample


@cache
def _expected() -> NDArray[np.float32]:
    return draw(Platform(), "float32")


def _drawn(dtype: str, platform: Platform) -> None:
    error = np.linalg.norm(draw(platform, dtype) - _expected()) / np.linalg.norm(_expected())
    require(error <= TOLERANCE[dtype], f"the picture is off the CPU's by {error:.1e} of its norm")


def drawing_rows(dtypes: Sequence[str], remedy: str) -> Iterator[Row]:
    return (Row(f"model/image/{dtype}/edited", partial(_drawn, dtype), remedy) for dtype in dtypes)
