"""A prompt's keys and values as bytes, for another engine. Reading them runs no code of theirs.

They are a line that names the format, a checksum of the rest, a line of JSON, and each rank's part.
"""

import io
import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from omnihal.runtime.tokens import KV, Tokens

_FORMAT = b"omnihal kv 1\n"
_CHECKSUM_BYTES = 4


class Unusable(Exception):
    """Says why a transfer cannot stand in for computing."""


def prompt_key(prompt: Tokens, salt: bytes) -> str:
    return prompt.page_keys(len(prompt), salt)[0].hex()


@dataclass(frozen=True)
class Transfer:
    origin: Mapping[str, object]
    """All that keys and values depend on, beside the prompt."""
    prompt: str
    """Its `prompt_key`."""
    thought: list[int]
    """The ids that were generated to make a picture's prompt."""
    kv: KV

    def to_bytes(self) -> bytes:
        header = [dict(self.origin), self.prompt, self.thought, [part.shape for part in self.kv]]
        pieces = [memoryview(json.dumps(header).encode() + b"\n"), *(part.data for part in self.kv)]
        checksum = 0
        for piece in pieces:
            checksum = zlib.crc32(piece, checksum)
        return b"".join([_FORMAT, checksum.to_bytes(_CHECKSUM_BYTES, "little"), *pieces])

    @staticmethod
    def from_bytes(data: bytes) -> "Transfer":
        """Its arrays are views of `data`."""
        stream = io.BytesIO(data)
        if stream.read(len(_FORMAT)) != _FORMAT:
            raise Unusable("it is not what this version's prefill or think gives")
        checksum = int.from_bytes(stream.read(_CHECKSUM_BYTES), "little")
        if zlib.crc32(memoryview(data)[stream.tell() :]) != checksum:
            raise Unusable("it is damaged, or cut short")
        try:
            origin, prompt, thought, shapes = json.loads(stream.readline())
            parts, start = [], stream.tell()
            for tokens, width in shapes:
                parts.append(np.frombuffer(data, np.uint8, tokens * width, start).reshape(tokens, width))
                start += tokens * width
            return Transfer(dict(origin), prompt, list(map(int, thought)), tuple(parts))
        except (ValueError, TypeError) as error:
            raise Unusable("its header does not describe it") from error

    def check(self, origin: Mapping[str, object], prompt: Tokens, salt: bytes) -> None:
        if differing := [name for name, value in origin.items() if self.origin.get(name) != value]:
            raise Unusable(f"its sender differs in {', '.join(differing)}")
        if self.prompt != prompt_key(prompt, salt):
            raise Unusable("it is of another prompt, or another cache_salt")
