"""Hypothesis strategies for each op's specs: small, with sizes that fill no tile."""

import torch
from hypothesis import strategies as st

from omnihal.platforms.ops.attention import AttentionSpec, PagedSpec
from omnihal.platforms.ops.convolution import ConvSpec
from omnihal.platforms.ops.experts import ExpertsSpec, Form, RouteSpec
from omnihal.platforms.ops.packed_attention import PackedSpec
from omnihal.platforms.ops.projection import EmbedSpec, ProjectSpec, RowSpec
from omnihal.platforms.ops.quantised_projection import QuantisedSpec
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


@st.composite
def packed_specs(draw):
    like = draw(rotating_specs())._asdict()
    return PackedSpec(**{name: like.get(name) for name in PackedSpec._fields} | {"tokens": draw(buckets(64))})


@st.composite
def quantised_specs(draw):
    layout, group = (
        draw(st.sampled_from(["fp8", "int8", "int4"])),
        draw(st.sampled_from([0, 4, 24, 32, 64, 128])),
    )
    inputs = group * draw(st.integers(-(-24 // group), 640 // group)) if group else draw(EVEN_WIDTHS)
    scale_dtype = draw(st.sampled_from([torch.float32, torch.float16]))
    form = layout, group or inputs, scale_dtype, layout != "fp8" and draw(FLAG)
    flags = (draw(FLAG) for _ in range(4))
    return QuantisedSpec(torch.float32, draw(buckets(64)), draw(EVEN_WIDTHS), inputs, *form, *flags)


@st.composite
def experts_specs(draw):
    like, counts = (
        [draw(quantised_specs()) for _ in range(2)],
        (draw(st.integers(3, 9)), draw(st.integers(1, 3))),
    )
    forms = [Form(s.layout, s.group, s.scale_dtype, s.zeros) if draw(FLAG) else None for s in like]
    return ExpertsSpec(torch.float32, like[0].tokens, *counts, *(s.inputs for s in like), draw(FLAG), *forms)


# In float32. A test replaces the dtype.
SPECS = {
    "embed": st.builds(EmbedSpec, FLOAT32, buckets(64), st.integers(1, 16), WIDTHS, st.integers(1, 3000)),
    "rms_norm": st.builds(RowSpec, FLOAT32, buckets(64), WIDTHS),
    "swiglu": st.builds(RowSpec, FLOAT32, buckets(64), EVEN_WIDTHS),
    "project": st.builds(ProjectSpec, FLOAT32, buckets(64), EVEN_WIDTHS, WIDTHS, FLAG, FLAG, FLAG, FLAG),
    "quantised_project": quantised_specs(),
    "fp8_project": quantised_specs().map(lambda spec: spec._replace(layout="fp8", zeros=False)),
    "route": st.builds(RouteSpec, FLOAT32, buckets(64), st.integers(4, 200), st.integers(1, 4), FLAG),
    "experts": experts_specs(),
    "rope_store": rotating_specs(),
    "attention": attention_specs(),
    "paged_attention": paged_specs(),
    "self_attention": rotating_specs(),
    "packed_attention": packed_specs(),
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
