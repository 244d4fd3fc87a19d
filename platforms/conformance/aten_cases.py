"""The aten ops that the models and the ops' references use, each with its dtypes and a call like theirs.

A test traces the built-in models, and fails when they use an op or a dtype that is missing here.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from omnihal.platforms.kernel import FLOAT_DTYPES as FLOATS
from omnihal.platforms.ops.comparison import HOST
from omnihal.platforms.ops.random_tensors import RandomTensors

F32, I64, I32, BOOL = (torch.float32,), (torch.int64,), (torch.int32,), (torch.bool,)
EVERY = FLOATS + I64 + I32 + BOOL
PIXELS = (torch.uint8,)
_SAMPLE = ("sample",)
_NORMS = ("rms_norm", "rope_store")
_WIDE = 70_000


class Operands:
    """Made on the host, so that a case runs no op on the device but its own. `x` and `y` are [4, 16]."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device
        values = torch.randn(3, 4, 16, generator=torch.Generator().manual_seed(0), device=HOST)
        typed = values > 0 if dtype == torch.bool else values if dtype.is_floating_point else values * 9
        self.x, self.y = (part.to(dtype, copy=True).to(device) for part in typed[:2])
        self.positive = (values[0].abs() + 0.1).to(dtype).to(device)
        self.row = typed[2, 0, :4].to(dtype, copy=True).to(device)
        self.mask = (values[2] > 0).to(device)
        self.ids = torch.tensor([2, 0, 3, 1], device=HOST).to(device)
        self.ids32 = torch.tensor([3, 3, 0], dtype=torch.int32, device=HOST).to(device)

    @cached_property
    def loud(self) -> Tensor:
        """[4, 16], from -100 to 100: past where float32's `exp` overflows."""
        return self._placed(torch.linspace(-100, 100, 64, device=HOST).view(4, 16))

    @cached_property
    def logits(self) -> Tensor:
        """[2, 70000]: more columns than 16 bits can index. The largest lie near the end."""
        values = RandomTensors(HOST).normal((2, _WIDE), torch.float32, std=2)
        values[:, -9:-1] = torch.arange(12, 20, device=HOST)
        return self._placed(values)

    @cached_property
    def table(self) -> Tensor:
        """[70000, 4]"""
        return self._placed(RandomTensors(HOST).normal((_WIDE, 4), torch.float32))

    @cached_property
    def far_ids(self) -> Tensor:
        """The first odd numbers that bfloat16, float16, int16 and uint16 cannot hold."""
        return torch.tensor([257, 2049, 32769, 65537], device=HOST).to(self.device)

    @cached_property
    def deep(self) -> Tensor:
        """[4, 3072], mostly positive, so that a sum in 16 bits stops growing."""
        return self._placed(RandomTensors(HOST).normal((4, 3072), torch.float32, mean=1))

    def _placed(self, values: Tensor) -> Tensor:
        return values.to(self.dtype).to(self.device)


@dataclass(frozen=True)
class Case:
    name: str
    dtypes: tuple[torch.dtype, ...]
    call: Callable[[Operands], Tensor | tuple[Tensor, ...]]
    only_for: tuple[str, ...] = ()
    """The ops whose references alone use it, so that kernels for them make it unnecessary."""


