"""Keeps the codec's state after the primers of the cloned voices that spoke last."""

from collections import OrderedDict

from omnihal.runtime.stages.codec.steps import CodecSteps
from omnihal.runtime.stages.codec.stream import Stream


class PrimerCache:
    """Each state lies in a slot that no stream is given. The copies are queued in order with the launches."""

    def __init__(self, steps: CodecSteps) -> None:
        self._steps, self._unused = steps, list(steps.primer_slots)
        self._slots: OrderedDict[object, int] = OrderedDict()  # The least recently used first.

    def start(self, stream: Stream) -> int:
        """The position that the stream's next chunk starts at, once it has been restored."""
        return stream.position or (stream.primer if stream.primer_key in self._slots else 0)

    def restore(self, stream: Stream) -> None:
        if self.start(stream) != stream.position:
            self._slots.move_to_end(stream.primer_key)
            self._steps.copy_slot(self._slots[stream.primer_key], stream.slot)
            stream.position = stream.primer

    def save(self, stream: Stream) -> None:
        """Does nothing unless the stream has just taken in a primer that is not kept yet."""
        if (
            stream.position == stream.primer
            and self._steps.primer_slots
            and stream.primer_key not in self._slots
        ):
            if not self._unused:
                self._unused.append(self._slots.popitem(last=False)[1])
            self._steps.copy_slot(stream.slot, self._unused[-1])
            self._slots[stream.primer_key] = self._unused.pop()
