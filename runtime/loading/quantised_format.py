"""How a checkpoint says that it is quantised. A variant that is not read is refused here, by name."""

import sys
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import NamedTuple

from omnihal.runtime.errors import CheckpointError, InvalidRequest
from omnihal.runtime.loading.checkpoint import Checkpoint
from omnihal.runtime.loading.config import Config

WHOLE = sys.maxsize
_QUANTIZE = "load the 16-bit checkpoint, and set quantize"


class Scheme(NamedTuple):
    layout: str
    block: tuple[int, int]
    """The outputs and the inputs that share a scale."""

    @property
    def bytes_per_weight(self) -> float:
        """With a 16-bit scale for each group of each row."""
        return (0.5 if self.layout == "int4" else 1) + 2 / self.block[1]


class QuantisedFormat(NamedTuple):
    """Which matrices are quantised, and by which of the schemes, follows from their tensors."""

    method: str
    schemes: tuple[Scheme, ...]
    zero_offset: int = 0
    """What a stored zero point lacks."""


def read_format(checkpoint: Checkpoint, folder: str = "") -> QuantisedFormat | None:
    config = Config.read(checkpoint, str(PurePosixPath(folder, "config.json")), optional=True)
    if config.has("quantization"):
        config.refuse("quantization", f"as MLX writes it, and omnihal reads: {', '.join(_READERS)}")
    key = next(filter(config.has, ("quantization_config", "compression_config")), None)
    return None if key is None else _read(config.section(key))


def layout_to_make(checkpoint: Checkpoint, quantize: str | None, random_weights: bool) -> str | None:
    """What unquantised matrices are rounded to. Those that a quantised checkpoint spares stay as they are."""
    if (format := read_format(checkpoint)) is None:
        return quantize
    layout = format.schemes[0].layout
    if quantize not in (None, layout):
        raise InvalidRequest(
            f"quantize is {quantize}, and {checkpoint.name} is {layout} already ({format.method}); "
            "leave it out, or load the 16-bit checkpoint"
        )
    return layout if random_weights else None


def read_format_beside(checkpoint: Checkpoint, folder: str, tensor: str) -> QuantisedFormat:
    """For a checkpoint with a quantised `tensor`, whose config.json does not say so."""
    for name, method in (("quantize_config.json", "gptq"), ("quant_config.json", "awq")):
        if checkpoint.has(file := str(PurePosixPath(folder, name))):
            return _read(Config.read(checkpoint, file), method)
    if checkpoint.has("hf_quant_config.json"):
        raise CheckpointError(
            f"{checkpoint.name} is quantised by ModelOpt, and omnihal reads: {', '.join(_READERS)}"
        )
    raise CheckpointError(
        f"{checkpoint.name} has the quantised tensor {tensor}, and its config.json lacks quantization_config"
    )


def _read(config: Config, usual_method: str | None = None) -> QuantisedFormat:
    if config.flag("load_in_4bit") or config.flag("load_in_8bit"):  # Older files name no method.
        usual_method = "bitsandbytes"
    method = config.string("quant_method", usual_method)
    if method.lower() not in _READERS:
        raise CheckpointError(
            f"{config.file} has {config.prefix}quant_method = {method[:40]!r}, and omnihal reads: "
            f"{', '.join(_READERS)}; {_QUANTIZE}"
        )
    return _READERS[method.lower()](config)


def _fp8(config: Config) -> QuantisedFormat:
    config.only("fmt", "e4m3")
    config.only("scale_fmt", "float")
    block = _block(config, "weight_block_size") if config.has("weight_block_size") else (WHOLE, WHOLE)
    return QuantisedFormat("fp8", (Scheme("fp8", block),))


