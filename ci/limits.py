"""Feeds each limit of docs/using/limits.md an input past it, under caps on memory and time. Needs Linux."""

import argparse
import re
import sys
from collections.abc import Sequence

import pytest

from ci import ROOT


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m ci.limits", description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="only the tests whose names have these words")
    words = re.findall(r"\w+", parser.parse_args(arguments).only)
    # Each word is a filter, but for those that pytest would read as operators.
    selection = " and ".join(word for word in words if word not in ("and", "or", "not"))
    # In a worker process, so that a crash fails one test and the others still run.
    flags = ["-v", "-p", "no:cacheprovider", "-n", "1", "-m", "limits", "-k", selection]
    return pytest.main([*flags, str(ROOT / "tests/stress/limits")])


if __name__ == "__main__":
    sys.exit(main())