CASES = (
    Case("zeros", EVERY, lambda t: torch.zeros(4, 16, dtype=t.dtype, device=t.device)),
    Case("zero_", FLOATS, lambda t: t.x[1].zero_()),
    Case("ones_like", F32, lambda t: torch.ones_like(t.x)),
    Case("full", I32, lambda t: torch.full((4, 16), 3, dtype=t.dtype, device=t.device)),
    Case("empty", EVERY + PIXELS, lambda t: torch.empty(4, 16, dtype=t.dtype, device=t.device).copy_(t.x)),
    Case("empty_like", FLOATS, lambda t: torch.empty_like(t.x).copy_(t.x)),
    Case("arange", I64 + I32, lambda t: torch.arange(-3, 40, 4, dtype=t.dtype, device=t.device)),
    Case("to", FLOATS, lambda t: (t.x.float(), t.x.float().to(t.dtype))),
    Case("to", I64 + BOOL + PIXELS, lambda t: (t.x.float(), t.x.int())),
    Case("to", (*I32, torch.int8), lambda t: t.x[1:3].float(), ("quantised_project",)),
    Case("copy_", EVERY + PIXELS, lambda t: t.x.copy_(t.y)),
    Case("contiguous", FLOATS, lambda t: t.x[:, 2:9].contiguous()),
    Case("view", EVERY + PIXELS, lambda t: t.x.view(2, -1, 4)),
    Case("reshape", FLOATS + I32, lambda t: t.x[:, :6].reshape(-1)),
    Case("flatten", FLOATS + I64, lambda t: t.x.flatten(0, 1)),
    Case("slice", EVERY + PIXELS, lambda t: (t.x[1:3, 4:], t.x[:, ::3])),
    Case("select", EVERY, lambda t: t.x[:, -1]),
    Case("unsqueeze", EVERY, lambda t: t.x[:, None]),
    Case("transpose", FLOATS, lambda t: t.x.transpose(0, 1)),
    Case("permute", FLOATS, lambda t: (t.x.view(4, 2, 8).permute(2, 0, 1), t.x.T)),
    Case("unfold", FLOATS, lambda t: (t.x.unfold(1, 7, 1), t.x.view(16, 4).unfold(0, 4, 2))),
    Case("as_strided", EVERY, lambda t: t.x.as_strided((3, 5), (16, 2), 1)),
    Case("chunk", F32, lambda t: t.x.chunk(2, -1), ("swiglu", "experts")),
    Case("split", FLOATS + I64 + PIXELS, lambda t: t.x.split(4, 1)),
    Case("cat", FLOATS + I64, lambda t: (torch.cat([t.x, t.y]), torch.cat([t.x[:, 3:], t.y], 1))),
    Case("pad", FLOATS, lambda t: F.pad(t.x.view(2, 2, 16), (0, 0, 1, 2))),
    Case("stack", FLOATS + I64, lambda t: torch.stack([t.x, t.y], 1)),
    Case("index_select", EVERY, lambda t: (t.x[:, :9].index_select(0, t.ids), t.x.index_select(0, t.ids32))),
    Case("index_copy_", FLOATS + I64, lambda t: t.x.index_copy_(0, t.ids, t.y)),
    Case("index_copy_", I32, lambda t: t.x.view(-1).index_copy_(0, t.ids, t.y[0, :4])),
    Case("index_fill_", BOOL, lambda t: t.x.view(-1).index_fill_(0, t.ids, True), _SAMPLE),
    Case("embedding", FLOATS, lambda t: F.embedding(t.ids.view(2, 2), t.x), ("embed",)),
    Case("gather", F32 + I64, lambda t: t.x.gather(1, t.ids[:, None])),
    Case("scatter_add_", F32, lambda t: t.x.scatter_add_(1, t.ids[:, None], t.row[:, None])),
    Case("masked_fill", FLOATS + I64, lambda t: t.x.masked_fill(t.mask[:, :1], 0)),
    Case("masked_fill_", FLOATS, lambda t: t.x.masked_fill_(t.mask[:, :1], 0), ("paged_attention",)),
    Case("where", F32 + I64, lambda t: torch.where(t.mask, t.x, t.y)),
    Case("add", FLOATS + I64 + I32, lambda t: (t.x + t.y, t.x + t.y[0], t.x + 3)),
    Case("add_", I64, lambda t: t.x.add_(t.y), _SAMPLE),
    Case("addcmul_", F32, lambda t: t.x.addcmul_(t.y, t.row[:, None], value=-1)),
    Case("sub", F32 + I64 + I32, lambda t: (t.x - t.y[:, :1], t.x - 3)),
    Case("mul", F32 + I64, lambda t: (t.x * t.y[0], t.x * 3)),
    Case("div", F32, lambda t: t.x / t.positive[:, :1]),
    Case("reciprocal", F32, lambda t: t.positive.reciprocal()),
    Case("abs", F32, lambda t: t.x.abs()),
    Case("clamp", FLOATS + I64 + I32, lambda t: (t.x.clamp(-1, 1), t.x.clamp(min=0), t.x.clamp(max=1))),
    Case("minimum", I64, lambda t: torch.minimum(t.x, t.y), _SAMPLE),
    Case("exp", F32, lambda t: t.x.exp()),
    Case("log1p", F32, lambda t: t.positive.log1p(), _SAMPLE),
    Case("sqrt", F32, lambda t: t.positive.sqrt()),
    Case("rsqrt", F32, lambda t: t.positive.rsqrt(), _NORMS),
    Case("sin", F32, lambda t: (t.x * 1000).sin()),  # RoPE's angles grow with the position.
    Case("cos", F32, lambda t: (t.x * 1000).cos()),
    Case("silu", FLOATS, lambda t: F.silu(t.x)),
    Case("gelu", FLOATS, lambda t: F.gelu(t.x)),
    Case("elu", F32, lambda t: F.elu(t.x)),
    Case("tanh", F32, lambda t: t.x.tanh()),
    Case("sigmoid", F32, lambda t: t.x.sigmoid()),
    Case("eq", F32 + I64, lambda t: t.x == 0),
    Case("ne", I64 + I32, lambda t: t.x != 0),
    Case("lt", F32 + I64 + I32, lambda t: (t.x < 0, t.x < t.y[:, :1])),
    Case("le", I64, lambda t: t.x <= 0, _SAMPLE),
    Case("gt", F32, lambda t: t.x > 0),
    Case("ge", F32 + I64 + I32, lambda t: (t.x >= 1, t.x >= t.y[:, :1])),
    Case("bitwise_and", BOOL, lambda t: t.x & t.y),
    Case("bitwise_and", I64, lambda t: t.x & 0xFFFFFFFF, _SAMPLE),
    Case("bitwise_and", I32, lambda t: t.x[:, :, None] & t.y[0]),
    Case("bitwise_or", BOOL, lambda t: t.x | t.y[:, :1], _SAMPLE),
    Case("bitwise_or_", BOOL, lambda t: t.x[:, 4:].bitwise_or_(t.y[:, :1])),
    Case("bitwise_xor", I64, lambda t: t.x ^ t.y, _SAMPLE),
    Case("bitwise_not", BOOL, lambda t: ~t.x),
    Case("bitwise_right_shift", I64, lambda t: (t.x & 0xFFFFFFFF) >> 9, _SAMPLE),
    Case("sum", F32, lambda t: (t.x.sum(-1), t.x.sum(0), t.x.view(2, 2, 16).sum(1))),
    Case("sum", BOOL, lambda t: t.x.sum(-1)),
    Case("mean", F32, lambda t: t.x.mean(-1, keepdim=True), _NORMS),
    Case("amax", F32, lambda t: t.x.amax(-1, keepdim=True)),
    # Among equal logits, greedy sampling takes the first.
    Case("argmax", F32, lambda t: (t.x.argmax(-1), t.x.clamp(max=0).argmax(-1))),
    Case("argmin", F32, lambda t: t.x.argmin(1, keepdim=True)),
    Case("cumsum", F32, lambda t: (t.positive.cumsum(-1), t.positive.cumsum(0)), (*_SAMPLE, "experts")),
    Case("sort", F32, lambda t: t.x.sort(-1, descending=True).values, (*_SAMPLE, "route")),
    Case("topk", F32, lambda t: tuple(t.x.topk(8))),
    Case("softmax", F32, lambda t: (t.x.softmax(-1), t.x.softmax(0))),
    Case("log_softmax", F32, lambda t: t.x.log_softmax(-1)),
    Case("layer_norm", FLOATS, lambda t: F.layer_norm(t.x, (16,), t.y[0], t.y[1], 1e-6)),
    Case("linear", FLOATS, lambda t: (F.linear(t.x, t.y), F.linear(t.x.view(2, 2, 16), t.y, t.row))),
    Case("matmul", FLOATS, lambda t: (t.x @ t.y.T, t.x.view(2, 2, 2, 8) @ t.y.view(2, 2, 8, 2))),
)

