"""Estimates the device memory that a pipeline's steps need, beside the weights and the KV pool."""

from omnihal.runtime.layers.pipeline import Pipeline
from omnihal.runtime.limits import PICTURES, RECORDINGS, SPEECH, TEXT, Footprint

_WIDTHS_PER_TOKEN = 32
"""A layer's live activations are about 14 hidden widths, for eager steps and again in the graphs' pool."""
_BYTES_PER_LOGIT = 44
"""Each decode graph's logits, the saved ones, the sampler's scores and counts, and the logprobs."""
_CODEC_VALUES_PER_SAMPLE = 600
_PICTURE_TOKENS = 4096


def footprint(pipeline: Pipeline, context: int) -> Footprint:
    attention, shape = pipeline.generator.attention, pipeline.generator.shape
    appetite, each_slot, fixed = TEXT, shape.vocabulary * _BYTES_PER_LOGIT, 0
    if codec := pipeline.decoder:
        appetite = SPEECH
        values = codec.shape.state_size + codec.shape.samples * _CODEC_VALUES_PER_SAMPLE
        window = 2 * (codec.attention.window or 0) * codec.attention.kv_bytes_per_token
        each_slot += values * attention.dtype.itemsize + window
    if diffusion := pipeline.diffusion:
        appetite, fixed = PICTURES, 2 * _PICTURE_TOKENS * diffusion.most_branches * diffusion.row_bytes
    each_token = _WIDTHS_PER_TOKEN * shape.hidden * attention.dtype.itemsize
    if source := pipeline.source_encoder.tokens if pipeline.source_encoder else 0:
        appetite, fixed = RECORDINGS, source * each_token
    kv_bytes = attention.kv_bytes_per_token
    if pipeline.draft:
        kv_bytes += pipeline.draft.generator.attention.kv_bytes_per_token
    return Footprint(appetite, context, kv_bytes, each_token, each_slot, fixed, source)
