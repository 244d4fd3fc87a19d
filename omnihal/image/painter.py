"""Runs image requests, and turns the engine's progress into pictures."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

from omnihal.image.encoding import to_image
from omnihal.image.results import Picture, PictureChunk
from omnihal.models.protocols import Draws
from omnihal.models.protocols.image import ImageOptions
from omnihal.runtime.diffusion_request import DiffusionRequest, Progress
from omnihal.runtime.worker.caller import Caller
from omnihal.runtime.worker.client import Client
from omnihal.runtime.worker.pools import Pool
from omnihal.runtime.worker.request_handle import RequestHandle
from omnihal.stream import Call
from omnihal.transfers import Prefill, Transfers, checked_kv

_Submit = Callable[[DiffusionRequest, Caller], Awaitable[tuple[RequestHandle, list[int]]]]


class Painter:
    def __init__(self, processor: Draws, client: Client, transfers: Transfers) -> None:
        self._processor, self._client, self._transfers = processor, client, transfers

    async def paint(self, prompt: str, options: ImageOptions, caller: Caller) -> Picture:
        with await self.stream(prompt, options, caller) as chunks:
            while (picture := (await chunks.__anext__()).picture) is None:
                pass
        return picture

    async def stream(self, prompt: str, options: ImageOptions, caller: Caller) -> "Painting":
        return self.run(await self.check(prompt, options, caller), caller, checked_kv(options.get("kv")))

    async def think(self, prompt: str, options: ImageOptions, caller: Caller) -> bytes:
        request = await self.check(prompt, {**options, "think": True}, caller)
        return await self._transfers.send(_prefill(request), caller)

    async def check(
        self, prompt: str, options: ImageOptions, caller: Caller, area: int | None = None
    ) -> DiffusionRequest:
        self._client.check_awake()
        pool: Pool = "inputs" if options.get("images") is None else "photos"
        limits = self._client.ready.limits
        return await caller.offload(pool, self._processor.drawing, prompt, options, limits, area)

    def run(self, request: DiffusionRequest, caller: Caller, kv: bytes | None = None) -> "Painting":
        return Painting(partial(self._submit, kv), caller, request, self._processor)

    async def _submit(
        self, kv: bytes | None, request: DiffusionRequest, caller: Caller
    ) -> tuple[RequestHandle, list[int]]:
        """Also gives the thought, if another engine has had it."""
        ids: list[int] = []
        if received := await self._transfers.receive(_prefill(request), kv, caller):
            prefixes, ids = (received.prompt, *request.prefixes[1:]), received.thought
            request = replace(request, prefixes=prefixes, thought=None, kv=received.kv)
        return self._client.submit(request, caller), ids


def _prefill(request: DiffusionRequest) -> Prefill:
    return Prefill(request.prefixes[0], thought=request.thought)


class Painting(Call[PictureChunk]):
    def __init__(self, submit: _Submit, caller: Caller, request: DiffusionRequest, processor: Draws) -> None:
        super().__init__(caller)
        self._submit, self._request, self._text = submit, request, processor.thought_text()
        self._handle: RequestHandle | None = None
        self._pieces: list[str] = []

    async def _next(self) -> PictureChunk:
        request, steps = self._request, len(self._request.steps)
        ids: list[int] = []
        if self._handle is None:
            self._handle, ids = await self._submit(request, self._caller)
        progress = Progress(0, "think", ids=ids) if ids else await self._handle.next()
        assert isinstance(progress, Progress)
        self._pieces.append(piece := self._text.add(progress.ids, last=progress.stage != "think"))
        pixels = progress.sample
        image = None if pixels is None else await self._caller.offload("outputs", to_image, pixels)
        if not progress.done:
            return PictureChunk(progress.stage, progress.step, steps, piece, image, None)
        assert pixels is not None and image is not None
        self._ended = True
        thought = "".join(self._pieces) if request.thought else None
        picture = Picture(image, pixels, thought, request.seed, len(request.prefixes[0]))
        return PictureChunk("denoise", steps, steps, piece, None, picture)
