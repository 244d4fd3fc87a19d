"""The load generator against omnihal's own server."""

import json

import pytest

from omnihal.cli import run


def test_it_counts_the_audio_that_the_server_made(custom_voice_server, capsys):
    extra = json.dumps({"max_frames": 4, "ignore_eos": True})
    flags = ["--url", custom_voice_server.url, "--rate", "50", "--requests", "6", "--extra", extra, "--json"]
    assert run(["bench", *flags]) == 0
    report = json.loads(capsys.readouterr().out)
    (row,) = report["rows"]
    assert (report["route"], row["completed"], row["refusals"], row["failures"]) == ("speech", 6, {}, {})
    assert row["audio_seconds_per_second"] * row["seconds"] == pytest.approx(6 * 4 * 0.08)
    custom_voice_server.wait_idle()
