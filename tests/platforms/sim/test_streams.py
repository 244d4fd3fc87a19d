"""The simulator's rules for streams, events and pinned copies."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

pytestmark = pytest.mark.usefixtures("simulated")


@pytest.fixture
def rows(platform):
    """[2, 4], complete."""
    rows = torch.arange(8.0, device=platform.device).view(2, 4)
    platform.synchronize()
    yield rows
    platform.synchronize()


@pytest.fixture
def pinned(platform):
    return platform.allocate_pinned((4,), torch.float32).zero_()


def reached(platform, stream):
    event = platform.event()
    stream.record(event)
    return event


def test_a_read_needs_a_wait_for_another_streams_write(platform, rows, pinned, breaks):
    side = platform.stream()
    rows.add_(1)
    with breaks("streams need waits", "reads memory .* writing"):
        side.copy(pinned, rows[0])
    side.wait(reached(platform, platform.current_stream()))
    side.copy(pinned, rows[0])
    reached(platform, side).synchronize()
    assert pinned.tolist() == [1, 2, 3, 4]


def test_a_write_needs_a_wait_for_another_streams_read(platform, rows, pinned, breaks):
    side = platform.stream()
    side.copy(pinned, rows[0])
    with breaks("streams need waits", "writes memory .* reading"):
        rows.zero_()
    platform.current_stream().wait(reached(platform, side))
    assert rows.zero_().sum() == 0


def test_an_event_covers_only_the_work_before_it(platform, rows, pinned, breaks):
    side = platform.stream()
    side.wait(reached(platform, platform.current_stream()))
    rows.add_(1)
    with breaks("streams need waits"):
        side.copy(pinned, rows[0])


def test_waits_chain_through_a_third_stream(platform, rows, pinned):
    middle, last = platform.stream(), platform.stream()
    rows.add_(1)
    middle.wait(reached(platform, platform.current_stream()))
    last.wait(reached(platform, middle))
    last.copy(pinned, rows[0])
    reached(platform, last).synchronize()
    assert pinned.tolist() == [1, 2, 3, 4]


def test_disjoint_rows_and_shared_reads_need_no_wait(platform, rows, pinned):
    platform.stream().copy(pinned, rows[0])
    rows[1].add_(rows[0])
    platform.synchronize()
    assert pinned.tolist() == [0, 1, 2, 3] and rows[1].tolist() == [4, 6, 8, 10]


def test_other_threads_are_checked_too(platform, rows, pinned, breaks):
    side = platform.stream()
    rows.add_(1)
    with ThreadPoolExecutor(1) as other, breaks("streams need waits"):
        other.submit(lambda: side.copy(pinned, rows[0])).result()


def test_a_replay_races_like_any_other_work(platform, new_graph, rows, pinned, breaks):
    with platform.capture() as graph:
        output = rows[0] + 1
    graph.replay()
    side = platform.stream()
    side.wait(reached(platform, platform.current_stream()))
    side.copy(pinned, output)
    with breaks("streams need waits"):
        graph.replay()
    platform.synchronize()


@pytest.mark.parametrize("recorded", [False, True])
def test_freeing_what_another_stream_uses_needs_record_stream(platform, simulated, rows, breaks, recorded):
    side, x = simulated.Stream(), rows[0] + 1
    side.wait_stream(simulated.current_stream())
    with simulated.stream(side):
        y = x * 2
    if recorded:
        x.record_stream(side)
    del x
    if not recorded:
        with breaks("streams need waits", "freed"):
            platform.synchronize()
    platform.synchronize()
    assert y.tolist() == [2, 4, 6, 8]


def test_a_download_arrives_with_its_own_event(platform, rows, pinned):
    stream, later = platform.current_stream(), platform.allocate_pinned((4,), torch.float32)
    stream.copy(pinned, rows[0])
    event = reached(platform, stream)
    stream.copy(later, rows[1])
    rows.zero_()
    assert not event.query() and not event.query() and pinned.isnan().all()
    assert event.query() and pinned.numpy().tolist() == [0, 1, 2, 3]
    assert later.isnan().all()


def test_a_second_download_spoils_the_first_in_the_same_buffer(platform, rows, pinned):
    stream = platform.current_stream()
    stream.copy(pinned, rows[0])
    event = reached(platform, stream)
    stream.copy(pinned, rows[1])
    event.synchronize()
    assert pinned.isnan().all()
    platform.synchronize()
    assert pinned.tolist() == [4, 5, 6, 7]


def test_a_non_blocking_move_to_the_host_is_late(platform, rows):
    host = rows.to("cpu", non_blocking=True)
    assert host.is_pinned() and host.isnan().all()
    assert torch.equal(rows.cpu(), host)


def test_a_staging_buffer_may_change_only_after_its_event(platform, rows, breaks):
    arena, stream = platform.allocate_pinned((64,), torch.uint8), platform.current_stream()
    first, second = arena[:16].view(torch.float32), arena[16:32].view(torch.float32)
    first.numpy()[:] = torch.nan
    stream.copy(rows[0], first)
    second.numpy()[:] = 2
    reached(platform, stream).synchronize()
    first.numpy()[:] = 1
    stream.copy(rows[0], first)
    first.numpy()[2] = 3
    with breaks("uploads are late"):
        reached(platform, stream).synchronize()


def test_one_pinned_buffer_carries_data_both_ways_in_stream_order(platform, rows, pinned):
    stream = platform.current_stream()
    stream.copy(pinned, rows[1])
    stream.copy(rows[0], pinned)
    assert rows[0].tolist() == [4, 5, 6, 7]
    stream.copy(rows[1], pinned)
    stream.copy(pinned, rows[1] + 1)
    platform.synchronize()
    assert pinned.tolist() == [5, 6, 7, 8]


def test_a_pinned_buffer_from_inference_mode_cannot_be_written_outside_it(platform, pinned):
    careless = torch.empty(4, pin_memory=True)
    with torch.inference_mode(False):
        assert pinned.fill_(1).is_pinned()
        with pytest.raises(RuntimeError, match="Inplace update to inference tensor"):
            careless.fill_(1)


def test_forbid_waits_allows_a_launch_and_refuses_a_read(platform, rows, pinned, breaks):
    from omnihal.platforms.sim import forbid_waits

    with forbid_waits():
        platform.current_stream().copy(pinned, rows[0] + 1)
        with breaks("no sync in launch"):
            rows.sum().item()
    assert rows.sum().item() == 28


def test_the_records_stay_bounded_in_a_run_that_never_waits(platform, pinned):
    from omnihal.platforms.sim import memory, ordering, transfers

    buffer, stream = torch.zeros(1500, 4, device=platform.device), platform.current_stream()
    for row in buffer:
        stream.copy(row, pinned)
    assert sum(map(len, memory.allocation_of(buffer).log.values())) <= ordering.MOST_ACCESSES < len(buffer)
    assert len(transfers._in_flight) <= transfers.MOST_IN_FLIGHT < len(buffer)
