"""Compares a short prompt's pass over our attention with the class's plain forward, on the same weights.

In 16 bits, rounding grows from layer to layer until it hides a fault. So each layer's attention is compared
alone, and the pass goes on from the plain result. What lies between two layers then rounds alike in both.
"""

import random
import sys
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionMaskInterface
from transformers.masking_utils import eager_mask

from omnihal.models.via_transformers.attention import PROBED, PagedAttention, attending_with
from omnihal.models.via_transformers.decoder import ClassDecoder
from omnihal.models.via_transformers.skeleton import Unsupported
from omnihal.platforms.ops.paged_batch import PagedBatch
from omnihal.platforms.ops.table import OpTable

_TOKENS = 16
_TOLERANCES = {torch.float32: 0.002, torch.float16: 0.005, torch.bfloat16: 0.02}
"""Of the median token's error, as a share of the spread of its values."""

AttentionMaskInterface.register(PROBED, eager_mask)


class Probe:
    def __init__(self, model: Any, vocabulary: int, context: int, device: torch.device) -> None:
        """Runs the plain forward, so it comes before `ClassDecoder` changes the model."""
        prompt = random.Random(0).choices(range(vocabulary), k=min(_TOKENS, context))
        self._ids = torch.tensor(prompt, device="cpu").to(device)
        self._attended: list[Tensor] = []
        row, model.config._attn_implementation = self._ids[None], PROBED
        with attending_with(self._attend_plainly):
            logits = model(input_ids=row, attention_mask=torch.ones_like(row), use_cache=False).logits
        self._logits = logits[0].float().cpu()

    def _attend_plainly(self, module: nn.Module, *arguments: Any, **options: Any) -> Tensor:
        """The class's own attention, in float32, since it would round its scores to 16 bits."""
        eager = sys.modules[type(module).__module__].eager_attention_forward
        heads, rest = arguments[:3], arguments[3:]
        attended, _ = eager(module, *(each.float() for each in heads), *rest, **options)
        self._attended.append(attended.to(heads[-1].dtype).contiguous())
        return self._attended[-1].clone()

    def check(self, decoder: ClassDecoder, ops: OpTable) -> None:
        shape, ids, layers = decoder.attention, self._ids[:, None], enumerate(self._attended)
        if not self._logits.isfinite().all():
            remedy = "; set dtype to bfloat16 or float32" * (shape.dtype == torch.float16)
            raise Unsupported(f"gives logits that are NaN or infinite in its plain forward{remedy}")
        caches = shape.allocate(1, ops.page_size(shape.spec()))
        for cache in caches:
            cache.keys.zero_()
            cache.values.zero_()
        at = torch.arange(len(ids), device=ids.device)
        batch = PagedBatch(at[:1, None].int(), at[-1:].int() + 1, at, [len(ids)])
        paged = PagedAttention(ops, shape, caches, batch)

        def attend(*arguments: Any, **options: Any) -> Tensor:
            ours, (layer, plain) = paged(*arguments, **options), next(layers)
            _compare(f"results in layer {layer}", ours, plain[0])
            return plain.view_as(ours).to(ours.dtype)

        _compare("logits", decoder.logits(decoder.run_trunk(ids, at[:, None], attend)), self._logits)


def _compare(what: str, ours: Tensor, plain: Tensor) -> None:
    actual, expected = (each.float().cpu().flatten(1) for each in (ours, plain))
    error = float(((actual - expected).std(1) / expected.std(1).clamp(min=1e-6)).median())
    if not error <= _TOLERANCES[ours.dtype]:
        raise Unsupported(
            f"gives other {what} over omnihal's attention than in its plain forward, by {error:.1%}"
        )
