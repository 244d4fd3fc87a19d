import weakref

import numpy as np
import torch

from omnihal.runtime.execution.snapshot_ring import LARGEST_KEPT, Place, SnapshotRing, StepOutput


def test_outputs_survive_the_next_step_and_lose_their_padding(platform):
    ring, buffer = SnapshotRing(platform, 2), torch.zeros(8, dtype=torch.int64, device=platform.device)
    staged = []
    for base in (0, 100):
        staged.append(ring.next())
        staged[-1].upload(buffer, np.arange(8) + base)
        # Equal shapes, so only the declared axis can tell the two outputs apart.
        staged[-1].seal(
            [StepOutput(buffer, "request"), StepOutput(buffer, "token")],
            [Place(0, range(3)), Place(1, range(4, 6))],
        )
    results = [[[part.tolist() for part in request] for request in staging.collect()] for staging in staged]
    assert results == [[[0, [0, 1, 2]], [1, [4, 5]]], [[100, [100, 101, 102]], [101, [104, 105]]]]


def test_staging_memory_grows_under_copies_in_flight_and_results_outlive_it(platform):
    ring, saved = SnapshotRing(platform, 1), []
    buffers = [torch.zeros(size, device=platform.device) for size in (10, 50_000, 200_000)]
    for value in (1, 2):
        staging = ring.next()
        for buffer in buffers:
            staging.upload(buffer, np.full(len(buffer), value, np.float32))
        staging.seal([StepOutput(buffer, "token") for buffer in buffers], [Place(0, range(200_000))])
        saved += staging.collect()
    assert [[part.sum() for part in parts] for parts in saved] == [
        [10, 50_000, 200_000],
        [20, 100_000, 400_000],
    ]


def test_a_large_output_leaves_no_staging_memory_behind(platform, monkeypatch):
    made, empty = [], torch.empty

    def noted(*arguments, **options):
        made.append(weakref.ref(tensor := empty(*arguments, **options)))
        return tensor

    monkeypatch.setattr(torch, "empty", noted)
    staging, values = SnapshotRing(platform, 1).next(), np.arange(LARGEST_KEPT + 1, dtype=np.float32)
    staging.seal([StepOutput(staging.send(values)[None], "request")], [Place(0)])
    assert np.array_equal(staging.collect()[0][0], values)
    assert made and all(tensor() is None for tensor in made)
