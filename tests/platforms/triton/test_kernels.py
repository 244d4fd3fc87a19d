"""Each Triton kernel agrees with its op's reference, over random specs, on the platform under test."""

import pytest
import torch
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st

from omnihal.platforms.ops import OPS
from omnihal.platforms.ops.attention import PagedSpec
from omnihal.platforms.ops.convolution import ConvSpec
from omnihal.platforms.ops.experts import ExpertsSpec, Form, RouteSpec
from omnihal.platforms.ops.projection import EmbedSpec, ProjectSpec, RowSpec
from omnihal.platforms.ops.sampling import SampleSpec
from omnihal.platforms.ops.verify import Verdict, verify

flags = st.booleans()
dtype = st.just(torch.float32)


def one_of(*values):
    return st.sampled_from(values)


# With only a few results, one that cancels to nearly 0 makes a relative error meaningless.
widths = st.integers(16, 300) | one_of(64, 256, 1024, 1536)

forms = one_of(None, None, Form("fp8", 24), Form("int4", 8), Form("int8", 12, torch.float16, zeros=True))


@st.composite
def paged_specs(draw, rotates):
    kv_heads, dim = draw(one_of(1, 2)), draw(one_of(8, 16, 24, 64, 128))
    sequences, rows = draw(one_of((1, 1), (2, 1), (1, 2), (2, 2), (4, 4), (2, 8), (1, 32)))
    slices = draw(one_of((), (dim // 2, dim // 4, dim // 4))) if rotates else ()
    causal = draw(flags)
    return PagedSpec(
        torch.float32,
        sequences,
        rows,
        kv_heads * draw(one_of(1, 2, 3)),
        kv_heads,
        dim,
        page_size=draw(one_of(16, 48, 256)),
        window=draw(one_of(None, None, 1, 72, 200)),
        causal=causal,
        norms=draw(st.integers(0, 2 if slices else 1)) if rotates else 0,
        slices=slices,
        whole=not causal and draw(flags),
        fp8_cache=draw(flags),
    )


SPECS = {
    "embed": st.builds(EmbedSpec, dtype, one_of(1, 2, 8), one_of(1, 2, 15, 17), widths, one_of(11, 2048)),
    "rms_norm": st.builds(RowSpec, dtype, one_of(1, 2, 8), widths),
    "swiglu": st.builds(RowSpec, dtype, one_of(1, 2, 8), widths.map(lambda width: 2 * width)),
    "project": st.builds(
        ProjectSpec,
        dtype,
        one_of(1, 2, 4, 32, 64),
        st.integers(16, 60).map(lambda width: 2 * width),
        widths,
        *[flags] * 4,
    ),
    "route": st.builds(RouteSpec, dtype, one_of(1, 8), one_of(4, 60, 128, 300), one_of(1, 3, 4), flags),
    "experts": st.builds(
        ExpertsSpec,
        dtype,
        one_of(1, 8, 64),
        one_of(3, 5),
        one_of(1, 3),
        *[one_of(24, 48)] * 2,
        flags,
        forms,
        forms,
    ),
    "rope_store": paged_specs(rotates=True),
    "paged_attention": paged_specs(rotates=False),
    "self_attention": paged_specs(rotates=True),
    "sample": st.builds(SampleSpec, dtype, one_of(1, 8), one_of(2, 37, 2048, 3072, 4097, 9000), flags, flags),
    "causal_conv": st.builds(
        ConvSpec,
        dtype,
        one_of(1, 2, 8, 64),
        st.integers(16, 50),
        one_of(1, 2, 3, 7),
        st.integers(1, 40) | one_of(32, 96),
        one_of(1, 3, 9),
        flags,
        flags,
    ),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", SPECS)
def test_a_kernel_agrees_with_its_reference(platform, name, dtype):
    kernel = next((kernel for kernel in platform.kernels(name) if kernel.provider == "triton"), None)
    if kernel is None or not kernel.native or platform.info.simulated or dtype not in platform.info.dtypes:
        pytest.skip("this platform runs no Triton kernel in this dtype")

    slow = platform.info.name == "interpreter" and name.endswith(("attention", "experts"))

    # Each new spec is a compilation on a GPU, so a failure is reported without shrinking.
    @settings(max_examples=4 if slow else 10, phases=[Phase.generate])
    @given(SPECS[name], st.integers(0, 1000))
    def check(spec, seed):
        spec = spec._replace(dtype=dtype)
        assume(kernel.declines(spec) is None)
        assert verify(platform, OPS[name], kernel, spec, platform.info.graphs, seed) == Verdict()

    check()
