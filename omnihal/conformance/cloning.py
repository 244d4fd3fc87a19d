"""The check that runs the encoders for voice cloning on the device, against the CPU."""

import numpy as np

from omnihal.conformance.reference import built_in_job, replies_of
from omnihal.models.families import open_processor
from omnihal.models.protocols import as_speaker
from omnihal.platforms import Platform
from omnihal.platforms.conformance import Row
from omnihal.platforms.conformance.check import require
from omnihal.runtime.engine.engine import open_engine
from omnihal.runtime.execution.step_inputs import Arrays
from omnihal.runtime.messages import Encoded

MODEL = "tiny-cloning"
EMBEDDING_TOLERANCE = 1e-4
"""For an embedding with a deviation of about 0.2."""


def encode(platform: Platform, dtype: str) -> Arrays:
    """The embedding and codes of a clip whose codes all win by more than rounding can move them."""
    job = built_in_job(MODEL, dtype)
    encoder = as_speaker(open_processor(job.checkpoint, random_weights=True)).clip_encoder
    assert encoder is not None
    time = np.arange(9000) / 9000
    sweep = (np.sin(9000 * time**2) * time).astype(np.float32)
    with open_engine(platform, job) as engine:
        engine.encode(0, encoder.inputs(sweep))
        (reply,) = replies_of(engine)
    assert isinstance(reply, Encoded)
    return reply.outputs


def _encoded(platform: Platform) -> None:
    actual, expected = encode(platform, "float32"), encode(Platform(), "float32")
    error = np.abs(actual["embedding"] - expected["embedding"]).max()
    require(error <= EMBEDDING_TOLERANCE, f"the speaker's embedding is off the CPU's by {error:.1e}")
    require(np.array_equal(actual["codes"], expected["codes"]), "the clip's codes are not the CPU's")


CLONING_CHECK = Row(
    "model/cloning/float32/encoded",
    _encoded,
    "Mend the aten checks' failures first, since the encoders use no kernel. Then check that float32 matrix "
    "products are not rounded to TF32.",
)
