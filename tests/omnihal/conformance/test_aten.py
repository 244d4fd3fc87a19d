"""The kit's list of aten ops is what the built-in models use, as a trace on the CPU shows it."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from omnihal.conformance import cloning, drawing
from omnihal.conformance.models import SUBJECTS
from omnihal.conformance.reference import MAX_CONTEXT, built_in_job, serve
from omnihal.conformance.transcribing import hearing_requests
from omnihal.models.families import find_checkpoint, open_processor
from omnihal.models.protocols.speech import Clone
from omnihal.platforms import Platform, PlatformInfo
from omnihal.platforms.conformance.aten_cases import CASES, Operands
from omnihal.platforms.fallbacks import Fallbacks
from omnihal.platforms.ops.quantised_projection import QUANTISED_PROJECT
from omnihal.platforms.ops.random_tensors import RandomTensors
from omnihal.platforms.ops.selection import Selector
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.engine.engine import open_engine
from omnihal.runtime.extra_outputs import OutputOptions
from omnihal.runtime.messages import Adjustments
from omnihal.runtime.stages.autoregressive.grammars import regex_grammar
from tests.platforms.conformance.running import one_thread  # noqa: F401

ALIASES = {
    "__and__": "bitwise_and",
    "__or__": "bitwise_or",
    "__ior__": "bitwise_or_",
    "__xor__": "bitwise_xor",
    "__rshift__": "bitwise_right_shift",
    "numpy_T": "permute",
}
# These touch only host tensors, or no data at all.
NOT_ON_THE_DEVICE = {"randn", "repeat", "pow", "lift_fresh", "detach", "detach_", "alias"}
NOT_ON_THE_DEVICE |= {"resolve_conj", "resolve_neg", "linspace", "rsub"}


class Trace(TorchDispatchMode):
    """Gathers (aten op, dtype, the ops of ours that it runs inside)."""

    def __init__(self):
        super().__init__()
        self.uses, self.inside = set(), []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        name = function.overloadpacket.__name__
        operands = (result,) if name == "where" else (arguments, result)
        tensors = [leaf for leaf in tree_leaves(operands) if isinstance(leaf, torch.Tensor)]
        if name not in NOT_ON_THE_DEVICE and not (name == "to" and result is tensors[0]):
            self.uses.add((ALIASES.get(name, name), tensors[0].dtype, tuple(self.inside)))
        return result


@pytest.fixture(scope="module")
def uses():
    trace, real = Trace(), OpTable.run

    def run(self, op, *arguments):
        trace.inside.append(op.name)
        try:
            return real(self, op, *arguments)
        finally:
            trace.inside.pop()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(OpTable, "run", run)
        for subject in SUBJECTS.values():
            request = replace(subject.request(subject.sampled), max_outputs=2)
            asking = replace(request, output_options=OutputOptions(1, 1, (0,), hidden_states=True))
            if not request.decode:
                asking = replace(asking, grammar=regex_grammar("[a-z]+"), adjustments=Adjustments(1, 1))
            for dtype in ("float32", "bfloat16", "float16"):
                with trace, open_engine(Platform(), built_in_job(subject.model, dtype)) as engine:
                    serve(engine, [request, asking])
        for dtype in ("float32", "bfloat16", "float16"):
            with trace, pytest.MonkeyPatch.context() as as_a_device:
                as_a_device.setattr(PlatformInfo, "is_host", False)  # So that its sleep copies the weights.
                drawing.draw(Platform(), dtype)
            with trace, open_engine(Platform(), built_in_job("tiny-moe", dtype)) as engine:
                serve(engine, [replace(SUBJECTS["text"].request(SUBJECTS["text"].sampled), max_outputs=2)])
            job = built_in_job("tiny-whisper", dtype)
            request = hearing_requests(open_processor(job.checkpoint, True), job.model_config.max_context)[0]
            with trace, open_engine(Platform(), job) as engine:
                serve(engine, [replace(request, max_outputs=2)])
        ops = OpTable(Selector(Platform(), Fallbacks()))
        for spec in QUANTISED_PROJECT.examples:
            arguments = QUANTISED_PROJECT.sample(spec, RandomTensors("cpu"))
            with trace, torch.inference_mode():
                ops.run(QUANTISED_PROJECT, *arguments)
        processor = open_processor(find_checkpoint(cloning.MODEL, True), True)
        with trace:  # The encoders compute in float32 in any model.
            clone = Clone(**cloning.encode(Platform(), "bfloat16"), ref_text="Hi.")
            request = processor.request("Go.", {"max_frames": 1}, MAX_CONTEXT, False, clone)
            with open_engine(Platform(), built_in_job(cloning.MODEL, "bfloat16")) as engine:
                serve(engine, [request])
    return trace.uses


def test_every_op_and_dtype_of_the_models_has_a_case(uses):
    listed = {(case.name, dtype) for case in CASES for dtype in case.dtypes}
    assert {(name, dtype) for name, dtype, _ in uses} - listed == set()


def test_no_case_asks_for_an_op_that_the_models_do_without(uses):
    assert {case.name for case in CASES} - {name for name, _, _ in uses} == set()


def test_an_op_that_kernels_can_excuse_is_used_nowhere_else(uses):
    only_for = {(case.name, dtype): case.only_for for case in CASES for dtype in case.dtypes if case.only_for}
    assert [use for use in uses if use[:2] in only_for and not set(use[2]) & set(only_for[use[:2]])] == []


def test_each_case_calls_the_op_that_it_is_named_for():
    for case in CASES:
        with torch.inference_mode():
            operands = Operands(case.dtypes[-1], torch.device("cpu"))
            with Trace() as trace:
                case.call(operands)
        assert (case.name, case.dtypes[-1], ()) in trace.uses
