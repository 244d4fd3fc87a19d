"""The tensors that hold one quantised matrix in a checkpoint, and their conversion to the weight record."""

from collections.abc import Mapping
from typing import NoReturn

import torch
from torch import Tensor

from omnihal.platforms.ops.quantised_weight import MIDDLE_NIBBLE, QuantisedWeight
from omnihal.runtime.errors import CheckpointError, InvalidRequest
from omnihal.runtime.loading.checkpoint import Checkpoint
from omnihal.runtime.loading.quantised_format import QuantisedFormat, read_format, read_format_beside
from omnihal.runtime.loading.shard import Shard
from omnihal.runtime.loading.tensor_file import TensorFile, copy_to

_MARKS = (".qweight", ".weight_scale", ".weight_scale_inv")
"""Each quantised matrix has one tensor whose name ends so."""
_ACTIVATION_SCALES = (
    *(f".{of}_{what}" for of in ("input", "output", "q", "k", "v", "kv") for what in ("scale", "zero_point")),
    ".activation_scale",
)
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
"""Which nibble of a word holds each of its eight outputs."""


class PackedMatrix:
    """It reads nothing large until `read`. The subclasses know the formats."""

    PARTS: tuple[str, ...]
    """How the names of its tensors end."""
    shape: tuple[int, int]

    def __init__(self, module: str, files: Mapping[str, TensorFile], format: QuantisedFormat) -> None:
        self._module, self._files, self._format = module, files, format
        self.names = [f"{module}.{part}" for part in self.PARTS if self._has(part)]
        self.shape = self._shape()

    def read(self, device: torch.device, shard: Shard | None) -> QuantisedWeight:
        layout, values, scales, zeros = self._convert()
        if zeros is not None and zeros.shape != scales.shape:
            self._refuse(f"has {list(zeros.shape)} zero points for {list(scales.shape)} scales")
        if zeros is not None and bool((zeros == (MIDDLE_NIBBLE if layout == "int4" else 0)).all()):
            zeros = None  # Kernels are faster without them.
        whole = QuantisedWeight.of_blocks(values, scales, zeros, layout, self._block(layout, scales))
        return cut(whole, shard).apply(lambda tensor: copy_to(tensor, tensor.dtype, device))

    def _shape(self) -> tuple[int, int]:
        raise NotImplementedError

    def _convert(self) -> tuple[str, Tensor, Tensor, Tensor | None]:
        """The record's layout and values, and a scale and a zero point for each block."""
        raise NotImplementedError

    def _block(self, layout: str, scales: Tensor) -> tuple[int, int]:
        outputs, inputs = self.shape
        blocks = {
            (min(rows, outputs), min(columns, inputs))
            for stated, (rows, columns) in self._format.schemes
            if stated == layout and scales.shape == (-(-outputs // rows), -(-inputs // columns))
        }
        if len(blocks) != 1:
            self._refuse(f"is {layout} with {list(scales.shape)} scales, which is not what the config says")
        return blocks.pop()

    def _check_groups_in_order(self, part: str, layout: str, scales: Tensor) -> None:
        if self._has(part):
            groups, inputs = self._tensor(part, torch.int32, torch.int64), self.shape[1]
            in_order = torch.arange(inputs, device="cpu") // self._block(layout, scales)[1]
            if not (torch.equal(groups.long(), in_order) or bool((groups == -1).all())):  # -1 is unset.
                self._refuse(f"has a {part} that scatters each group's inputs, which omnihal does not read")

    def _has(self, part: str) -> bool:
        return f"{self._module}.{part}" in self._files

    def _file(self, part: str) -> tuple[TensorFile, str]:
        if (name := f"{self._module}.{part}") not in self._files:
            raise CheckpointError(f"the checkpoint lacks the tensor {name}")
        return self._files[name], name

    def _sizes(self, part: str) -> tuple[int, int]:
        file, name = self._file(part)
        if len(shape := file.shapes[name]) != 2 or 0 in shape:
            self._refuse(f"has a {part} of {list(shape)}, which is not a matrix")
        return shape[0], shape[1]

    def _tensor(self, part: str, *dtypes: torch.dtype) -> Tensor:
        file, name = self._file(part)
        if (tensor := file.stored(name)).dtype not in dtypes:
            self._refuse(f"has a {part} of {tensor.dtype}, which omnihal does not read")
        return tensor

    def _words(self, part: str) -> Tensor:
        self._sizes(part)
        return self._tensor(part, torch.int32)

    def _refuse(self, why: str) -> NoReturn:
        raise CheckpointError(f"the quantised matrix {self._module} {why}")


class _Bytes(PackedMatrix):
    """FP8 and int8, with a byte for each weight."""

    PARTS = ("weight", "weight_scale", "weight_scale_inv", "weight_zero_point", "weight_g_idx")

    def _shape(self) -> tuple[int, int]:
        return self._sizes("weight")

    def _convert(self) -> tuple[str, Tensor, Tensor, Tensor | None]:
        values = self._tensor("weight", torch.float8_e4m3fn, torch.int8)
        # Despite its name, weight_scale_inv multiplies too.
        scales = self._tensor("weight_scale" if self._has("weight_scale") else "weight_scale_inv", *_FLOATS)
        scales, zeros = torch.atleast_2d(scales), None
        layout = "int8" if values.dtype == torch.int8 else "fp8"
        if self._has("weight_zero_point"):
            zeros = torch.atleast_2d(self._tensor("weight_zero_point", values.dtype)).view(torch.int8)
            if layout == "fp8" and zeros.any():
                self._refuse("is FP8 with zero points, which omnihal does not read")
        self._check_groups_in_order("weight_g_idx", layout, scales)
        return layout, values.view(torch.uint8) if layout == "fp8" else values, scales, zeros


class _Words(PackedMatrix):
    """compressed-tensors' integers: packed along the inputs, and their zero points along the outputs."""

    PARTS = ("weight_packed", "weight_shape", "weight_scale", "weight_zero_point", "weight_g_idx")

    def _shape(self) -> tuple[int, int]:
        sizes = self._tensor("weight_shape", torch.int64, torch.int32).flatten().tolist()
        if len(sizes) != 2:
            self._refuse(f"has a weight_shape of {sizes[:4]}, which is not a matrix's")
        return sizes[0], sizes[1]

    def _convert(self) -> tuple[str, Tensor, Tensor, Tensor | None]:
        (outputs, inputs), words = self.shape, self._words("weight_packed")
        bits = next((bits for bits in (4, 8) if words.shape == (outputs, -(-inputs * bits // 32))), None)
        if bits is None or inputs * bits % 8:
            self._refuse(f"packs {list(self.shape)} into {list(words.shape)}, which omnihal does not read")
        scales, zeros = torch.atleast_2d(self._tensor("weight_scale", *_FLOATS)), None
        if self._has("weight_zero_point"):
            zeros = torch.atleast_2d(self._tensor("weight_zero_point", torch.int32, torch.int8))
            if zeros.dtype == torch.int32:
                zeros = _zero_points(_unpack(zeros.T, bits).T[:outputs], bits)
            elif bits == 4:  # Unpacked, they are signed.
                zeros = zeros + MIDDLE_NIBBLE
        self._check_groups_in_order("weight_g_idx", f"int{bits}", scales)
        return f"int{bits}", _values(words, bits)[:, : inputs * bits // 8], scales, zeros


class _Gptq(PackedMatrix):
    """[inputs, outputs], packed along the inputs, and its zero points along the outputs."""

    PARTS = ("qweight", "qzeros", "scales", "g_idx")

    def _bits(self) -> int:
        if (bits := 32 * self._sizes("qzeros")[1] / self._sizes("qweight")[1]) not in (4, 8):
            self._refuse(f"has {bits:.2g} bits a weight, and omnihal reads 4 and 8")
        return int(bits)

    def _shape(self) -> tuple[int, int]:
        words, outputs = self._sizes("qweight")
        return outputs, words * 32 // self._bits()

    def _convert(self) -> tuple[str, Tensor, Tensor, Tensor | None]:
        bits, scales = self._bits(), self._tensor("scales", *_FLOATS).t()
        zeros = (_unpack(self._words("qzeros"), bits) + self._format.zero_offset) & (2**bits - 1)
        self._check_groups_in_order("g_idx", f"int{bits}", scales)
        return f"int{bits}", _values(self._words("qweight").T, bits), scales, _zero_points(zeros.T, bits)


class _Awq(PackedMatrix):
    """[inputs, outputs], with weights and zero points both packed along the outputs, and interleaved."""

    PARTS = ("qweight", "qzeros", "scales")

    def _shape(self) -> tuple[int, int]:
        inputs, words = self._sizes("qweight")
        if inputs % 2:
            self._refuse(f"has {inputs} inputs, and omnihal reads 4 bits only in pairs")
        return 8 * words, inputs

    def _convert(self) -> tuple[str, Tensor, Tensor, Tensor | None]:
        words = self._words("qweight")
        # Pairing the inputs a word at a time is several times faster than unpacking each nibble.
        even, odd = (_bytes(words[first::2].T).unflatten(1, (-1, 4)) for first in (0, 1))
        pairs = (even & 0x0F) | (odd << 4), (even >> 4) | (odd & 0xF0)
        outputs = [pairs[nibble % 2][..., nibble // 2] for nibble in _AWQ_NIBBLES]
        values = torch.stack(outputs, 1).flatten(0, 1)
        zeros = _unpack(self._words("qzeros"), 4).unflatten(1, (-1, 8))[..., _AWQ_NIBBLES].flatten(1)
        return "int4", values, self._tensor("scales", *_FLOATS).t(), _zero_points(zeros.T, 4)


def find_packed(
    checkpoint: Checkpoint, folder: str, files: Mapping[str, TensorFile]
) -> dict[str, PackedMatrix]:
    """The quantised matrices among a folder's tensors, by the names that they would have unquantised."""
    if not (marks := [name for name in files if name.endswith(_MARKS)]):
        return {}
    format = read_format(checkpoint, folder) or read_format_beside(checkpoint, folder, marks[0])
    matrices = {}
    for module in (mark.rpartition(".")[0] for mark in marks):
        plain = _Words if f"{module}.weight_packed" in files else _Bytes
        kind: type[PackedMatrix] = {"awq": _Awq, "gptq": _Gptq}.get(format.method, plain)
        matrices[f"{module}.weight"] = kind(module, files, format)
    return matrices


def spare_tensors(files: Mapping[str, TensorFile], packed: Mapping[str, PackedMatrix]) -> dict[str, str]:
    """Why each tensor that only a quantiser adds is not needed."""
    spare = {}
    for name, file in files.items() if packed else ():
        if name.endswith(_ACTIVATION_SCALES):
            spare[name] = "only the weights are quantised"
        elif name.endswith(".bias") and f"{name[:-4]}weight" in packed and not file.stored(name).any():
            spare[name] = "AutoGPTQ gives a layer that has no bias one of zeros"
    return spare


def cut(weight: QuantisedWeight, shard: Shard | None) -> QuantisedWeight:
    """A shard of rows shares the weight's memory."""
    if shard is None:
        return weight
    if shard.axis == 0:
        return weight.apply(lambda tensor: tensor[shard.slices])
    if weight.layout == "int4" and (width := shard.stop - shard.start) % 2:
        raise InvalidRequest(f"4-bit weights cannot be cut into {width} inputs a rank; lower tensor_parallel")
    return weight.columns(shard.start, shard.stop)


def _bytes(words: Tensor) -> Tensor:
    return words.contiguous().flatten().view(torch.uint8).view(len(words), -1)


def _unpack(words: Tensor, bits: int) -> Tensor:
    """Each row's unsigned values, the lowest bits first."""
    packed = _bytes(words)
    return packed if bits == 8 else torch.stack([packed & 0x0F, packed >> 4], -1).flatten(1)


def _values(words: Tensor, bits: int) -> Tensor:
    """The record holds nibbles as they are packed, and bytes with a sign."""
    return _bytes(words) if bits == 4 else (_bytes(words) ^ 0x80).view(torch.int8)


def _zero_points(unsigned: Tensor, bits: int) -> Tensor:
    return (unsigned if bits == 4 else unsigned ^ 0x80).view(torch.int8)
