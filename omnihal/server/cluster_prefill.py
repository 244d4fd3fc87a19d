"""How a replica that answers requests has other replicas read its prompts, and think for its pictures."""

import asyncio
import logging
from time import monotonic

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from omnihal.runtime.distributed.encoding import encode
from omnihal.server.cluster_arguments import Prefilling
from omnihal.transfers import Prefill

log = logging.getLogger("omnihal")


class Prefillers:
    def __init__(self, handle: DeploymentHandle, options: Prefilling) -> None:
        self._handle, self._options = handle, options
        self._resume_at = 0.0

    async def ask(self, model: int, prefill: Prefill) -> bytes | None:
        """None if the prompt is to be computed here. Cancelling the task cancels their work."""
        is_short = len(prefill.prompt) < self._options.prefill_min_tokens and not prefill.thought
        if is_short or monotonic() < self._resume_at:
            return None
        response, seconds = self._handle.prefill.remote(model, encode(prefill)), self._options.prefill_timeout
        try:
            reply = await asyncio.wait_for(response, seconds)
        except (RayError, RayServeException, asyncio.TimeoutError) as error:
            self._resume_at = monotonic() + seconds  # Otherwise every request would wait for them in vain.
            reply = f"no prefill replica answered in {seconds:g} s ({type(error).__name__})"
        finally:
            response.cancel()
        if isinstance(reply, bytes):
            return reply
        log.warning("computing a prompt here: %s", reply)
        return None
