"""A batch's output. Each record is written as it comes, so the file is also the state to go on from."""

import codecs
import json
import os
import re
import reprlib
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from omnihal.output_file import OutputFile, locked, reported
from omnihal.runtime.errors import InvalidRequest
from omnihal.server.batch.requests import ID_DIGITS, ID_PREFIX, BatchRequest

_ID = re.compile(f"{ID_PREFIX}[0-9a-f]{{{ID_DIGITS}}}")
_RECORD_START = b'{"id": "' + ID_PREFIX.encode()


class Results:
    """An earlier run's answers are kept. Its errors are not, so those requests run again."""

    def __init__(self, file: BinaryIO, path: Path, requests: Sequence[BatchRequest]) -> None:
        self._file, self._path, self._requests = file, path, requests
        self._offsets: dict[str, int] = {}
        self._read_earlier_answers()
        self.remaining = [request for request in requests if request.id not in self._offsets]
        """Those that had no answer when the file was opened."""
        self.errors: dict[str, str] = {}
        """The message of each request that has failed, by its `id`."""

    def __len__(self) -> int:
        return len(self._offsets)

    def add(self, request: BatchRequest, status: int, body: Any) -> None:
        error = None if status == 200 else {name: body["error"][name] for name in ("code", "message")}
        response = {"status_code": status, "request_id": request.id, "body": body}
        record = {"id": request.id, "custom_id": request.custom_id, "response": response, "error": error}
        offset = self._file.tell()
        with reported(self._path):
            self._file.write(json.dumps(record).encode() + b"\n")
            self._file.flush()
        self._offsets[request.id] = offset
        if error:
            self.errors[request.id] = error["message"]

    def finish(self) -> None:
        """Leaves one record for each request, in the input's order."""
        with OutputFile(self._path) as ordered, reported(self._path):
            for request in self._requests:
                self._file.seek(self._offsets[request.id])
                ordered.file.write(_bare(self._file.readline()) + b"\n")
            if sys.platform == "win32":  # It replaces no file that is open.
                self._file.close()

    def _read_earlier_answers(self) -> None:
        file, asked = self._file, {request.id for request in self._requests}
        file.seek(offset := 0)
        line = b"\n"
        for number, line in enumerate(file, 1):
            if answer := self._answer_in(line, number):
                id, custom_id = answer
                if id not in asked:
                    raise InvalidRequest(
                        f"{self._path}, line {number}: the answer to {reprlib.repr(custom_id)} is for "
                        "another request or model; delete that line, or choose another name for the output"
                    )
                self._offsets[id] = offset
            offset += len(line)
        if not line.endswith(b"\n"):  # A kill has cut it short, unless an editor dropped only the line end.
            if answer:
                file.write(b"\n")
            else:
                file.truncate(offset - len(line))
        file.seek(0, os.SEEK_END)

    def _answer_in(self, line: bytes, number: int) -> tuple[str, object] | None:
        """Its `id` and `custom_id`. None for a blank line, an error's record, or a last one that is cut."""
        text = _bare(line)
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            record = json.loads(text)
            if _ID.fullmatch(record["id"]):
                return None if record["error"] else (record["id"], record["custom_id"])
        if not text or (not line.endswith(b"\n") and _RECORD_START.startswith(text[: len(_RECORD_START)])):
            return None
        raise InvalidRequest(
            f"{self._path}, line {number}: this is no record of omnihal batch; "
            "choose another name for the output"
        )


@contextmanager
def open_results(path: Path, requests: Sequence[BatchRequest]) -> Iterator[Results]:
    with locked(path, path) as file:
        yield Results(file, path, requests)


def _bare(line: bytes) -> bytes:
    """Without what an editor adds, or the zeros that a power cut leaves."""
    return line.removeprefix(codecs.BOM_UTF8).strip(b"\0 \t\r\n")
