"""The aten ops that the models and the ops' references use, each with its dtypes and a call like theirs.

A test traces the built-in models, and fails when they use an op or a dtype that is missing here.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from omnihal.platforms.kernel import FLOAT_DTYPES as FLOATS
from omnihal.platforms.ops.verify import HOST

F32, I64, I32, BOOL = (torch.float32,), (torch.int64,), (torch.int32,), (torch.bool,)
EVERY = FLOATS + I64 + I32 + BOOL
PIXELS = (torch.uint8,)
_SAMPLE = ("sample",)
_NORMS = ("rms_norm", "rope_store")


class Operands:
    """[4, 16] tensors, made on the host so that a case runs no op on the device but its own."""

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


@dataclass(frozen=True)
class Case:
    name: str
    dtypes: tuple[torch.dtype, ...]
    call: Callable[[Operands], Tensor | tuple[Tensor, ...]]
    only_for: tuple[str, ...] = ()
    """The ops whose references alone use it, so that kernels for them make it unnecessary."""


CASES = (
    Case("zeros", EVERY, lambda t: torch.zeros(4, 16, dtype=t.dtype, device=t.device)),
    Case("full", I32, lambda t: torch.full((4, 16), 3, dtype=t.dtype, device=t.device)),
    Case("empty", EVERY + PIXELS, lambda t: torch.empty(4, 16, dtype=t.dtype, device=t.device).copy_(t.x)),
    Case("empty_like", FLOATS, lambda t: torch.empty_like(t.x).copy_(t.x)),
    Case("arange", I64 + I32, lambda t: torch.arange(-3, 40, 4, dtype=t.dtype, device=t.device)),
    Case("to", FLOATS, lambda t: (t.x.float(), t.x.float().to(t.dtype))),
    Case("to", I64 + PIXELS, lambda t: (t.x.float(), t.x.int())),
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
    Case("chunk", F32, lambda t: t.x.chunk(2, -1), ("swiglu",)),
    Case("split", FLOATS, lambda t: t.x.split(4, 1)),
    Case("cat", FLOATS + I64, lambda t: (torch.cat([t.x, t.y]), torch.cat([t.x[:, 3:], t.y], 1))),
    Case("stack", FLOATS + I64, lambda t: torch.stack([t.x, t.y], 1)),
    Case("index_select", EVERY, lambda t: (t.x[:, :9].index_select(0, t.ids), t.x.index_select(0, t.ids32))),
    Case("index_copy_", FLOATS + I64, lambda t: t.x.index_copy_(0, t.ids, t.y)),
    Case("index_fill_", BOOL, lambda t: t.x.view(-1).index_fill_(0, t.ids, True), _SAMPLE),
    Case("embedding", FLOATS, lambda t: F.embedding(t.ids.view(2, 2), t.x), ("embed",)),
    Case("gather", F32 + I64, lambda t: t.x.gather(1, t.ids[:, None])),
    Case("masked_fill", FLOATS + I64, lambda t: t.x.masked_fill(t.mask[:, :1], 0)),
    Case("masked_fill_", FLOATS, lambda t: t.x.masked_fill_(t.mask[:, :1], 0), ("paged_attention",)),
    Case("where", F32, lambda t: torch.where(t.mask, t.x, t.y), _SAMPLE),
    Case("add", FLOATS + I64 + I32, lambda t: (t.x + t.y, t.x + t.y[0], t.x + 3)),
    Case("add_", I64, lambda t: t.x.add_(t.y), _SAMPLE),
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
    Case("ne", I32, lambda t: t.x != 0),
    Case("lt", F32 + I64 + I32, lambda t: (t.x < 0, t.x < t.y[:, :1])),
    Case("le", I64, lambda t: t.x <= 0, _SAMPLE),
    Case("gt", F32, lambda t: t.x > 0, _SAMPLE),
    Case("ge", F32 + I32, lambda t: (t.x >= 1, t.x >= t.y[:, :1])),
    Case("bitwise_and", BOOL, lambda t: t.x & t.y, ("paged_attention",)),
    Case("bitwise_and", I64, lambda t: t.x & 0xFFFFFFFF, _SAMPLE),
    Case("bitwise_and", I32, lambda t: t.x[:, :, None] & t.y[0]),
    Case("bitwise_or", BOOL, lambda t: t.x | t.y[:, :1], _SAMPLE),
    Case("bitwise_xor", I64, lambda t: t.x ^ t.y, _SAMPLE),
    Case("bitwise_not", BOOL, lambda t: ~t.x),
    Case("bitwise_right_shift", I64, lambda t: (t.x & 0xFFFFFFFF) >> 9, _SAMPLE),
    Case("sum", F32, lambda t: (t.x.sum(-1), t.x.sum(0), t.x.view(2, 2, 16).sum(1))),
    Case("sum", BOOL, lambda t: t.x.sum(-1)),
    Case("mean", F32, lambda t: t.x.mean(-1, keepdim=True), _NORMS),
    Case("amax", F32, lambda t: t.x.amax(-1, keepdim=True), _SAMPLE),
    # Among equal logits, greedy sampling takes the first.
    Case("argmax", F32, lambda t: (t.x.argmax(-1), t.x.clamp(max=0).argmax(-1)), _SAMPLE),
    Case("argmin", F32, lambda t: t.x.argmin(1, keepdim=True)),
    Case("cumsum", F32, lambda t: t.positive.cumsum(-1), _SAMPLE),
    Case("sort", F32, lambda t: t.x.sort(-1, descending=True).values, _SAMPLE),
    Case("topk", F32, lambda t: tuple(t.x.topk(8))),
    Case("softmax", F32, lambda t: (t.x.softmax(-1), t.x.softmax(0))),
    Case("log_softmax", F32, lambda t: t.x.log_softmax(-1)),
    Case("layer_norm", F32, lambda t: F.layer_norm(t.x, (16,), t.y[0], t.y[1], 1e-6)),
    Case("linear", FLOATS, lambda t: (F.linear(t.x, t.y), F.linear(t.x.view(2, 2, 16), t.y, t.row))),
    Case("matmul", F32, lambda t: (t.x @ t.y.T, t.x.view(2, 2, 2, 8) @ t.y.view(2, 2, 8, 2))),
)
