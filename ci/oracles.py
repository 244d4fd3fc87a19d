"""`python -m ci.oracles FOLDER [NAME...]`: tiny checkpoints, each written and read by its format's library.

Beside each is golden.safetensors: the float32 logprobs that transformers gives for the library's dequantised
weights. tests/data/quantised holds a copy, so that the tests need none of these packages.
"""

import importlib.util
import json
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor

GROUP = 32
"""Two ranks cut through a group of the MLP's 96 inputs."""
_SIZES = {
    "vocab_size": 32,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 64,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}

Tensors = dict[str, Tensor]
Packer = Callable[[Tensor], tuple[Tensors, Tensor]]
"""From a matrix, its stored tensors and what the library reads from them."""


def _load(folder: Path, **options: Any) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)
    return model.requires_grad_(False)


def _save_random(folder: Path, kind: str) -> None:
    config = transformers.AutoConfig.for_model(kind, **_SIZES, **(_EXPERTS if "moe" in kind else {}))
    model: Any = transformers.AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
    for name, parameter in model.named_parameters():
        parameter.data.normal_(float("norm" in name), 0.2)
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink()


def _rewrite(folder: Path, config: dict[str, Any], pack: Packer) -> Any:
    """Packs each projection. Gives the model with the matrices that `pack` read back."""
    stored, read = load_file(file := folder / "model.safetensors"), {}
    for name in [name for name in stored if name.endswith("proj.weight")]:
        parts, read[name] = pack(stored.pop(name))
        stored |= {name.replace("weight", part): tensor.contiguous() for part, tensor in parts.items()}
    document = (folder / "config.json").read_text()
    with tempfile.TemporaryDirectory() as plain:
        Path(plain, "config.json").write_text(document)
        save_file(load_file(file) | {k: v.contiguous() for k, v in read.items()}, Path(plain, file.name))
        model = _load(Path(plain))
    save_file({name: tensor.clone() for name, tensor in stored.items()}, file)
    (folder / "config.json").write_text(json.dumps(json.loads(document) | {"quantization_config": config}))
    return model


def _with_weights_of(quantised: Any, plain: Any) -> Any:
    """The libraries may also round activations, which float32 does not do here."""
    weights = quantised.state_dict()
    plain.load_state_dict({name: weights[name] for name in plain.state_dict()})
    return plain


def _block_fp8(folder: Path) -> Any:
    def pack(weight: Tensor) -> tuple[Tensors, Tensor]:
        blocks = weight.view(-1, GROUP, weight.shape[1] // GROUP, GROUP)
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        values = (blocks / scales).view_as(weight).to(torch.float8_e4m3fn)
        return {"weight": values, "weight_scale_inv": scales[:, 0, :, 0]}, torch.zeros_like(weight)

    config = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
    plain = _rewrite(folder, config | {"weight_block_size": [GROUP, GROUP]}, pack)
    return _with_weights_of(_load(folder), plain)


def _compressed(folder: Path, preset: str, ignore: str = "lm_head") -> Any:
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    plain, model = _load(folder), _load(folder)
    config = QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=[ignore])
    for group in config.config_groups.values():
        for side in filter(None, (group.weights, group.input_activations)):
            side.group_size = side.group_size and GROUP
            side.block_structure = side.block_structure and [2 * GROUP, GROUP]  # The last rows are cut short.
    apply_quantization_config(model, config)
    for layer in (layer for layer in model.modules() if hasattr(layer, "weight_scale")):
        rows, columns = torch.atleast_2d(layer.weight_scale).shape
        height = (layer.quantization_scheme.weights.block_structure or [len(layer.weight) // rows])[0]
        padded = torch.nn.functional.pad(layer.weight, (0, 0, 0, rows * height - len(layer.weight)))
        blocks = padded.view(rows, height, columns, -1)
        found = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), layer.quantization_scheme.weights)
        fills = {"weight_scale": found[0], "weight_zero_point": found[1], "input_scale": torch.ones(1)}
        for name, values in fills.items():
            if hasattr(layer, name):
                getattr(layer, name).data.copy_(values.view_as(getattr(layer, name)))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(str(folder))
    (folder / "generation_config.json").unlink()
    reading = transformers.CompressedTensorsConfig(dequantize=True)
    return _with_weights_of(_load(folder, quantization_config=reading), plain)


