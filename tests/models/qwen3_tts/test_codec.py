"""The codec gives the official waveform however its frames are cut or batched."""

import itertools

import numpy as np
import pytest
import torch

from omnihal.models.qwen3_tts.codec import CodecDecoder
from omnihal.models.qwen3_tts.config import CODEC_FOLDER, SpeechConfig
from omnihal.platforms.fallbacks import Fallbacks
from omnihal.platforms.ops.paged_batch import PagedBatch
from omnihal.platforms.ops.selection import Selector
from omnihal.platforms.ops.table import OpTable
from omnihal.runtime.execution.graph_registry import GraphRegistry
from omnihal.runtime.execution.snapshot_ring import SnapshotRing
from omnihal.runtime.loading.checkpoint import Checkpoint
from omnihal.runtime.loading.weights import WeightLoader
from omnihal.runtime.stages.codec.steps import CodecSteps, Piece
from tests.speech_cases import CUSTOM_VOICE, INDEX, TOLERANCES, golden

pytestmark = pytest.mark.heavy
SHORT, LONG = INDEX["codec"]  # Every tiny checkpoint has the same codec.


@pytest.fixture
def ops(platform):
    return OpTable(Selector(platform, Fallbacks(strict=True)))


@pytest.fixture
def codec(platform, ops):
    checkpoint = Checkpoint.find(CUSTOM_VOICE)
    with WeightLoader(checkpoint, torch.float32, platform.device).open(CODEC_FOLDER) as weights:
        weights.leave("encoder", "not under test")
        return CodecDecoder(SpeechConfig.read(checkpoint).codec, weights / "decoder", ops)


@pytest.fixture
def decode(platform, ops, codec):
    graphs = GraphRegistry(platform, ops, Fallbacks(strict=True), enabled=True)
    steps, ring = CodecSteps(codec, ops, graphs, slots=4), SnapshotRing(platform, 1)

    def decode(frames, pieces):
        staging = ring.next()
        steps.launch(staging, frames, pieces)
        steps.finish(staging, frames, pieces)
        return [signal.reshape(-1) for (signal,) in staging.collect()]

    yield decode
    assert graphs.replays or not graphs.enabled
    graphs.release()


def assert_golden(entry, audio):
    expected, samples = golden(entry), INDEX["samples_per_frame"]
    start, end = entry.get("stored_frames", (0, entry["frames"]))
    assert len(audio) == entry["frames"] * samples
    wanted = expected["waveform_whole" if entry is LONG else "waveform"]
    np.testing.assert_allclose(
        audio[start * samples : end * samples], wanted, rtol=0, atol=TOLERANCES["waveform"]
    )


@pytest.mark.parametrize("entry", [SHORT, LONG], ids=["short", "long"])
def test_one_pass_over_all_frames_matches_the_golden(platform, codec, entry):
    count, device = entry["frames"], platform.device
    pages, index = -(-count // 16), torch.arange(count).to(device)
    table, lengths = torch.arange(pages).int()[None].to(device), torch.tensor([count]).int().to(device)
    audio, _ = codec.decode(
        torch.tensor(golden(entry)["codes"]).to(device),
        index[:, None],
        codec.attention.allocate(pages, 16),
        PagedBatch(table, lengths, index, [count]),
        torch.zeros(1, codec.shape.state_size, device=device),
    )
    assert_golden(entry, audio.cpu().numpy().reshape(-1))


@pytest.mark.parametrize(("entry", "sizes"), [(SHORT, [1]), (SHORT, [1, 2, 4, 8]), (LONG, [8, 1, 8, 8, 2])])
def test_chunks_join_into_the_golden(decode, entry, sizes):
    codes, position, parts = golden(entry)["codes"], 0, []
    for size in itertools.cycle(sizes):
        if position >= len(codes):
            break
        parts += decode(size, [Piece(1, position, codes[position : position + size])])
        position += size
    assert_golden(entry, np.concatenate(parts))


def test_streams_at_different_positions_share_a_launch_and_reuse_a_slot(decode):
    codes = golden(SHORT)["codes"]
    decode(
        4, [Piece(slot, 0, codes[::-1][:4]) for slot in (1, 2, 3)]
    )  # Leaves another stream's state behind.
    parts = {1: [], 2: [], 3: []}
    for turn in range(12):
        starts = {slot: 4 * (turn - slot + 1) for slot in parts}
        pieces = [Piece(slot, at, codes[at : at + 4]) for slot, at in starts.items() if 0 <= at < len(codes)]
        for piece, audio in zip(pieces, decode(4, pieces), strict=True):
            parts[piece.slot].append(audio)
    for audio in parts.values():
        assert_golden(SHORT, np.concatenate(audio))
