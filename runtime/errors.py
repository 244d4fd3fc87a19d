"""The errors that loading and serving raise."""

import traceback

from omnihal.platforms.errors import DeviceUnavailable, Error, FallbackRefused, describe


class InvalidRequest(Error, ValueError):
    """An argument or a setting is wrong. The model serves the next request."""


class CheckpointError(InvalidRequest):
    """A checkpoint is missing, damaged, or needs something that omnihal does not implement."""


class EngineError(Error):
    """The device or the worker failed."""


class OutOfMemory(EngineError):
    """The same request would probably run out again."""


class NonFiniteLogits(EngineError):
    """The model gave `count` logits that are NaN or infinite, in a step of this request."""

    def __init__(self, count: int) -> None:
        super().__init__(count)
        self.count = count

    def __str__(self) -> str:
        return f"the model gave {self.count} logits that are NaN or infinite; try dtype float32"


class Asleep(Error):
    """The model has been put to sleep."""

    def __init__(self, message: str = "the model is asleep; wake it first") -> None:
        super().__init__(message)


class Cancelled(Error):
    """The stream was stopped from another thread."""


class _Origin(Exception):
    """A traceback, as text."""


def as_error(error: BaseException) -> Error:
    """What a caller sees of a failure in the engine: one of our errors, holding no device memory.

    It keeps no traceback, whose frames lead to their callers' and so to the weights and the pool.
    """
    import torch  # Commands that need no model import this module too.

    origin: BaseException | None
    if isinstance(error, InvalidRequest | EngineError | Asleep | DeviceUnavailable | FallbackRefused):
        failure, origin = error, error.__cause__
    elif isinstance(error, torch.OutOfMemoryError):
        cause = ". ".join(describe(error).split(". ")[:2]).rstrip(".")  # The rest is the allocator's state.
        remedy = "ask for less, or lower kv_tokens, max_context or max_batch"
        failure, origin = OutOfMemory(f"{cause}; {remedy}"), error
    elif isinstance(error, NotImplementedError):  # How torch says that a backend lacks an op or a dtype.
        cause = describe(error).split(". ")[0].rstrip(".")
        failure, origin = EngineError(f"{cause}; omnihal check shows what this device lacks"), error
    else:
        failure, origin = EngineError(describe(error)), error
    if origin is not None and not isinstance(origin, _Origin):
        origin = _Origin("\n" + "".join(traceback.format_exception(origin)).rstrip())
    traceback.clear_frames(error.__traceback__)  # The handler that is running still refers to them.
    error.__traceback__ = error.__context__ = error.__cause__ = None
    failure.__cause__ = origin
    return failure
