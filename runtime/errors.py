"""The errors that loading and serving raise."""

import traceback

from omnihal.platforms.errors import DeviceUnavailable, Error, FallbackRefused, describe


class InvalidRequest(Error, ValueError):
    """An argument or a setting is wrong. The model serves the next request."""


class CheckpointError(InvalidRequest):
    """A checkpoint is missing, damaged, or needs something that omnihal does not implement."""


class EngineError(Error):
    """The device or the worker failed."""


class Cancelled(Error):
    """The stream was stopped from another thread."""


def as_error(error: BaseException) -> Error:
    """What a caller sees of a failure in the engine: one of our errors, holding no device memory."""
    cause: BaseException | None = error
    while cause is not None:
        traceback.clear_frames(cause.__traceback__)
        cause = cause.__context__
    if isinstance(error, InvalidRequest | EngineError | DeviceUnavailable | FallbackRefused):
        return error
    wrapped = EngineError(describe(error))
    wrapped.__cause__ = error
    return wrapped
