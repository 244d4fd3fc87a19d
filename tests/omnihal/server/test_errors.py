"""What a client sees of the engine's failures."""

import torch

from omnihal.runtime.errors import as_error
from omnihal.server.errors import as_api_error


def test_running_out_of_memory_names_a_remedy_and_is_not_retried():
    raised = torch.OutOfMemoryError("Out of memory. Tried to allocate 3.00 GiB. The card has 79.1 GiB.")
    error = as_api_error(as_error(raised))
    assert (error.status_code, error.code, error.headers) == (
        500,
        "out_of_memory",
        {"x-should-retry": "false"},
    )
    assert "3.00 GiB; ask for less, or lower kv_tokens" in error.detail
