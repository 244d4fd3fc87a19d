"""A caller's handle on one command: the mailbox that its replies come to, and the way to cancel it."""

import copy
import os
from collections import deque
from collections.abc import Iterator, Sequence

from omnihal.platforms.errors import Error
from omnihal.runtime.errors import EngineError
from omnihal.runtime.messages import Cancel, Command, Failure, Feed, Output, Ready, Reply, Stopped
from omnihal.runtime.tokens import Ints
from omnihal.runtime.worker.caller import Caller, complete, ring_all
from omnihal.runtime.worker.inbox import Inbox

START = 0  # The id under which the worker's first message is awaited.


class Mailboxes:
    """Takes no lock, because the garbage collector may close a stream at any point in any thread."""

    def __init__(self) -> None:
        self._boxes: dict[int, tuple[deque[Reply], Caller]] = {}
        self.stopped: Stopped | None = None
        self._process = os.getpid()

    def open(self, id: int, caller: Caller) -> deque[Reply]:
        if os.getpid() != self._process:
            raise EngineError("a model does not survive a fork; load it in the process that uses it")
        box: deque[Reply] = deque()
        self._boxes[id] = box, caller
        if self.stopped:
            box.append(self.stopped)
        return box

    def close(self, id: int) -> bool:
        """Whether it was open."""
        return self._boxes.pop(id, None) is not None

    def deliver(self, replies: Sequence[Reply]) -> None:
        """Takes one message of the worker: all that a step made."""
        callers = []
        for reply in replies:
            if type(reply) is Stopped:
                self.stopped = reply
                for box, caller in self._boxes.copy().values():
                    box.append(reply)
                    callers.append(caller)
            elif found := self._boxes.get(START if type(reply) is Ready else reply.id):  # type: ignore[union-attr]
                found[0].append(reply)
                callers.append(found[1])
        ring_all(callers)


class RequestHandle:
    """Sends the command, if there is one. One thread may read while others feed or close."""

    def __init__(
        self, id: int, command: Command | None, inbox: Inbox, mailboxes: Mailboxes, caller: Caller
    ) -> None:
        self._id, self._inbox, self._mailboxes, self._caller = id, inbox, mailboxes, caller
        self._runs = command is not None
        caller.check()
        self._box = mailboxes.open(id, caller)
        if command:
            inbox.put(command)
        caller.hold(self.close)

    def poll(self) -> Reply | None:
        """The next reply, if it has come. Raises the request's failure."""
        if not self._box:
            return None
        reply = self._box.popleft()
        if type(reply) is Output:
            if reply.finish_reason:
                self._runs = False
        elif isinstance(reply, Failure | Stopped):
            error: Error = copy.copy(reply.error)  # Several threads may raise it.
            raise error from reply.error.__cause__
        return reply

    def more_outputs(self, most: int) -> list[Output]:
        """Those that have come and are next, up to `most`."""
        box = self._box
        outputs: list[Output] = []
        while box and type(output := box[0]) is Output and len(outputs) < most:
            outputs.append(output)
            box.popleft()
        if outputs and outputs[-1].finish_reason:
            self._runs = False
        return outputs

    async def next(self) -> Reply:
        while (reply := self.poll()) is None:
            self._caller.check()
            await self._caller.wait()
        return reply

    def receive(self) -> Reply:
        """As `next`, for a `ThreadCaller`."""
        return complete(self.next())

    def outputs(self) -> Iterator[Output]:
        while True:
            output = self.receive()
            assert isinstance(output, Output)
            yield output
            if output.finish_reason:
                return

    def feed(self, streamed_text: Ints, max_outputs: int | None, min_outputs: int | None = None) -> None:
        self._inbox.put(Feed(self._id, streamed_text, max_outputs, min_outputs))

    def close(self) -> None:
        self._caller.forget(self.close)
        if self._mailboxes.close(self._id) and self._runs:
            self._inbox.put(Cancel(self._id))
