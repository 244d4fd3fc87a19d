"""Turns media into what a prompt is built from. Sizes vary with the media, so it runs with no graph."""

from torch import Tensor

from omnihal.runtime.execution.snapshot_ring import Place, StagingBuffers, StepOutput
from omnihal.runtime.execution.step_inputs import Arrays
from omnihal.runtime.layers.pipeline import Encoder
from omnihal.runtime.messages import Encoded
from omnihal.runtime.stages.stage import Batch, Downloads, Need


class EncoderStage:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._waiting: dict[int, Arrays] = {}

    @property
    def is_empty(self) -> bool:
        return not self._waiting

    def add(self, id: int, inputs: Arrays) -> None:
        self._waiting[id] = inputs

    def remove(self, id: int) -> None:
        self._waiting.pop(id, None)

    def schedule(self) -> list[Batch]:
        id = next(iter(self._waiting), None)
        return [] if id is None else [_Encoding(self, id)]

    def warm_up(self, staging: StagingBuffers) -> None:
        self._run(staging, self._encoder.example)

    def encode(self, staging: StagingBuffers, id: int) -> dict[str, Tensor]:
        return self._run(staging, self._waiting.pop(id))

    def _run(self, staging: StagingBuffers, inputs: Arrays) -> dict[str, Tensor]:
        return self._encoder.encode({name: staging.send(array) for name, array in inputs.items()})


class _Encoding(Batch):
    need, hurry = Need.FIRST, True

    def __init__(self, stage: EncoderStage, id: int) -> None:
        self._stage, self.ids = stage, [id]

    def launch(self, staging: StagingBuffers) -> None:
        self._outputs = self._stage.encode(staging, self.ids[0])

    def finish(self, staging: StagingBuffers) -> None:
        staging.seal([StepOutput(tensor[None], "request") for tensor in self._outputs.values()], [Place(0)])

    def resolve(self, downloads: Downloads) -> list[Encoded]:
        return [Encoded(self.ids[0], dict(zip(self._outputs, downloads[0], strict=True)))]
