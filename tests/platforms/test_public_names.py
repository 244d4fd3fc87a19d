"""What a plugin may rely on. A change here that could break one needs a new `INTERFACE_VERSION`."""

import ast
import dataclasses
import importlib
import inspect
import re
import typing
from pathlib import Path

import pytest

from omnihal import platforms
from omnihal.platforms import conformance, simulation
from omnihal.platforms.ops import OPS
from omnihal.platforms.registry import ENTRY_POINT_GROUP, INTERFACE_VERSION
from omnihal.platforms.sim.rules import Rules

ROOT = Path(__file__).parents[2]

EXPORTS = {
    "omnihal.platforms": "Accelerator Event Graph Kernel Memory Platform PlatformInfo Plugin Probe Stream "
    "WorkerSettings built_in_plugin graphed hold_flag host_kernel open_platform",
    "omnihal.platforms.conformance": "Failed Row Unsupported platform_rows",
    "omnihal.platforms.ops": "OPS",
    "omnihal.platforms.sim": "Rule Rules Simulation Violation add_collective_backend forbid_waits install",
    "omnihal.platforms.triton": "triton_kernels",
}
PLATFORM = (
    "allocate_pinned(shape,dtype) capture() configure_worker(rank,settings) current_stream() device "
    "device_type event() execution_mode() info kernels(op) memory() probe() release_memory() stream() "
    "synchronize()"
)
FIELDS = {  # In order, since a plugin may give them by position.
    platforms.Kernel: "provider run dtypes declines capturable native version page_size follows_length "
    "before_replay whole_pages_from jit fp8_cache",
    platforms.Memory: "free total",
    platforms.PlatformInfo: "name hardware versions device_count dtypes default_dtype graphs compiles "
    "collective_backend defaults simulated graph_rows shares_host_memory accumulates",
    platforms.Plugin: "platform interface priority stand_in proven",
    platforms.Probe: "usable reason",
    platforms.WorkerSettings: "dtype compile threads own_process ranks",
    conformance.Row: "name run remedy exclusive last first",
    simulation.Simulation: "device_type package options platform",
    Rules: "memory graphs bfloat16 float64 float32_rms_norm host_trips rng_inference_tensor "
    "default_generator_only refusals tf32",
}
PAGED_SPEC = (
    "dtype sequences rows heads kv_heads head_dim page_size window causal norms slices whole fp8_cache"
)
SPECS = {
    "embed(tables,ids)": "dtype tokens tables width entries",
    "rms_norm(x,weight,eps)": "dtype tokens width",
    "swiglu(x)": "dtype tokens width",
    "project(x,weight,bias,norm,gated,residual)": "dtype tokens outputs inputs bias norm gated residual",
    "quantised_project(x,weight,bias,norm,gated,residual)": "dtype tokens outputs inputs layout group "
    "scale_dtype zeros bias norm gated residual",
    "fp8_project(x,weight,bias,norm,gated,residual)": "dtype tokens outputs inputs layout group "
    "scale_dtype zeros bias norm gated residual",
    "route(logits,ids,renormalise)": "dtype tokens experts chosen renormalise",
    "experts(x,norm,routing,gate_up,down,residual)": "dtype tokens experts chosen width inner residual "
    "gate_up down",
    "rope_store(qkv,norms,rope,cache,batch)": PAGED_SPEC,
    "attention(q,k,v,mask)": "dtype rows heads kv_heads head_dim masked",
    "paged_attention(q,cache,batch)": PAGED_SPEC,
    "self_attention(qkv,norms,rope,cache,batch)": PAGED_SPEC,
    "packed_attention(qkv,norms,rope,cache,packed)": "dtype tokens heads kv_heads head_dim page_size window "
    "norms slices fp8_cache",
    "sample(logits,draw,codebook,penalty,allowed)": "dtype rows vocabulary penalty allowed",
    "causal_conv(x,weight,bias,dilation,history,snake,residual)": "dtype tokens outputs taps inputs dilation "
    "snake residual",
}
ARGUMENTS = {
    "norm": "weight eps",
    "weight": "values scales zeros layout",
    "routing": "ids shares",
    "gate_up": "values scales zeros layout",
    "down": "values scales zeros layout",
    "norms": "query key eps parts",
    "rope": "cos sin slices",
    "cache": "keys values window",
    "batch": "table lengths write_at host_lengths visible whole",
    "packed": "table lengths write_at host_lengths offsets host_offsets prompts",
    "draw": "temperature top_k top_p seed step faults",
    "penalty": "factor seen slots",
    "history": "before after",
    "snake": "frequency scale",
}


def call(name, function):
    return (
        f"{name}({','.join(p for p in inspect.signature(function).parameters if p not in ('self', 'run'))})"
    )


def members(owner):
    found = {name: getattr(owner, name) for name in dir(owner) if not name.startswith("_")}
    return " ".join(call(name, member) if callable(member) else name for name, member in found.items())


def test_the_exported_names():
    assert (ENTRY_POINT_GROUP, INTERFACE_VERSION) == ("omnihal.platforms", 1)
    for name, exported in EXPORTS.items():
        if not (name.endswith(".sim") and simulation.obstacle("sim")):
            module = importlib.import_module(name)
            assert [each for each in module.__all__ if hasattr(module, each)] == exported.split()


def test_the_members_and_fields():
    assert members(platforms.Platform()) == PLATFORM
    added = set(dir(platforms.Accelerator)) - set(dir(platforms.Platform))
    assert [name for name in added if not name.startswith("_")] == ["package"]
    assert members(platforms.Stream) == "copy(target,source) record(event) wait(event)"
    assert members(platforms.Event) == "query() synchronize()"
    assert members(platforms.Graph) == "release() replay()"
    assert {kind: " ".join(field.name for field in dataclasses.fields(kind)) for kind in FIELDS} == FIELDS


def test_the_ops_with_their_specs_and_arguments():
    assert {call(op.name, op.definition): " ".join(op.examples[0]._fields) for op in OPS.values()} == SPECS
    records = {
        name: " ".join(kind._fields)
        for op in OPS.values()
        for name, hint in typing.get_type_hints(op.definition).items()
        for kind in (hint, *typing.get_args(hint))
        if hasattr(kind, "_fields")
    }
    assert records == ARGUMENTS


@pytest.mark.parametrize("pattern", ["docs/**/*.md", "omnihal/port/templates/*", "examples/mojo/*/*.py"])
def test_what_we_show_to_porters_imports_only_exported_names(pattern):
    text = "\n".join(path.read_text(encoding="utf-8") for path in ROOT.glob(pattern))
    imports = [
        ast.parse(line).body[0] for line in re.findall(r"from omnihal\.platforms\S* import [\w, ]+", text)
    ]
    assert imports
    for node in imports:
        for alias in node.names:
            assert f"{node.module}.{alias.name}" in EXPORTS or alias.name in EXPORTS[node.module].split()
