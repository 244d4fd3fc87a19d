"""The lockstep of a pipeline, whose stages are at different batches at any moment.

A meeting in each step would leave all stages but one idle, so a step has none. Rank 0's decisions and the
last rank's results travel one way, and each decision carries a hash of what the steps before it did. With
no meeting to agree on a failure, a launch that fails stops every rank.
"""

import zlib
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from omnihal.platforms.errors import Error
from omnihal.runtime.distributed.peers import Peers, results_hash
from omnihal.runtime.messages import Result

_RESULTS = 1
"""Their channel."""


class PipelinePeers(Peers):
    def together_in_step(self, subject: str) -> AbstractContextManager[None]:
        return nullcontext()

    def confirm_launch(self, ids: Sequence[int], error: Error | None) -> None:
        if error:
            self.abandon(error)
        self._trail = zlib.crc32(repr(list(ids)).encode(), self._trail)

    def confirm_results(self, results: Sequence[Result]) -> None:
        self._trail = results_hash(results, self._trail)

    def send_back(self, results: object) -> None:
        with self._waiting():
            self._send(results, range(self._size - 1), _RESULTS)

    def await_sent_back(self) -> Any:
        with self._waiting():
            return self._receive(self._size - 1, _RESULTS)

    def _meet_before_collective(self, gist: tuple[int, ...]) -> None:
        """The stages' collectives differ. The watchdog finds a rank that a failed peer has left in one."""
