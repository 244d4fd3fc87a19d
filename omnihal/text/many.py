"""Runs many prompts from one thread, with enough of them in flight to keep the engine's batch full."""

import sys
import types
from collections import deque
from collections.abc import Coroutine, Generator, Iterable, Mapping, Set
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from omnihal.models.protocols.text import Prompt, TextOptions
from omnihal.runtime.errors import InvalidRequest
from omnihal.runtime.worker.caller import Caller, complete
from omnihal.text.results import Text
from omnihal.text.writer import Writer, Writing

if TYPE_CHECKING:
    from rich.progress import Progress


class _Turn(Caller):
    """Suspends its call, and puts its index in `due` when the call can go on."""

    def __init__(self, index: int, due: SimpleQueue[int]) -> None:
        super().__init__()
        self._index, self._due = index, due

    @types.coroutine
    def wait(self) -> Generator[None, None, None]:
        yield

    def wake(self) -> None:
        self._due.put(self._index)


def write_many(writer: Writer, given: Iterable[Prompt], options: TextOptions, in_flight: int) -> list[Text]:
    prompts, due = _listed(given), SimpleQueue[int]()

    def checked(index: int) -> Writing:
        try:
            return complete(writer.stream(prompts[index], options, _Turn(index, due), streamed=False))
        except InvalidRequest as error:
            raise type(error)(f"prompts[{index}]: {error}") from None

    running: dict[int, Coroutine[Any, Any, Text]] = {}
    results: dict[int, Text] = {}
    with _progress() as progress:
        bar = progress.add_task("Checking", total=len(prompts))
        first: deque[Writing] = deque()
        for index in range(len(prompts)):
            writing = checked(index)
            if index < in_flight:  # The rest are built again in their turn, so memory stays bounded.
                first.append(writing)
            progress.advance(bar)
        progress.reset(bar, description="Generating")
        try:
            while len(results) < len(prompts):
                index = len(results) + len(running)
                if index < len(prompts) and len(running) < in_flight:
                    running[index] = (first.popleft() if first else checked(index)).whole()
                elif (index := due.get()) not in running:
                    continue
                try:
                    running[index].send(None)
                except StopIteration as end:
                    results[index] = end.value
                    del running[index]
                    progress.advance(bar)
        finally:
            for call in running.values():
                call.close()
    return [results[index] for index in range(len(prompts))]


def _listed(prompts: Iterable[Prompt]) -> list[Prompt]:
    if not isinstance(prompts, Iterable) or isinstance(prompts, str | bytes | Mapping | Set):
        raise InvalidRequest(f"prompts must be a list of prompts, not {type(prompts).__name__}")
    return list(prompts)


def _progress() -> "Progress":
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    return Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        disable=not (sys.stderr and sys.stderr.isatty()),
    )
