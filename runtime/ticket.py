"""A caller's hold on one command: the mailbox that its replies come to, and the way to withdraw it."""

import copy
import os
from collections.abc import Iterator
from queue import SimpleQueue

from omnihal.platforms.errors import Error
from omnihal.runtime.cancellation import Cancellation
from omnihal.runtime.errors import Cancelled, EngineError
from omnihal.runtime.inbox import Inbox
from omnihal.runtime.messages import Cancel, Command, Failure, Feed, Output, Ready, Reply, Stopped
from omnihal.runtime.rows import Ints

START = 0  # The id under which the worker's first message is awaited.


class Mailboxes:
    """Takes no lock, because the garbage collector may close a stream at any point in any thread."""

    def __init__(self) -> None:
        self._boxes: dict[int, SimpleQueue[Reply]] = {}
        self.stopped: Stopped | None = None
        self._process = os.getpid()

    def open(self, id: int) -> SimpleQueue[Reply]:
        if os.getpid() != self._process:
            raise EngineError("a model does not survive a fork; load it in the process that uses it")
        box = self._boxes[id] = SimpleQueue()
        if self.stopped:
            box.put(self.stopped)
        return box

    def close(self, id: int) -> None:
        self._boxes.pop(id, None)

    def deliver(self, reply: Reply) -> None:
        if isinstance(reply, Stopped):
            self.stopped = reply
            for each in self._boxes.copy().values():
                each.put(reply)
        elif box := self._boxes.get(START if isinstance(reply, Ready) else reply.id):
            box.put(reply)


def receive(box: SimpleQueue[Reply]) -> Reply:
    reply = box.get()
    if isinstance(reply, Failure | Stopped):
        error: Error = copy.copy(reply.error)  # Several threads may raise it.
        raise error from reply.error.__cause__
    return reply


class Ticket:
    """Sends the command. One thread may read while others feed or close."""

    def __init__(
        self, id: int, command: Command, inbox: Inbox, mailboxes: Mailboxes, cancellation: Cancellation
    ) -> None:
        self._id, self._inbox, self._mailboxes, self._cancellation = id, inbox, mailboxes, cancellation
        cancellation.check()
        self._box = mailboxes.open(id)
        inbox.put(command)
        cancellation.watch(self.close)

    def receive(self) -> Reply:
        self._cancellation.check()
        return receive(self._box)

    def outputs(self) -> Iterator[Output]:
        while True:
            output = self.receive()
            assert isinstance(output, Output)
            yield output
            if output.finish_reason:
                return

    def feed(self, cues: Ints, max_outputs: int | None) -> None:
        self._inbox.put(Feed(self._id, cues, max_outputs))

    def close(self) -> None:
        self._cancellation.unwatch(self.close)
        self._mailboxes.close(self._id)
        self._inbox.put(Cancel(self._id))
        self._box.put(Failure(self._id, Cancelled("the request was cancelled")))  # Wakes a reader.
