"""The place of a process that a launcher has started as one rank, from the variables that torchrun sets."""

import os
from dataclasses import dataclass

from omnihal.runtime import checks
from omnihal.runtime.errors import InvalidRequest
from omnihal.runtime.settings import Settings


@dataclass(frozen=True)
class Launch:
    rank: int
    local_rank: int
    local_ranks: int
    """How many ranks share out the devices that this process sees."""
    host: str
    port: int
    launcher_has_store: bool
    """Otherwise rank 0 listens at `host` and `port`."""
    attempt: str
    """Differs each time that the launcher starts the ranks again."""

    @staticmethod
    def read(settings: Settings) -> "Launch":
        size = _integer("WORLD_SIZE", 1, 2**16)
        if size != settings.ranks:
            raise InvalidRequest(
                f"the launcher started {size} ranks, and the settings make {settings.ranks}; "
                "the *_parallel settings must multiply to WORLD_SIZE"
            )
        local_ranks = _integer("LOCAL_WORLD_SIZE", 1, size, default="1")
        return Launch(
            _integer("RANK", 0, size - 1),
            _integer("LOCAL_RANK", 0, local_ranks - 1, default="0"),
            local_ranks,
            _variable("MASTER_ADDR", "127.0.0.1"),
            _integer("MASTER_PORT", 1, 65535),
            os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
            os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"),
        )


def _variable(name: str, default: str | None) -> str:
    if not (value := os.environ.get(name) or default):
        raise InvalidRequest(
            f"launched needs the variable {name}; start with torchrun, or leave launched off"
        )
    return value


def _integer(name: str, least: int, most: int, default: str | None = None) -> int:
    text = _variable(name, default).strip()
    return checks.integer(name, int(text) if text.isdecimal() else text, least, most)
