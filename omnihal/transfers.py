"""Computes a prompt for another engine, and takes one that another engine has computed."""

import asyncio
import logging
import secrets
import threading
from collections.abc import Awaitable, Callable
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

from omnihal.plan import Plan
from omnihal.platforms.ops.selection import dtype_name
from omnihal.runtime.diffusion_request import Thought
from omnihal.runtime.errors import CheckpointError, InvalidRequest
from omnihal.runtime.kv.transfer import Transfer, Unusable, prompt_key
from omnihal.runtime.loading.content_hashes import adapter_hash, config_hash, weights_hash
from omnihal.runtime.loading.weight_files import fingerprint
from omnihal.runtime.messages import Encoded, Output, Request
from omnihal.runtime.settings import SPLITS
from omnihal.runtime.tokens import KV, Tokens
from omnihal.runtime.worker.caller import Caller
from omnihal.runtime.worker.client import Client

log = logging.getLogger("omnihal")


@dataclass(frozen=True)
class Prefill:
    """The part of a request that another engine can do."""

    prompt: Tokens
    cache_salt: bytes = b""
    thought: Thought | None = None


class Received(NamedTuple):
    prompt: Tokens
    """With the thought, if there is one."""
    thought: list[int]
    kv: KV


def checked_kv(kv: object) -> bytes | None:
    if kv is not None and not isinstance(kv, bytes | bytearray | memoryview):
        raise InvalidRequest(f"kv must be the bytes that prefill or think gave, not {type(kv).__name__}")
    return None if kv is None else bytes(kv)


class Transfers:
    def __init__(self, plan: Plan, client: Client) -> None:
        self._plan, self._client = plan, client
        self._origin: dict[str, object] | None = None
        self._hashing = threading.Lock()
        self.sender: Callable[[Prefill], Awaitable[bytes | None]] | None = None
        """Asked for each request that brings no transfer of its own. None from it means to compute."""
        self._asked: dict[str, asyncio.Event] = {}
        """By the prompts that the sender is at."""

    def origin(self) -> dict[str, object]:
        """What the two engines must have alike. The first call reads all of the model's files."""
        with self._hashing:
            self._origin = self._origin or self._describe()
            return self._origin

    async def send(self, prefill: Prefill, caller: Caller) -> bytes:
        origin = await caller.offload("inputs", self.origin)
        prompt, salt, ids = prefill.prompt, prefill.cache_salt, []
        if thought := prefill.thought:
            salt = secrets.token_bytes(16)  # Other requests' pages would make a seed's pixels vary.
            thinking = Request(prompt, thought.max_outputs, stop_ids=thought.stop_ids, cache_salt=salt)
            with closing(self._client.submit(thinking, caller)) as handle:
                output = await handle.next()
            assert isinstance(output, Output)
            ids = output.ids[:, 0].tolist()
            prompt = thought.after(prompt, ids)
        with closing(
            self._client.submit(Request(prompt, 1, cache_salt=salt, exports=True), caller)
        ) as handle:
            parts = await handle.next()
        assert isinstance(parts, Encoded)
        transfer = Transfer(
            origin, prompt_key(prompt, prefill.cache_salt), ids, tuple(parts.outputs.values())
        )
        return await caller.offload("inputs", transfer.to_bytes)

    async def receive(self, prefill: Prefill, data: bytes | None, caller: Caller) -> Received | None:
        """None if the prompt must be computed here. Submit the request before awaiting anything else.

        Requests for one prompt, such as a reply's choices, would each hold gigabytes. So only the first asks
        the sender, and the others queue behind it and share its pages.
        """
        if data is not None or self.sender is None:
            return await self._accept(prefill, data, caller)
        if prefill.thought:  # No picture shares pages.
            return await self._accept(prefill, await self.sender(prefill), caller)
        if first := self._asked.get(key := prompt_key(prefill.prompt, prefill.cache_salt)):
            await first.wait()
            return None
        self._asked[key] = asyncio.Event()
        try:
            return await self._accept(prefill, await self.sender(prefill), caller)
        finally:
            self._asked.pop(key).set()

    async def _accept(self, prefill: Prefill, data: bytes | None, caller: Caller) -> Received | None:
        if data is None:
            return None
        try:
            return await caller.offload("inputs", self._read, prefill, data)
        except (Unusable, CheckpointError) as reason:
            log.warning("computing a prompt in spite of its kv: %s", reason)
            return None

    def _read(self, prefill: Prefill, data: bytes) -> Received:
        transfer, prompt = Transfer.from_bytes(data), prefill.prompt
        if thought := prefill.thought:
            if len(transfer.thought) > thought.max_outputs:
                raise Unusable("its thought is longer than this engine has room for")
            prompt = thought.after(prompt, transfer.thought)
        transfer.check(self.origin(), prompt, prefill.cache_salt)
        return Received(prompt, transfer.thought, transfer.kv)

    def _describe(self) -> dict[str, object]:
        checkpoint, settings = self._plan.checkpoint, self._plan.settings
        origin = {
            "config": config_hash(checkpoint),
            "weights": "random" if settings.random_weights else weights_hash(checkpoint),
            "lora": settings.lora and adapter_hash(settings.lora),
            "dtype": dtype_name(self._client.ready.dtype),
            "pipeline_layers": list(settings.pipeline_layers or ()),
            **{name: getattr(settings, name) for name in ("lora_scale", "quantize", "kv_dtype", *SPLITS)},
        }
        if fingerprint(checkpoint, settings.random_weights, settings.lora) != self._plan.files:
            raise CheckpointError(
                f"the files of {checkpoint.name} or its adapter have changed since the load, so they no "
                "longer say which model this is; put them back, or load the model anew"
            )
        return origin
