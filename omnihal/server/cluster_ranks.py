"""Has Ray start a replica's other ranks, one in each bundle of its placement group. The replica is rank 0."""

import os
import socket
from contextlib import suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from omnihal.runtime.distributed.network import address_towards
from omnihal.server.cluster_arguments import Arguments
from omnihal.server.listings import make_listings


def launch_ranks(arguments: Arguments) -> list[Any]:
    """Gives each the variables that torchrun would. They run while the returned handles last."""
    placement, size = arguments.placement, arguments.settings.ranks
    assert placement.rank_address is not None
    address = address_towards(placement.rank_address)
    with socket.create_server(
        (address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET
    ) as probe:
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": address, "MASTER_PORT": str(port), "WORLD_SIZE": str(size)}
    os.environ.update(shared, RANK="0")
    group, remote = ray.util.get_current_placement_group(), ray.remote(_Rank)
    assert group is not None
    ranks: list[Any] = [
        remote.options(
            **placement.actor_options, scheduling_strategy=PlacementGroupSchedulingStrategy(group, rank)
        ).remote()
        for rank in range(1, size)
    ]
    # A node that lacks the model fails the replica here, with its own error.
    ray.get([each.plan.remote(arguments, shared | {"RANK": str(rank)}) for rank, each in enumerate(ranks, 1)])
    for each in ranks:
        each.follow.remote()
    return ranks


class _Rank:
    def plan(self, arguments: Arguments, variables: dict[str, str]) -> None:
        os.environ.update(variables)
        self._plan = make_listings(arguments.models, arguments.settings, arguments.options)[0].plan.download()

    def follow(self) -> None:
        """Rank 0 reports any failure."""
        with suppress(SystemExit):
            self._plan.lead()
