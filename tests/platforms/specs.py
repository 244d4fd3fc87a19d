"""Hypothesis strategies for each op's specs: small, with sizes that fill no tile."""

import torch
from hypothesis import strategies as st

from omnihal.platforms.ops.attention import AttentionSpec, PagedSpec
from omnihal.platforms.ops.convolution import ConvSpec
from omnihal.platforms.ops.projection import EmbedSpec, ProjectSpec, RowSpec
from omnihal.platforms.ops.sampling import SampleSpec

SEEDS = st.integers(0, 2**16)
FLAG = st.booleans()
FLOAT32 = st.just(torch.float32)
# An error is relative to the whole result, which a handful of values could make nearly zero by chance.
WIDTHS = st.integers(24, 300) | st.sampled_from([64, 128, 256, 512])
EVEN_WIDTHS = WIDTHS.map(lambda width: 2 * width)
HEAD_DIMS = st.sampled_from([16, 24, 32, 64, 80, 128])


def buckets(largest):
    return st.sampled_from([1 << power for power in range(largest.bit_length())])


@st.composite
def heads(draw):
    kv_heads = draw(st.integers(1, 3))
    return kv_heads * draw(st.integers(1, 4)), kv_heads, draw(HEAD_DIMS)


@st.composite
def attention_specs(draw):
    return AttentionSpec(torch.float32, draw(buckets(64)), *draw(heads()), draw(FLAG))


@st.composite
def paged_specs(draw):
    sizes = draw(buckets(4)), draw(st.just(1) | buckets(32)), *draw(heads())
    page_size, window = draw(st.sampled_from([16, 32, 256])), draw(st.none() | st.integers(1, 100))
    causal = not draw(FLAG)
    return PagedSpec(torch.float32, *sizes, page_size, window, causal, whole=not causal and draw(FLAG))


@st.composite
def rotating_specs(draw):
    spec = draw(paged_specs())
    half, quarter = spec.head_dim // 2, spec.head_dim // 4
    slices = draw(st.sampled_from([(), (half, quarter, quarter), (quarter, half + quarter)]))
    return spec._replace(norms=draw(st.integers(0, 2 if len(slices) == 3 else 1)), slices=slices)


# In float32. A test replaces the dtype.
SPECS = {
    "embed": st.builds(EmbedSpec, FLOAT32, buckets(64), st.integers(1, 16), WIDTHS),
    "rms_norm": st.builds(RowSpec, FLOAT32, buckets(64), WIDTHS),
    "swiglu": st.builds(RowSpec, FLOAT32, buckets(64), EVEN_WIDTHS),
    "project": st.builds(ProjectSpec, FLOAT32, buckets(64), EVEN_WIDTHS, WIDTHS, FLAG, FLAG, FLAG, FLAG),
    "rope_store": rotating_specs(),
    "attention": attention_specs(),
    "paged_attention": paged_specs(),
    "self_attention": rotating_specs(),
    "sample": st.builds(SampleSpec, FLOAT32, buckets(16), st.integers(2, 5000), FLAG, FLAG),
    "causal_conv": st.builds(
        ConvSpec,
        FLOAT32,
        buckets(64),
        st.integers(24, 70),
        st.integers(1, 7),
        st.integers(8, 70),
        st.sampled_from([1, 3, 9]),
        FLAG,
        FLAG,
    ),
}
