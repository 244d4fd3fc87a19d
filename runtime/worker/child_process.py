"""The program of a worker's process, or of one rank's. `children.py` is the parent's side."""

import gc
import logging
import os
import shutil
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NoReturn

if __name__ == "__main__":
    gc.disable()  # Collections would take a fifth of the time that importing torch takes.

from omnihal.platforms.rendezvous import FileRendezvous
from omnihal.runtime.distributed.lockstep import SINGLE
from omnihal.runtime.distributed.peers import Peers, Seat
from omnihal.runtime.distributed.pipeline_peers import PipelinePeers
from omnihal.runtime.distributed.rank_status import RankStatus
from omnihal.runtime.distributed.watchdog import POLL_SECONDS
from omnihal.runtime.engine.loaded_model import Job
from omnihal.runtime.loading.content_hashes import config_hash, sampled_hashes
from omnihal.runtime.messages import Fault, Ready, Reply, Stopped
from omnihal.runtime.worker.child_link import as_socket, connect_to_parent
from omnihal.runtime.worker.commands import work
from omnihal.runtime.worker.inbox import Inbox
from omnihal.runtime.worker.liveness import PULSE_SECONDS, Pulse
from omnihal.runtime.worker.wire import Sender, pack

log = logging.getLogger("omnihal")

_OF_A_MACHINE = (
    *("device", "worker", "threads", "rank_timeout", "voices_dir"),
    *("tokenizer", "chat_template", "override_generation_config"),
)
"""The settings in which ranks may differ. Only rank 0 reads prompts."""
_PATHS = ("lora", "draft")


class _Parent(logging.Handler):
    """The parent process. Every rank sends its pulse and its end, and only rank 0 its results.

    A parent's first child also sends its logs, and says when it is ready.
    """

    def __init__(self, connection: Connection, seat: Seat | None) -> None:
        super().__init__()
        self._connection, self.sender = connection, Sender(as_socket(connection))
        self._leads, self.status = not (seat and seat.rank), RankStatus() if seat else None
        self._folder = None
        if seat and isinstance(seat.rendezvous, FileRendezvous):
            self._folder = seat.rendezvous.file.parent
        self._is_first = self._leads or self._folder is None

    def reply(self, replies: Sequence[Reply]) -> None:
        if isinstance(replies[0], Stopped):
            self.sender.send(replies[0])
        elif self._leads or (self._is_first and isinstance(replies[0], Ready)):
            self.sender.send(pack(replies))

    def emit(self, record: logging.LogRecord) -> None:
        if self._is_first:
            self.sender.send(logging.makeLogRecord({"levelno": record.levelno, "msg": record.getMessage()}))

    def receive(self) -> Any:
        with suppress(EOFError, OSError):
            return self._connection.recv()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
        os._exit(1)  # At once, even in mid-load: the device's memory must not outlive the parent.

    def listen(self, inbox: Inbox) -> None:
        while True:
            for command in self.receive():
                inbox.put(command)

    def send_pulses(self, inbox: Inbox) -> None:
        while True:
            time.sleep(POLL_SECONDS if self.status else PULSE_SECONDS)
            self.sender.send(Pulse(None, self.status.snapshot()) if self.status else Pulse(inbox.progress))

    def stop(self, fault: Fault) -> NoReturn:
        """The parent kills every rank. This one stays until then, so that no peer reports its loss."""
        self.sender.send(fault)
        while True:
            time.sleep(PULSE_SECONDS)


def _join(seat: Seat, job: Job, parent: _Parent) -> Peers:
    assert parent.status is not None
    kind = PipelinePeers if job.settings.pipeline_parallel > 1 else Peers
    peers = kind(seat, job.settings, parent.status, parent.stop)
    settings = {name: value for name, value in vars(job.settings).items() if name not in _OF_A_MACHINE}
    settings |= {name: bool(settings[name]) for name in _PATHS}
    if job.settings.launched:  # Each machine has its own files.
        tensors = [path for path in job.files or () if path.suffix == ".safetensors"]
        settings |= {"its config": config_hash(job.checkpoint), "its weights": sampled_hashes(tensors)}
    peers.check_same(settings)
    return peers


def serve(connection: Connection) -> None:
    seat: Seat | None = connection.recv()
    parent, inbox = _Parent(connection, seat), Inbox()
    jobs = parent.receive()
    log.addHandler(parent)
    log.propagate = False
    for task in (parent.listen, parent.send_pulses):
        threading.Thread(target=task, args=(inbox,), daemon=True).start()
    lockstep = _join(seat, jobs[0], parent) if seat else SINGLE
    gc.freeze()  # A full collection of what the imports made would hold up every stream.
    gc.enable()
    work(jobs, inbox, parent.reply, own_process=True, lockstep=lockstep)
    parent.sender.flush()


if __name__ == "__main__":
    serve(connect_to_parent())
