"""The checks that edit a picture on the device, against the CPU."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray

from omnihal.conformance.reference import TOLERANCE, built_in_job, replies_of, require_near
from omnihal.models.families import open_processor
from omnihal.models.protocols import as_painter
from omnihal.models.protocols.image import ImageOptions
from omnihal.platforms import Platform
from omnihal.platforms.conformance import Row
from omnihal.platforms.conformance.check import require
from omnihal.runtime.diffusion_request import Progress
from omnihal.runtime.engine.engine import open_engine
from omnihal.runtime.engine.loaded_model import Job

MODEL = "tiny-image"


def draw(platform: Platform, dtype: str) -> NDArray[np.float32]:
    """An edit with three guidance branches, made after the weights have been to the host and back."""
    from PIL import Image

    job = built_in_job(MODEL, dtype)
    job = replace(job, settings=replace(job.settings, max_context=1024))
    photo = Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 24, 3), np.uint8))
    options = ImageOptions(
        images=[photo], size=(96, 64), steps=3, cfg_scale=3, img_cfg_scale=1.5, cfg_norm="channel", seed=7
    )
    return picture(platform, job, options)


def picture(platform: Platform, job: Job, options: ImageOptions) -> NDArray[np.float32]:
    processor = as_painter(open_processor(job.checkpoint, job.settings.random_weights))
    with open_engine(platform, job) as engine:
        engine.sleep(1)
        engine.wake()
        engine.submit(0, processor.drawing("Paint the ferry red.", options, engine.ready.limits))
        *_, last = replies_of(engine)
        fallbacks = engine.stats().fallbacks
    require(not fallbacks, f"it falls back from {''.join(fallbacks[:1])}")
    assert isinstance(last, Progress) and last.sample is not None
    return last.sample


@cache
def _expected() -> NDArray[np.float32]:
    return draw(Platform(), "float32")


def _drawn(dtype: str, platform: Platform) -> None:
    require_near(draw(platform, dtype), _expected(), TOLERANCE[dtype], "the picture")


def drawing_checks(dtypes: Sequence[str], remedy: str) -> Iterator[Row]:
    return (Row(f"model/image/{dtype}/edited", partial(_drawn, dtype), remedy) for dtype in dtypes)
