import pytest
import torch

from omnihal import DeviceUnavailable, InvalidRequest
from omnihal.platforms import PlatformInfo
from omnihal.runtime.settings import Settings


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
