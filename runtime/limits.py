"""The batch, the token budget and the KV pool, as they follow from the settings, the model and the device."""

import sys
from dataclasses import dataclass
from typing import NamedTuple

from omnihal.runtime.errors import InvalidRequest
from omnihal.runtime.settings import NGRAM, Settings

DEFAULT_CONTEXT = 32_768
SMALLEST_DEFAULT_BATCH = 32
NGRAM_TOKENS, MODEL_TOKENS = 7, 4
"""The defaults of `draft_tokens`."""
UNKNOWN_BYTES = sys.maxsize
"""The memory of a device that reports none. Only a failed allocation shows its limit."""
_UNMEASURED_CONTEXT = 8192
_COPIED_BYTES = 1 << 27


@dataclass(frozen=True)
class Limits:
    max_batch: int
    max_context: int
    """Tokens of one request, prompt and output together. Never more than the pool holds."""
    page_size: int
    pages: int
    prefill_chunk: int
    """The token budget: the most prompt tokens in one step."""
    paced_chunk: int = sys.maxsize
    """The budget of a step that a stream waits for."""
    pool_bytes: int = 0
    """With the spare page."""
    spare_bytes: int = sys.maxsize
    """What was free at the load, beside the weights and the pool."""
    source_pages: int = 0
    """Each request of an encoder-decoder model holds these too, for its cross-attention."""
    draft_tokens: int = 0
    """The most for one sequence in a step. 0 without `draft`."""
    balanced_tokens: int = 1
    """The arithmetic for about this many tokens takes as long as reading the weights."""
    pipeline_stages: int = 1
    """As many batches are in flight, and a sequence decodes in only one of them."""
    host_pages: int = 0
    """Of the host tier."""

    @property
    def copied_pages(self) -> int:
        """The most that go to or from the host in one copy. The device has a buffer for them."""
        page_bytes = max(self.pool_bytes // (self.pages + 1), 1)
        return max(min(_COPIED_BYTES // page_bytes, self.pages // 16), 1)

    @property
    def checked_tokens(self) -> int:
        """The most in a step that checks drafts."""
        return max(self.balanced_tokens // 2, 32) if self.draft_tokens else 0

    @property
    def table_width(self) -> int:
        return self.pages_for(self.max_context)

    @property
    def request_pages(self) -> int:
        """The most that one request holds."""
        return self.source_pages + self.table_width

    @property
    def packs(self) -> bool:
        """Whether prompts may share a step. Cross-attention takes only equal rows."""
        return not self.source_pages

    @property
    def batched_picture_tokens(self) -> int:
        """The most in a denoising step that several pictures share. More would only delay other work."""
        return self.prefill_chunk // 4

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)


class DeviceClass(NamedTuple):
    """The defaults for devices of one size. Memory stands for speed too, since the two grow together."""

    least_gib: int
    batch: int
    prefill_chunk: int
    paced_chunk: int
    balanced_tokens: int

    @staticmethod
    def of(settings: Settings, free_bytes: int, total_bytes: int, is_host: bool) -> "DeviceClass":
        """By the memory that the model may have, before its weights are loaded."""
        if total_bytes == UNKNOWN_BYTES:
            return UNMEASURED
        room = min(free_bytes, (settings.memory_fraction or 1) * total_bytes)
        return HOST if is_host else next(each for each in _ACCELERATORS if room >= each.least_gib << 30)


HOST = DeviceClass(0, SMALLEST_DEFAULT_BATCH, 512, 32, 6)
UNMEASURED = DeviceClass(0, SMALLEST_DEFAULT_BATCH, 512, 256, 32)
_ACCELERATORS = (
    DeviceClass(60, 512, 8192, 1024, 256),
    DeviceClass(30, 256, 4096, 512, 128),
    DeviceClass(14, 128, 2048, 256, 96),
    DeviceClass(0, 64, 512, 256, 64),
)
LARGEST_DEFAULT_BATCH = _ACCELERATORS[0].batch


class Appetite(NamedTuple):
    """What a kind of model makes use of."""

    batch_divisor: int
    """Of the device class's batch."""
    usual_tokens: int
    """What the default pool holds for each running request."""
    most_tokens: int
    """What a running request can use, and so the most that `memory_fraction` gives it."""
    share: float
    """The most of the free memory that the default pool takes."""
    contexts: int = 1
    """How many whole contexts the pool should hold at the least."""


TEXT = Appetite(2, 2048, sys.maxsize, 0.8)
SPEECH = Appetite(1, 384, 1024, 0.5)
RECORDINGS = Appetite(8, 512, sys.maxsize, 0.5)
PICTURES = Appetite(8, 1024, sys.maxsize, 0.5, contexts=2)


@dataclass(frozen=True)
class Footprint:
    """A loaded model's needs beside its weights. Those of its steps are estimates, on the high side."""

    appetite: Appetite
    context: int
    kv_bytes_per_token: int
    step_bytes_per_token: int = 0
    bytes_per_slot: int = 0
    fixed_bytes: int = 0
    source_tokens: int = 0
    """The keys of a request's cross-attention, which the pool holds beside its context."""

    def workspace(self, max_batch: int, prefill_chunk: int) -> int:
        """The bytes of activations, graphs and each request's state."""
        return self.fixed_bytes + max_batch * self.bytes_per_slot + prefill_chunk * self.step_bytes_per_token


class Room(NamedTuple):
    """The bytes beside the weights."""

    free: int
    allowance: int | None
    """Those that `memory_fraction` leaves."""

    def part(self, share: int, of: int) -> "Room":
        return Room(self.free * share // of, None if self.allowance is None else self.allowance * share // of)

    def less(self, taken: int) -> "Room":
        return Room(self.free - taken, None if self.allowance is None else self.allowance - taken)


def _sizes(settings: Settings, device: DeviceClass, model: Footprint) -> tuple[int, int, int]:
    """The batch, the token budget, and the context if the pool holds it."""
    batch = max(device.batch // model.appetite.batch_divisor, SMALLEST_DEFAULT_BATCH)
    context = settings.max_context or min(model.context, DEFAULT_CONTEXT)
    return settings.max_batch or batch, settings.prefill_chunk or device.prefill_chunk, context


def comfortable_bytes(settings: Settings, device: DeviceClass, model: Footprint) -> int:
    """The free memory with which a model gets whole contexts, and room for its steps."""
    max_batch, prefill_chunk, context = _sizes(settings, device, model)
    pool = (
        settings.kv_tokens or model.appetite.contexts * context + model.source_tokens
    ) * model.kv_bytes_per_token
    return pool + max(pool, model.workspace(max_batch, prefill_chunk))


def resolve_limits(
    settings: Settings,
    device: DeviceClass,
    model: Footprint,
    page_size: int,
    free_bytes: int,
    allowance: int | None = None,
) -> Limits:
    """`allowance` is the bytes that `memory_fraction` leaves beside the weights."""
    appetite, page_bytes = model.appetite, page_size * model.kv_bytes_per_token
    max_batch, prefill_chunk, context = _sizes(settings, device, model)
    source_pages = -(-model.source_tokens // page_size)
    source = source_pages * page_size
    context += source

    def tokens_in(room: float) -> int:
        return (int(room) // page_bytes - 1) * page_size  # One page is the spare.

    workspace, half = model.workspace(max_batch, prefill_chunk), free_bytes // 2 // model.kv_bytes_per_token
    if allowance is not None:
        each, room = appetite.most_tokens, min(allowance, free_bytes)
        affordable = max(tokens_in(room - workspace), min(context, tokens_in(room / 2)))
    elif device == UNMEASURED:
        each, affordable = appetite.usual_tokens, appetite.contexts * _UNMEASURED_CONTEXT
    elif device is HOST:  # Its memory is every program's.
        each, affordable = min(appetite.usual_tokens, 1024), half
    else:
        each, room = appetite.usual_tokens, min(int(appetite.share * free_bytes), free_bytes - workspace)
        affordable = max(tokens_in(room), min(context, half))
    wanted = max(appetite.contexts * context, max_batch * min(context, source + each))
    least = context if settings.max_context or source else page_size  # A shorter one would cut transcripts.
    tokens = settings.kv_tokens or max(min(wanted, affordable), least)
    if tokens <= source:
        raise InvalidRequest(
            f"kv_tokens is {tokens}, and the encoder's output alone takes {source}; raise it to {context}"
        )

    pages = -(-tokens // page_size)
    needed = (pages + 1) * page_bytes
    if needed > free_bytes:
        raise InvalidRequest(
            f"a KV pool of {tokens} tokens needs {needed / 2**20:.0f} MiB, and the device has "
            f"{free_bytes / 2**20:.0f} MiB free; lower kv_tokens or max_context"
        )
    if allowance is not None and needed > allowance:
        raise InvalidRequest(
            f"a KV pool of {tokens} tokens needs {needed / 2**20:.0f} MiB, and memory_fraction leaves "
            f"{max(allowance, 0) / 2**20:.0f} MiB beside the weights; raise it, or lower kv_tokens"
        )
    context, paced_chunk = min(context, pages * page_size) - source, min(device.paced_chunk, prefill_chunk)
    return Limits(
        max_batch,
        context,
        page_size,
        pages,
        prefill_chunk,
        paced_chunk,
        needed,
        free_bytes - needed,
        source_pages,
        settings.draft_tokens or {None: 0, NGRAM: NGRAM_TOKENS}.get(settings.draft, MODEL_TOKENS),
        device.balanced_tokens,
        settings.pipeline_parallel,
        host_pages=-(-settings.host_kv_tokens // page_size),
    )
