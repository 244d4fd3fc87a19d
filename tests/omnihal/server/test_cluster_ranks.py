"""Ray starts a replica's ranks, each with a reservation of its own."""

import pytest

import omnihal
from tests.omnihal.server.test_cluster import has_ended, started_cluster
from tests.servers import wait_until

pytestmark = pytest.mark.ranks

SETTINGS = {"device": "cpu", "random_weights": True, "max_batch": 1, "max_context": 64}
REQUEST = {"prompt": [7, 8], "max_tokens": 8, "temperature": 1, "seed": 3, "ignore_eos": True}


def test_a_pipeline_of_two_actors_writes_what_one_rank_does_and_ends_as_one():
    with omnihal.load("tiny-text", **SETTINGS) as model:
        expected = model.generate(**REQUEST).token_ids
    arguments = {"model": "tiny-text", "num_cpus": 0.25, "resources": {"omnihal": 1}, "api_key": "secret"}
    with started_cluster() as cluster:
        ranks = {"pipeline_parallel": 2, "rank_address": "127.0.0.1"}
        cluster.deploy_from_a_config_file(arguments | SETTINGS | ranks)
        cluster.wait_for_replicas(1)
        reply = cluster.http.post("/v1/completions", json=REQUEST | {"return_token_ids": True})
        assert reply.json()["choices"][0]["token_ids"] == expected
        workers = cluster.workers()
        actors = {worker.parent() for worker in workers}
        assert len(actors) == 2
        workers[1].kill()
        wait_until(lambda: all(map(has_ended, [*workers, *actors])), 120)
