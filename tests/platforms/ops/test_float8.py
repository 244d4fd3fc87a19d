"""8-bit floats in bytes are torch's e4m3fn, on every device."""

import pytest
import torch

from omnihal.platforms.ops.float8 import from_fp8, to_fp8

CODES = torch.arange(256, dtype=torch.uint8)
VALUES = CODES.view(torch.float8_e4m3fn).float()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_every_byte_has_torchs_value(platform, dtype):
    values = from_fp8(CODES.view(16, 16).to(platform.device), dtype).cpu()
    torch.testing.assert_close(values, VALUES.view(16, 16).to(dtype), rtol=0, atol=0, equal_nan=True)


def test_values_round_as_torchs_do_at_and_beside_every_tie(platform):
    ties = (VALUES[:126] + VALUES[1:127]) / 2
    x = torch.cat([VALUES[:127], ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0)])
    x = torch.cat([x, -x])
    assert torch.equal(to_fp8(x.to(platform.device)).cpu(), x.to(torch.float8_e4m3fn).view(torch.uint8))


def test_large_values_saturate_and_only_nan_becomes_nan(platform):
    x = torch.tensor([449, -470, 1e30, torch.inf, -torch.inf, torch.nan])
    *finite, last = from_fp8(to_fp8(x.to(platform.device)), torch.float32).cpu().tolist()
    assert finite == [448, -448, 448, 448, -448] and last != last