def _ranges(weight: Tensor, bits: int, group: int, symmetric: bool) -> tuple[Any, Tensor, Tensor]:
    """A layer, and its scales and zero points [outputs, groups]."""
    layer = torch.nn.Linear(weight.shape[1], len(weight), bias=False)
    groups = (
        layer.requires_grad_(False)
        .weight.copy_(weight)
        .view(len(weight), -1, weight.shape[1] if group == -1 else group)
    )
    high = groups.abs().amax(-1) if symmetric else groups.amax(-1)
    low = -high if symmetric else groups.amin(-1)
    scales = ((high - low) / (2**bits - 3)).half().float()
    return layer, scales, torch.full_like(low, 2 ** (bits - 1)) if symmetric else (1 - low / scales).round()


def _awq(folder: Path) -> Any:
    # The package's top module imports its models, which need an older transformers.
    spec = importlib.util.find_spec("awq")
    assert spec is not None, "autoawq is not installed"
    sys.modules.setdefault("awq", importlib.util.module_from_spec(spec))
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    def pack(weight: Tensor) -> tuple[Tensors, Tensor]:
        layer, scales, zeros = _ranges(weight, 4, GROUP, symmetric=False)
        packed = WQLinear_GEMM.from_linear(layer, 4, GROUP, scales=scales.T, zeros=zeros.T)
        read = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, GROUP)
        return packed.state_dict(), read.T

    config = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm"}
    return _rewrite(folder, config, pack)


def _gptq(folder: Path, bits: int, group: int, symmetric: bool) -> Any:
    import auto_round  # noqa: F401  # Its extension cannot be imported first.
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    def pack(weight: Tensor) -> tuple[Tensors, Tensor]:
        outputs, inputs = weight.shape
        packed = QuantLinear(bits, group, inputs, outputs, bias=symmetric, g_idx=symmetric)
        packed.pack(*_ranges(weight, bits, group, symmetric), device="cpu")
        stored = dict(packed.state_dict())
        if symmetric:  # With a g_idx, which is in order here, the layer runs only if it is square.
            del packed.g_idx
        return stored, packed.float()(torch.eye(inputs)).T

    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": symmetric, "desc_act": False}
    return _rewrite(folder, config, pack)


_PRESETS = ("FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "W4A16", "W4A16_ASYM")
WRITERS: dict[str, Callable[[Path], Any]] = {
    "block-fp8": _block_fp8,
    **{f"ct-{name.lower()}": partial(_compressed, preset=name) for name in _PRESETS},
    "ct-w8a16-all-but-k": partial(_compressed, preset="W8A16", ignore="re:.*k_proj"),
    "awq": _awq,
    "gptq": partial(_gptq, bits=4, group=GROUP, symmetric=True),
    "gptq-8": partial(_gptq, bits=8, group=-1, symmetric=False),
    "moe-block-fp8": _block_fp8,
    "moe-awq": _awq,
    "moe-gptq": partial(_gptq, bits=4, group=GROUP, symmetric=False),
}


def write(root: Path, names: Sequence[str]) -> None:
    for name in names or WRITERS:
        torch.manual_seed(0)
        _save_random(folder := root / name, "qwen3_moe" if name.startswith("moe") else "qwen3")
        ids = torch.randint(_SIZES["vocab_size"], (12,))
        logprobs = WRITERS[name](folder).eval()(ids[None]).logits[0].log_softmax(-1)
        save_file({"ids": ids, "logprobs": logprobs}, folder / "golden.safetensors")


if __name__ == "__main__":
    write(Path(sys.argv[1]), sys.argv[2:])
