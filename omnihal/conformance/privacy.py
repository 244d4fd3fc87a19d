"""Takes out of a report what says who ran it, and what lets others act as them."""

import getpass
import os
import re
import socket
from contextlib import suppress
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[2]
"""The checkout, or the folder that omnihal is installed in."""
_SECRET_VARIABLE = re.compile("TOKEN|SECRET|PASSWORD|CREDENTIAL|_KEY", re.IGNORECASE)
_TOKEN = re.compile(r"\b(?:hf_[A-Za-z0-9]{20,}|(?:gh[a-z]_|github_pat_|sk-)[\w-]{20,}|Bearer +\S+)")
_URL = re.compile(r"\b[a-z][a-z+]*://[^\s'\"`)]+")
_PUBLIC_URL = re.compile(r"https://(?:github\.com|huggingface\.co|pypi\.org)/[^?#]*")
_FOLDERS = re.compile(r"(?<![\w./*\])-])~?/(?!/)(?:[^\s/:'\"`]+/)+")
_PACKAGES = re.compile(r".*/(?:site|dist)-packages/")
# These name nobody, and a report needs some of them as words.
_COMMON_NAMES = {"root", "user", "test", "localhost", "omnihal", "cpu", "cuda", "musa", "torch"}


def scrub(text: str) -> str:
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.search(name) and len(value) >= 8:
            text = text.replace(value, "[secret]")
    text = _TOKEN.sub("[secret]", text)
    text = _URL.sub(lambda url: public[0] if (public := _PUBLIC_URL.match(url[0])) else "[url]", text)
    text = text.replace(f"{_ROOT}/", "")
    homes = [r"/(?:home|Users)/[\w.-]+", re.escape(os.path.expanduser("~").rstrip("/"))]
    text = re.sub(rf"(?<![\w.])(?:{'|'.join(filter(None, homes))})(?![\w-])", "~", text)
    text = _FOLDERS.sub(lambda path: ".../" + _within_packages(path[0]), text)
    for name in sorted(_names() - _COMMON_NAMES, key=len, reverse=True):
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(name)}(?![A-Za-z0-9])", "[name]", text)
    return text


def _within_packages(folders: str) -> str:
    packages = _PACKAGES.match(folders)
    return folders[packages.end() :] if packages else ""


def _names() -> set[str]:
    names = {socket.gethostname(), socket.gethostname().split(".")[0]}
    with suppress(KeyError, OSError):  # A container's user may have no name.
        names.add(getpass.getuser())
    return {name for name in names if len(name) > 1}
