"""A `Model`, with the parts of it that the routes need and that programs do not."""

from omnihal.image.painter import Painter
from omnihal.model import Model
from omnihal.platforms.errors import Error
from omnihal.runtime.messages import KernelUse, Ready
from omnihal.speech.speaker import Speaker
from omnihal.text.writer import Writer
from omnihal.transcription.transcriber import Transcriber
from omnihal.transfers import Transfers


class ServedModel(Model):
    @property
    def writer(self) -> Writer:
        return self._writer

    @property
    def speaker(self) -> Speaker:
        return self._speaker

    @property
    def painter(self) -> Painter:
        return self._painter

    @property
    def transcriber(self) -> Transcriber:
        return self._transcriber

    @property
    def transfers(self) -> Transfers:
        return self._transfers

    @property
    def ready(self) -> Ready:
        """The worker's platform, dtype and limits."""
        return self._client.ready

    @property
    def stopped(self) -> Error | None:
        """Why the worker has ended, as soon as it has."""
        return self._client.stopped

    def kernels(self) -> tuple[KernelUse, ...]:
        return self._client.kernels()
