"""Saved voices for nodes that share no disk: one process keeps the folder, and the replicas ask it."""

from __future__ import annotations

import asyncio
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from omnihal.runtime.errors import InvalidRequest
from omnihal.server.errors import ApiError
from omnihal.speech.voices import Voice, Voices

WAIT_SECONDS = 30


class Keeper:
    def __init__(self, folder: str | None) -> None:
        self._voices = Voices(folder)

    async def ask(self, method: str, *arguments: Any, **options: Any) -> Any:
        """A refusal is returned, since Ray would put a traceback into the message of one that is raised."""
        try:
            return await asyncio.to_thread(getattr(self._voices, method), *arguments, **options)
        except InvalidRequest as refusal:
            return refusal


class KeptVoices(Voices):
    """Nothing is cached, so no replica speaks in a voice that was replaced. A listed voice has no clip."""

    def __init__(self, keeper: DeploymentHandle) -> None:
        self._keeper = keeper

    def add(self, name: str, ref_audio: object, ref_text: str | None = None, **options: Any) -> Voice:
        return self._ask("add", name, ref_audio, ref_text, **options)

    def get(self, name: str) -> Voice:
        return self._ask("get", name)

    def remove(self, name: str) -> None:
        self._ask("remove", name)

    def list(self) -> list[Voice]:
        return self._ask("list")

    def __contains__(self, name: object) -> bool:
        return self._ask("__contains__", name)

    def _ask(self, method: str, *arguments: Any, **options: Any) -> Any:
        response = self._keeper.ask.remote(method, *arguments, **options)
        try:
            answer = response.result(timeout_s=WAIT_SECONDS)
        except (RayError, RayServeException, TimeoutError) as error:
            response.cancel()
            message = "the saved voices cannot be reached; Ray is starting their keeper again"
            raise ApiError(503, message, code="voices_unavailable") from error
        if isinstance(answer, InvalidRequest):
            raise answer
        return answer
