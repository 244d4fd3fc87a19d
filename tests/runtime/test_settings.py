import pytest
import torch

from omnihal import DeviceUnavailable, Error, InvalidRequest
from omnihal.platforms import PlatformInfo
from omnihal.runtime.settings import Settings, resolve_limits


def limits(free=2**40, **given):
    resolved = resolve_limits(
        Settings.parse(**given), 40_000, page_size=16, token_bytes=1000, free_bytes=free
    )
    return resolved.max_context, resolved.pages * 16


def test_the_pool_follows_the_configured_load_and_not_the_free_memory():
    assert limits() == (32_768, 32_768)
    assert limits(max_batch=64) == (32_768, 65_536)
    assert limits(max_batch=2, max_context=512) == (512, 1024)


def test_a_small_pool_shortens_the_context():
    assert limits(kv_tokens=100) == (112, 112)
    assert limits(free=3_200_000) == (1600, 1600)


def test_a_pool_that_cannot_fit_is_refused():
    with pytest.raises(Error, match="lower kv_tokens or max_context"):
        limits(free=1_000_000, max_context=2000)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"graph": False}, "unknown setting 'graph'.*graphs"),
        ({"graphs": "no"}, "graphs must be True or False"),
        ({"dtype": "int8"}, "unknown dtype 'int8'.*bfloat16"),
        ({"max_batch": 0}, "max_batch must be an integer from 1"),
        ({"rank_timeout": 0}, "rank_timeout must be a number from 1"),
        ({"compile": True, "worker": "thread"}, "need worker='process'"),
    ],
)
def test_a_bad_setting_names_its_cause(given, cause):
    with pytest.raises(InvalidRequest, match=cause):
        Settings.parse(**given)


def test_a_dtype_that_the_device_lacks_is_refused():
    info = PlatformInfo("acme", "card", (), dtypes=(torch.float32,))
    with pytest.raises(DeviceUnavailable, match="acme device has no bfloat16; choose from: float32"):
        Settings.parse(dtype=torch.bfloat16).resolve_dtype(info)
