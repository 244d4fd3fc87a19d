"""Joins the parents of ranks that a launcher has started, each of which hosts one rank as its child.

They share a store. Through it rank 0's watchdog sees every rank's status, and all learn the first
cause of the end.
"""

import itertools
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from omnihal.platforms.errors import Error
from omnihal.platforms.rendezvous import NetworkRendezvous
from omnihal.runtime.distributed.encoding import decode, encode
from omnihal.runtime.distributed.launch import Launch
from omnihal.runtime.distributed.network import LOOPBACK, address_towards, interface_of
from omnihal.runtime.distributed.rank_status import RankStatus
from omnihal.runtime.distributed.watchdog import POLL_SECONDS, SLOW_SECONDS
from omnihal.runtime.errors import EngineError
from omnihal.runtime.settings import Settings

FAREWELL_SECONDS = 3
"""How long a rank may take to tell its cause, and rank 0 keeps the store for the others to read it."""
_loads = itertools.count()


class LaunchedRanks:
    def __init__(self, launch: Launch, settings: Settings, check_open: Callable[[], None]) -> None:
        """Waits for rank 0's machine. `check_open` raises to give up."""
        self._rank, self._size, self._timeout = launch.rank, settings.ranks, settings.rank_timeout
        # On one machine torchrun may give its public name, which no user has asked to listen on.
        address = LOOPBACK if launch.local_ranks == self._size else address_towards(launch.host)
        # A launcher's store outlasts a load, and rank 0's own does not.
        prefix = f"omnihal/{launch.attempt}/{next(_loads)}" if launch.launcher_has_store else "omnihal"
        self.rendezvous = NetworkRendezvous(launch.host, launch.port, prefix, interface_of(address))
        self._server = None if launch.rank or launch.launcher_has_store else self._serve()
        self._await_store(check_open)
        self._beats = 0
        """Rank 0 counts them up."""
        self._cause: Error | None = None
        self._offered: Error | None = None
        self._thread: threading.Thread | None = None

    def await_cause(self, statuses: list[RankStatus], ended: threading.Event) -> Error | None:
        """Keeps rank 0's `statuses` fresh. Gives the cause of another rank's end, or None at `ended`."""
        # A call to a store that is out of reach never returns, so a thread that nothing joins makes them.
        self._thread = threading.Thread(target=self._exchange, args=(statuses,), daemon=True)
        self._thread.start()
        beats, silent = 0, 0.0
        while not (self._cause or ended.wait(POLL_SECONDS)):
            beats, silent = self._beats, silent + POLL_SECONDS if beats == self._beats else 0
            if silent >= self._timeout + (FAREWELL_SECONDS if beats else SLOW_SECONDS):
                return self._lost_touch()
        return self._cause

    def settle(self, error: Error) -> Error:
        """Offers this rank's cause to the others, and gives the first that any has offered."""
        self._offered = error
        if self._thread:
            self._thread.join(FAREWELL_SECONDS)
        self._server = None
        return self._cause or error

    def _exchange(self, statuses: list[RankStatus]) -> None:
        others = [f"status/{rank}" for rank in range(1, self._size)]
        try:
            store: Any = self.rendezvous.open(self._size)
            for key in [] if self._rank else others:
                store.set(key, encode(RankStatus()))
            while not (self._offered or store.check(["cause"])):
                self._beats = store.add("beats", int(self._rank == 0))
                if self._rank:
                    store.set(others[self._rank - 1], encode(statuses[self._rank]))
                else:
                    statuses[1:] = map(decode, store.multi_get(others))
                time.sleep(POLL_SECONDS)
            self._cause = decode(store.compare_set("cause", "", encode(self._offered)))
            store.add("told", 1)
            while self._server and store.add("told", 0) < self._size:
                time.sleep(POLL_SECONDS / 5)
        except RuntimeError:
            self._cause = self._cause or self._offered or self._lost_touch()

    def _lost_touch(self) -> Error:
        return EngineError(f"rank {self._rank}: it has lost touch with rank 0's machine")

    def _serve(self) -> object:
        try:
            return self.rendezvous.serve()
        except OSError as error:
            raise EngineError(
                f"rank 0 cannot listen at {self._where} ({error.strerror}); MASTER_ADDR must be its "
                "machine's address, and MASTER_PORT a free port"
            ) from None

    def _await_store(self, check_open: Callable[[], None]) -> None:
        """The store's own wait could not be interrupted."""
        deadline = time.monotonic() + SLOW_SECONDS
        while time.monotonic() < deadline:
            check_open()
            with suppress(OSError), socket.create_connection((self.rendezvous.host, self.rendezvous.port), 2):
                return
            time.sleep(POLL_SECONDS)
        raise EngineError(f"rank 0 did not answer at {self._where} in {SLOW_SECONDS} s; start it too")

    @property
    def _where(self) -> str:
        return f"{self.rendezvous.host}:{self.rendezvous.port}"
