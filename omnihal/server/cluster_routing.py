"""Which replica takes a request. Ray's proxies load this module, so it imports nothing of omnihal."""

import random

from ray.serve.request_router import FIFOMixin, PendingRequest, RequestRouter, RunningReplica


class LeastBusy(FIFOMixin, RequestRouter):
    """Ray's default keeps to the proxy's own node, whose replica would answer 429 while the others idle."""

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        # Within one rank, Ray takes the first of those with the fewest requests.
        return [random.sample(candidate_replicas, len(candidate_replicas))]