LARGE_CALLS: dict[str, Callable[[Operands], Tensor | tuple[Tensor, ...]]] = {
    "embedding": lambda t: F.embedding(t.far_ids, t.table),
    "index_select": lambda t: t.table.index_select(0, t.far_ids),
    "index_copy_": lambda t: t.table.index_copy_(0, t.far_ids, t.loud[:, :4])[-5000:],
    "gather": lambda t: t.logits.gather(1, t.far_ids.view(2, 2)),
    "argmax": lambda t: t.logits.argmax(-1),
    "topk": lambda t: tuple(t.logits.topk(8)),
    "sort": lambda t: t.logits.sort(-1, descending=True).values,
    "cumsum": lambda t: t.deep.cumsum(-1),
    "softmax": lambda t: (t.loud.softmax(-1), t.logits.softmax(-1)),
    "log_softmax": lambda t: (t.loud.log_softmax(-1), t.logits.log_softmax(-1)),
    "silu": lambda t: F.silu(t.loud),
    "gelu": lambda t: F.gelu(t.loud),
    "elu": lambda t: F.elu(t.loud),
    "tanh": lambda t: t.loud.tanh(),
    "sigmoid": lambda t: t.loud.sigmoid(),
    "linear": lambda t: F.linear(t.deep, t.deep),
}
"""For the cases of these names, a second call in each float dtype, with real models' sizes and magnitudes."""
