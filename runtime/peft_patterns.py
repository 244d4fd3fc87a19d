"""A confined script. It matches an adapter's regular expressions, which can backtrack without end."""

import re


def answer(patterns: list[str], modules: list[str]) -> list[str | None]:
    """For each module, the first pattern that matches the end of its name, from a dot on."""
    compiled = {pattern: re.compile(rf"(?:.*\.)?(?:{pattern})") for pattern in patterns}
    return [next((each for each in patterns if compiled[each].fullmatch(name)), None) for name in modules]
