"""A LoRA adapter, merged into each tensor as it is read."""

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from omnihal.runtime.errors import CheckpointError
from omnihal.runtime.loading.checkpoint import ADAPTER_CONFIG, Checkpoint, first_few
from omnihal.runtime.loading.peft_config import peft_scales, read_peft_config
from omnihal.runtime.loading.shard import Shard
from omnihal.runtime.loading.tensor_file import TensorFile, copy_to

_PEFT_PREFIX = "base_model.model."
_PLAIN = ("lora_down.weight", "lora_up.weight")
_PEFT = ("lora_A.weight", "lora_B.weight")
_PEFT_EMBEDDING = ("lora_embedding_A", "lora_embedding_B")
_FROZEN = ".base_layer."


class _Product(NamedTuple):
    down: str
    up: str
    rank: int
    scale: float
    transposed: bool


class LowRank(NamedTuple):
    """Adds `up @ down` to a matrix."""

    up: Tensor
    down: Tensor


class Adapter:
    """Holds only the names of an adapter's tensors, and reads each when the model takes its weight."""

    def __init__(self, path: Path, strength: float, stack: ExitStack) -> None:
        self._path, folder = path, Checkpoint(str(path.parent), path.parent)
        self._file = TensorFile(folder, path.name, stack)
        self._wholes: dict[str, str] = {}  # Tensors that PEFT saved whole, by the weight that each replaces.
        config = None
        if any(key.endswith(_PEFT + _PEFT_EMBEDDING) for key in self._file.shapes):
            if not folder.has(ADAPTER_CONFIG):
                self._refuse(f"has PEFT's layout, so its scale is in {ADAPTER_CONFIG}; put that beside it")
            config = read_peft_config(folder)
        modules: dict[str, dict[str, str]] = defaultdict(dict)
        for key in self._file.shapes:
            name = key.removeprefix(_PEFT_PREFIX).removeprefix("diffusion_model.")
            ends = (end for end in (*_PLAIN, *_PEFT, *_PEFT_EMBEDDING, "alpha") if name.endswith(f".{end}"))
            if end := next(ends, None):
                first = modules[name.removesuffix(f".{end}")].setdefault(end, key)
            elif config and name.endswith((".weight", ".bias")):
                first = self._wholes.setdefault(name.replace(_FROZEN, "."), key)
            else:
                self._refuse(f"has the tensor {key}, which is no part of a LoRA that omnihal merges")
            if first != key:
                self._refuse(f"has both {first} and {key}")
        if not modules:
            self._refuse("has no tensors")
        pairs = {name: self._pair(keys) for name, keys in modules.items()}
        ranks = {name: pair.rank for name, pair in pairs.items() if not pair.down.endswith(_PLAIN)}
        scales = peft_scales(config, ranks) if config else {}
        self._products = {
            f"{name}.weight": pair._replace(scale=scales.get(name, pair.scale) * strength)
            for name, pair in pairs.items()
        }

    def changes(self, name: str) -> bool:
        return name in self._products or name in self._wholes

    def replaces(self, name: str) -> bool:
        return name in self._wholes

    def tie(self, first: str, second: str) -> None:
        """The two are one weight in the base model, so a saved copy of that weight replaces both."""
        for name, twin in ((first, second), (second, first)):
            if _FROZEN in self._wholes.get(name, ""):
                self._wholes.setdefault(twin, self._wholes[name])

    def merge(
        self,
        name: str,
        shape: tuple[int, ...],
        device: torch.device,
        shard: Shard | None,
        base: Callable[[], Tensor],
    ) -> Tensor:
        """A shard of a weight that the adapter changes, in float32. `base` reads the checkpoint's shard."""
        if key := self._wholes.get(name):
            if self._file.shapes[key] != shape:
                self._refuse_shapes(name, shape, key)
            weight = copy_to(self._finite(key, shard), torch.float32, device)
        else:
            weight = base()
        if product := self._products.get(name):
            up, down = self._factors(product, name, shape, shard)
            weight += _multiply(up, down.flatten(1), device).mul_(product.scale).view_as(weight)
        return weight

    def unmerged(self, name: str, shape: tuple[int, int], shard: Shard | None) -> LowRank | None:
        """A shard of what it adds to a matrix, on the host. None if that is nothing, or not all it does."""
        if name in self._wholes or not (product := self._products.get(name)):
            return None
        up, down = self._factors(product, name, shape, shard)
        return LowRank(up.float() * product.scale, down)

    def check_all_merged(self, is_claimed: Callable[[str], bool]) -> None:
        keys = self._wholes | {name: product.down for name, product in self._products.items()}
        if lost := sorted(key for name, key in keys.items() if not is_claimed(name)):
            self._refuse(f"has tensors that match no weight: {first_few(lost)}; is it for another model?")

    def _pair(self, keys: dict[str, str]) -> _Product:
        layout = next((pair for pair in (_PEFT, _PEFT_EMBEDDING) if keys.keys() & pair), _PLAIN)
        if missing := [end for end in layout if end not in keys]:
            self._refuse(f"has {min(keys.values())} without its {missing[0]}")
        down, up = (keys.pop(end) for end in layout)
        alpha = keys.pop("alpha", None) if layout is _PLAIN else None
        if keys:
            self._refuse(f"has both {down} and {min(keys.values())}")
        rank, *inputs = self._file.shapes[down] or (0,)
        if not (rank and inputs) or self._file.shapes[up][1:2] != (rank,):
            self._refuse(f"has {self._describe(down, up)}, which have no rank in common")
        scale = 1.0
        if alpha:
            scale = self._file.number(alpha) / rank if math.prod(self._file.shapes[alpha]) == 1 else math.nan
            if not math.isfinite(scale):
                self._refuse(f"has {alpha}, which is not one finite number")
        return _Product(down, up, rank, scale, layout is _PEFT_EMBEDDING)

    def _factors(
        self, product: _Product, name: str, shape: tuple[int, ...], shard: Shard | None
    ) -> tuple[Tensor, Tensor]:
        """A shard of [outputs, rank] and [rank, *shape[1:]]. A convolution's may be stored flat."""
        up, down = self._finite(product.up), self._finite(product.down)
        if product.transposed:
            up, down = down.transpose(0, 1), up.transpose(0, 1)
        rank, (outputs, *inputs) = len(down), shape
        up_fits = up.shape[:2] == (outputs, rank) and up.numel() == outputs * rank
        if not (inputs and up_fits and list(down.shape[1:]) in (inputs, [math.prod(inputs)])):
            self._refuse_shapes(name, shape, product.down, product.up)
        up, down = up.flatten(1), down.reshape(rank, *inputs)
        if shard is None:
            return up, down
        return (up[shard.slices], down) if shard.axis == 0 else (up, down[shard.slices])

    def _finite(self, key: str, shard: Shard | None = None) -> Tensor:
        view = self._file.view(key, shard)
        if view.numel() and not all(math.isfinite(extreme) for extreme in view.aminmax()):
            self._refuse(f"has values that are NaN or infinite in {key}")
        return view

    def _describe(self, *keys: str) -> str:
        return " and ".join(f"{key} of {list(self._file.shapes[key])}" for key in keys)

    def _refuse_shapes(self, name: str, shape: tuple[int, ...], *keys: str) -> NoReturn:
        self._refuse(f"has {self._describe(*keys)}, and {name} is {list(shape)}; is it for another model?")

    def _refuse(self, why: str) -> NoReturn:
        raise CheckpointError(f"the adapter {self._path} {why}")


def _multiply(up: Tensor, down: Tensor, device: torch.device) -> Tensor:
    """A float32 product, even where the device rounds float32 operands to TF32, as it may for a 16-bit model.

    That rounding leaves bfloat16 values as they are. So wider factors are split into such values and a
    remainder, which is too small for its rounding to matter.
    """
    narrow = up.dtype == down.dtype == torch.bfloat16
    up, down = copy_to(up, torch.float32, device), copy_to(down, torch.float32, device)
    if narrow:
        return up @ down
    high_up, high_down = up.bfloat16().float(), down.bfloat16().float()
    return torch.cat([up - high_up, high_up, high_up], dim=1) @ torch.cat([down, down - high_down, high_down])
