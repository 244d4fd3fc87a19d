"""The ops through which models compute. Each is declared once: reference, sample inputs and tolerance."""

from omnihal.platforms.ops.attention import ATTENTION, PAGED_ATTENTION, ROPE_STORE, SELF_ATTENTION
from omnihal.platforms.ops.convolution import CAUSAL_CONV
from omnihal.platforms.ops.op import Op
from omnihal.platforms.ops.projection import EMBED, PROJECT, RMS_NORM, SWIGLU
from omnihal.platforms.ops.sampling import SAMPLE

__all__ = ["OPS"]

OPS: dict[str, Op] = {
    op.name: op
    for op in (
        EMBED,
        RMS_NORM,
        SWIGLU,
        PROJECT,
        ROPE_STORE,
        ATTENTION,
        PAGED_ATTENTION,
        SELF_ATTENTION,
        SAMPLE,
        CAUSAL_CONV,
    )
}
