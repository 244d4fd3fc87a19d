"""The one way that a request's audio or image becomes bytes."""

import base64
import os
import re
import stat
import sys
from functools import partial
from pathlib import Path
from urllib.parse import unquote

import anyio
import httpx

from omnihal.runtime.worker.pools import offload
from omnihal.server.budget import MIB, Share
from omnihal.server.errors import ApiError
from omnihal.server.options import ServerOptions

DOWNLOAD_SECONDS = 20
MAX_REDIRECTS = 5
_LONGEST_URL = 65_536
_SPACES = b" \t\r\n"
_PORTS = {"http": 80, "https": 443}
_DATA_URL = "a data URL (data:TYPE;base64,...)"


class _Refused(Exception):
    """Its text follows the name of the field."""


class _TooLarge(Exception):
    pass


async def load_media(
    source: str | bytes, options: ServerOptions, share: Share, *, param: str, max_bytes: int
) -> bytes:
    """`source` is an upload, a data, file or http(s) URL, or a path. `param` is the field that held it."""
    try:
        if not isinstance(source, str):
            data = source
        elif source[:5].lower() == "data:":
            data = await offload("inputs", _decode, source)
        else:
            data = await _fetch(source, options, max_bytes + 1)
            share.add(len(data))  # The others were counted with the body.
        if len(data) > max_bytes:
            raise _TooLarge
        return data
    except _Refused as refusal:
        raise ApiError(400, f"{param} {refusal}", param=param) from None
    except _TooLarge:
        message = f"{param} is larger than {max_bytes / MIB:g} MiB; send a smaller file"
        raise ApiError(413, message, param=param, code="too_large") from None


async def _fetch(source: str, options: ServerOptions, most: int) -> bytes:
    """Stops reading a file or a download at `most` bytes."""
    if len(source) > _LONGEST_URL:
        raise _Refused(f"is too long for a path or a URL; send {_DATA_URL}")
    if source.lower().startswith(("http://", "https://")):
        return await _download_in_time(source, options.allowed_media_domain, most)
    if local := re.match(r"file:(?://(?:localhost)?)?(?=/)", source, re.IGNORECASE):
        source = unquote(source[local.end() :])
    elif re.match(r"[a-zA-Z][\w+.-]{0,30}://", source):
        raise _Refused(f"is a kind of URL that is never read; send {_DATA_URL}")
    return await offload("inputs", _read, source, options.allowed_local_media_path, most)


def _decode(url: str) -> bytes:
    header, comma, payload = url.partition(",")
    if not comma:
        raise _Refused(f"has no comma; send {_DATA_URL}")
    if not header.lower().endswith(";base64"):
        raise _Refused(f"is not in base64; send {_DATA_URL}")
    try:
        # Tools wrap base64 into lines, escape it, and leave out its padding.
        digits = _unescaped(payload.encode()).translate(None, _SPACES).rstrip(b"=")
        if b"=" in digits:
            raise ValueError
        # In pieces, between which the event loop can have the interpreter.
        pieces = (digits[start : start + MIB] for start in range(0, len(digits), MIB))
        return b"".join(base64.b64decode(each + b"=" * (-len(each) % 4), validate=True) for each in pieces)
    except ValueError:
        raise _Refused("holds invalid base64; encode the file again") from None


def _unescaped(digits: bytes) -> bytes:
    """`unquote` would hold the interpreter, and so the event loop, for seconds."""
    for byte in b"+/=" + _SPACES if b"%" in digits else b"":
        for escape in {b"%%%02x" % byte, b"%%%02X" % byte}:
            digits = digits.replace(escape, bytes([byte]))
    return digits


def _read(name: str, folder: Path | None, most: int) -> bytes:
    if folder is None:
        raise _Refused(
            f"is taken as a path, and the server has no --allowed-local-media-path; send {_DATA_URL}"
        )
    try:
        if len(os.fsencode(name)) > 4096:
            raise ValueError
        path = Path(os.path.realpath(folder / name))
        # Decided first, so that a reply never tells whether a file outside exists.
        if not path.is_relative_to(os.path.realpath(folder)):
            raise _Refused(f"is outside the server's --allowed-local-media-path; send {_DATA_URL}")
        # At a loop of links `realpath` stops resolving, and what follows the loop may be a link still.
        if Path(os.path.realpath(path, strict=True)) != path or not stat.S_ISREG(path.lstat().st_mode):
            raise _Refused("is not a regular file")
        # The flags hold if it has become a link or a pipe since.
        flags = 0
        if sys.platform != "win32":
            flags = os.O_NOFOLLOW | os.O_NONBLOCK
        with open(os.open(path, os.O_RDONLY | flags), "rb") as file:
            return file.read(most) or b""
    except OSError as error:
        raise _Refused(f"cannot be read: {error.strerror}") from None
    except ValueError:
        raise _Refused(f"is not a valid path; send {_DATA_URL}") from None


async def _download_in_time(url: str, hosts: tuple[str, ...], most: int) -> bytes:
    try:
        with anyio.fail_after(DOWNLOAD_SECONDS):  # httpx's timeouts bound each read, and not their sum.
            return await _download(url, hosts, most)
    except TimeoutError:
        raise _Refused(f"took more than {DOWNLOAD_SECONDS:g} s to download; send {_DATA_URL}") from None
    except (httpx.InvalidURL, ValueError, OverflowError):
        raise _Refused("is not a valid URL, or redirects to one that is not") from None
    except httpx.HTTPError as error:
        raise _Refused(f"could not be downloaded: {str(error) or type(error).__name__}") from None


async def _download(address: str, hosts: tuple[str, ...], most: int) -> bytes:
    url = _allowed(httpx.URL(address), hosts, "names")
    new_client = partial(httpx.AsyncClient, headers={"Accept-Encoding": "identity"}, timeout=None)
    async with await offload("inputs", new_client) as client:  # It reads the system's certificates.
        for _ in range(MAX_REDIRECTS + 1):
            async with client.stream("GET", url, follow_redirects=False) as response:
                if response.next_request is None:
                    return await _body(response, most)
                url = _allowed(response.next_request.url, hosts, "redirects to")
    raise _Refused(f"redirects more than {MAX_REDIRECTS} times")


def _allowed(url: httpx.URL, hosts: tuple[str, ...], verb: str) -> httpx.URL:
    """An entry of `hosts` is a whole name, for any port, or `name:port`."""
    if url.scheme in _PORTS and (port := url.port or _PORTS[url.scheme]) in range(2**16):
        for name in {url.host, url.raw_host.decode()}:
            written = f"[{name}]" if ":" in name else name
            if name and any(each in hosts for each in (name, written, f"{written}:{port}")):
                return url
    raise _Refused(f"{verb} a host that is not in the server's --allowed-media-domain; send {_DATA_URL}")


async def _body(response: httpx.Response, most: int) -> bytes:
    if response.status_code != 200:
        raise _Refused(f"could not be downloaded: its server answered {response.status_code}")
    if response.headers.get("content-encoding", "identity").lower() != "identity":
        raise _Refused("came with a Content-Encoding that was not asked for, and is not unpacked")
    if int(response.headers.get("content-length", 0)) >= most:
        raise _TooLarge
    data = bytearray()
    async for piece in response.aiter_raw():
        data += piece
        if len(data) >= most:
            break
    return bytes(data)