def _compressed_tensors(config: Config) -> QuantisedFormat:
    config.only("transform_config", {})
    config.section("sparsity_config", optional=True).only("format", "dense")
    config.only("moe_sparsity_config", {})
    # Older releases saved compressed tensors as "frozen".
    config.only("quantization_status", "compressed", "frozen")
    formats = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized")
    config.only("format", *formats, "mixed-precision")
    groups, schemes = config.section("config_groups"), []
    for group in map(groups.section, groups.values):
        group.only("format", *formats)
        if group.has("weights"):
            schemes.append(_compressed_scheme(group.section("weights")))
            stored = group if group.has("format") else config
            if schemes[-1].layout == "int4" and stored.string("format", "") in formats[:-1]:
                stored.refuse("format", "and omnihal reads 4 bits only as pack-quantized")
    if not schemes:
        config.refuse("config_groups", "which quantises no weights")
    return QuantisedFormat("compressed-tensors", tuple(schemes))


def _compressed_scheme(weights: Config) -> Scheme:
    weights.only("type", "int", "float")
    is_float = weights.string("type", "int") == "float"
    weights.only("num_bits", *((8,) if is_float else (4, 8)))
    weights.only("symmetric", True, is_float)
    if weights.values.get("actorder") in (True, "group", "dynamic"):
        weights.refuse("actorder", f"which scatters each group's inputs; {_QUANTIZE}")
    weights.only("actorder", False, "weight", "static")
    weights.only("dynamic", False)
    weights.only("sub_block_structure")
    weights.only("scale_dtype", "torch.float32", "torch.float16", "torch.bfloat16")
    weights.only("strategy", "tensor", "channel", "group", "block")
    layout = "fp8" if is_float else f"int{weights.integer('num_bits', 8)}"
    strategy = weights.string("strategy", "group" if weights.has("group_size") else "tensor")
    if strategy == "block":
        return Scheme(layout, _block(weights, "block_structure"))
    if strategy == "group":
        return Scheme(layout, _group(weights, "group_size"))
    return Scheme(layout, (1 if strategy == "channel" else WHOLE, WHOLE))


def _awq(config: Config) -> QuantisedFormat:
    for key in ("bits", "w_bit"):
        config.only(key, 4)
    for key in ("version", "format", "checkpoint_format"):
        config.only(key, "gemm", "GEMM")
    config.only("zero_point", True)
    if config.string("backend", "").replace("_", "-") == "llm-awq":
        config.refuse("backend", "whose layout omnihal does not read")
    group = _group(config, "q_group_size" if config.has("q_group_size") else "group_size")
    return QuantisedFormat("awq", (Scheme("int4", group),))


def _gptq(config: Config) -> QuantisedFormat:
    for key in ("checkpoint_format", "format"):
        config.only(key, "gptq", "gptq_v2")
    config.only("is_marlin_format", False)
    config.only("pack_dtype", "int32")
    config.only("adapter")
    config.only("rotation")
    overrides = config.section("dynamic", optional=True)
    layers = [overrides.section(pattern) for pattern in overrides.values if not pattern.startswith("-:")]
    merged = [Config({**config.values, **each.values}, each.file, each.prefix) for each in (config, *layers)]
    second = config.string("checkpoint_format", config.string("format", "gptq")) == "gptq_v2"
    return QuantisedFormat("gptq", tuple(map(_gptq_scheme, merged)), zero_offset=0 if second else 1)


def _gptq_scheme(config: Config) -> Scheme:
    config.only("bits", 4, 8)
    group = _group(config, "group_size")
    if config.flag("desc_act") and group[1] != WHOLE and not config.flag("static_groups"):
        config.refuse(
            "desc_act", f"which scatters each group's inputs; choose another revision, or {_QUANTIZE}"
        )
    return Scheme(f"int{config.integer('bits')}", group)


def _group(config: Config, key: str) -> tuple[int, int]:
    return 1, WHOLE if config.values.get(key) == -1 else config.integer(key)


def _block(config: Config, key: str) -> tuple[int, int]:
    sizes = config.integers(key)
    if len(sizes) != 2 or 0 in sizes:
        config.refuse(key, "which is not two sizes")
    return sizes[0], sizes[1]


_READERS: dict[str, Callable[[Config], QuantisedFormat]] = {
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "awq": _awq,
    "gptq": _gptq,
}
