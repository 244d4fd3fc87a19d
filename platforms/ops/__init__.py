"""The ops through which models compute. Each is declared once: reference, sample inputs and tolerance."""

from omnihal.platforms.ops.attention import ATTENTION, PAGED_ATTENTION, ROPE_STORE, SELF_ATTENTION
from omnihal.platforms.ops.convolution import CAUSAL_CONV
from omnihal.platforms.ops.experts import EXPERTS, ROUTE
from omnihal.platforms.ops.fp8_projection import FP8_PROJECT
from omnihal.platforms.ops.op import Op
from omnihal.platforms.ops.packed_attention import PACKED_ATTENTION
from omnihal.platforms.ops.projection import EMBED, PROJECT, RMS_NORM, SWIGLU
from omnihal.platforms.ops.quantised_projection import QUANTISED_PROJECT
from omnihal.platforms.ops.sampling import SAMPLE

__all__ = ["OPS"]

OPS: dict[str, Op] = {
    op.name: op
    for op in (
        EMBED,
        RMS_NORM,
        SWIGLU,
        PROJECT,
        QUANTISED_PROJECT,
        FP8_PROJECT,
        ROUTE,
        EXPERTS,
        ROPE_STORE,
        ATTENTION,
        PAGED_ATTENTION,
        SELF_ATTENTION,
        PACKED_ATTENTION,
        SAMPLE,
        CAUSAL_CONV,
    )
}
