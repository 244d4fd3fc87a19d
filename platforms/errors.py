"""The root of omnihal's errors, and those that a platform raises."""


class Error(Exception):
    """Every error of omnihal derives from this one."""


class DeviceUnavailable(Error):
    """The named device is unknown, absent, or cannot do what was asked."""


class FallbackRefused(Error):
    """A kernel or a capture failed, and `strict` forbids carrying on without it."""


def describe(error: BaseException) -> str:
    """One line that names an error's cause."""
    lines = str(error).strip().splitlines()
    if isinstance(error, Error) and lines:
        return lines[0]
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
