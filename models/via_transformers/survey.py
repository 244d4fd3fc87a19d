"""Runs a model with no weights, to learn what each of its layers asks of attention."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AttentionMaskInterface, PreTrainedModel

from omnihal.models.via_transformers.attention import SURVEYED, attending_with, token_rows
from omnihal.models.via_transformers.skeleton import Unsupported, fix_rotary_frequencies

_OWN_MASK = "masks its attention itself, outside the attention interface"
_FEATURES = {"softcap": "soft-caps its attention scores", "s_aux": "has attention sinks"}
# The mask decides the window, as in the class's plain forward. The rest pass by attention.
_HARMLESS = {"sliding_window", "position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep"}


class Heads(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int


@dataclass(frozen=True)
class Survey:
    heads: Heads
    windows: tuple[int | None, ...]
    """For each call of attention, in order."""
    trunk: str
    """The path of the module that turns ids into hidden states."""
    width: int
    vocabulary: int
    used: frozenset[str]
    """The tensors that text passes through, which leaves out a vision tower."""


@dataclass(frozen=True)
class _Mask:
    """Stands for a mask tensor, so a class that computes with its mask fails."""

    sees: Callable[..., Tensor]

    def __getattr__(self, name: str) -> NoReturn:
        raise (AttributeError if name.startswith("__") else Unsupported)(_OWN_MASK)

    def __radd__(self, scores: Tensor) -> NoReturn:
        raise Unsupported(_OWN_MASK)

    def window(self, context: int) -> int | None:
        keys, zero = torch.arange(context, device="cpu"), torch.zeros((), dtype=torch.int64, device="cpu")
        window = int(self.sees(zero, zero, keys[-1], keys).sum())
        for query in (keys[0], keys[context // 3], keys[-2], keys[-1]):
            expected = (keys <= query) & (keys > query - window)
            if not bool((self.sees(zero, zero, query, keys) == expected).all()):
                raise Unsupported("has a mask that is neither causal nor a sliding window")
        return window if window < context else None


class _Reads(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.ids.update(map(id, tree_leaves((args, kwargs))))
        return op(*args, **(kwargs or {}))


def _note_attention(
    calls: list[tuple[Heads, _Mask]],
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    scaling: float | None = None,
    dropout: float = 0.0,
    **options: object,
) -> Tensor:
    for name, option in options.items():
        if name not in _HARMLESS and option is not None and option is not False:
            raise Unsupported(f"{_FEATURES.get(name, 'gives attention an unknown option')} ({name})")
    if not isinstance(attention_mask, _Mask):
        raise Unsupported(_OWN_MASK)
    if key.shape != value.shape or key.shape[2] != query.shape[2] or key.shape[3] % 2:
        raise Unsupported(f"attends to keys of {list(key.shape[1:])} and values of {list(value.shape[1:])}")
    calls.append((Heads(query.shape[1], key.shape[1], key.shape[3]), attention_mask))
    return query.transpose(1, 2).contiguous()


AttentionMaskInterface.register(SURVEYED, lambda mask_function, **_: _Mask(mask_function))


def survey(model: Any, context: int) -> Survey:
    """`model` is all on the meta device, where work that cannot be captured fails too. It is used up."""
    calls: list[tuple[Heads, _Mask]] = []
    finished: list[tuple[str, int]] = []

    def note_end(path: str, module: nn.Module, inputs: object, outputs: Any) -> None:
        finished.append((path, outputs[0].shape[-1]))

    for path, module in model.named_modules():
        if path and isinstance(module, PreTrainedModel):
            module.register_forward_hook(partial(note_end, path))
    model.config._attn_implementation = SURVEYED
    model.config._experts_implementation = "batched_mm"  # Its shapes depend on no values.
    fix_rotary_frequencies(model)
    ids = torch.zeros(2, 1, dtype=torch.int64, device="meta")
    with _Reads() as reads, attending_with(partial(_note_attention, calls)):
        logits = model(**token_rows(ids, ids)).logits
    if not calls or not finished:
        raise Unsupported("does not use the attention interface")
    if len(shapes := {heads for heads, _ in calls}) > 1:
        raise Unsupported("has layers whose heads differ in number or size")
    windows = {mask: mask.window(context) for mask in {mask for _, mask in calls}}
    if len(set(windows.values()) - {None}) > 1:
        raise Unsupported("has sliding windows of several sizes")
    used = frozenset(name for name, held in model.state_dict(keep_vars=True).items() if id(held) in reads.ids)
    return Survey(shapes.pop(), tuple(windows[m] for _, m in calls), *finished[-1], logits.shape[-1], used)
