"""Every kernel that the platform offers agrees with its op's reference."""

import pytest

from omnihal.platforms.fallbacks import Fallbacks
from omnihal.platforms.ops import OPS
from omnihal.platforms.ops.random_tensors import RandomTensors
from omnihal.platforms.ops.selection import Selector


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_a_sample_has_the_spec_that_it_was_made_for(op):
    for spec in op.examples:
        arguments = op.sample(spec, RandomTensors("cpu"))
        assert op.spec(*arguments) == spec
        assert not op.reference(*arguments).isnan().any()


@pytest.mark.heavy
@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_no_kernel_fails_on_the_examples(platform, op):
    fallbacks = Fallbacks()
    selector = Selector(platform, fallbacks)
    for dtype in platform.info.dtypes:
        for spec in op.examples:
            selector.choose(op, spec._replace(dtype=dtype))
    assert fallbacks.all() == ()
