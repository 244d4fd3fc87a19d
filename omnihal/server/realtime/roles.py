"""Which of a server's models hear, write and speak for a session."""

from dataclasses import dataclass

from omnihal.server.server import Server
from omnihal.server.service import Service
from omnihal.server.speech.names import OPENAI_MODELS, is_openai_model
from omnihal.server.transcription import OPENAI_MODELS as TRANSCRIBERS

_WHO_CONVERSES = "serve a transcription, a text and a speech model together"
ONLY_SPEAKS = (
    f"this session only speaks; for a conversation, {_WHO_CONVERSES}, and name none but the text model"
)
ONLY_HEARS = (
    f"this session only transcribes; for a conversation, {_WHO_CONVERSES}, and ask for no transcription"
)


@dataclass(frozen=True)
class Roles:
    """A conversation has all three. Any other session has only a transcriber, or only a speaker."""

    transcriber: Service | None = None
    writer: Service | None = None
    speaker: Service | None = None

    @staticmethod
    def find(server: Server, name: str | None, transcribes: bool = False) -> "Roles":
        """A transcriber's or a speaker's own name asks for that model alone."""
        named = next((service for service in server.services if name in service.names), None)
        is_alias = bool(name and TRANSCRIBERS.fullmatch(name))
        hears_alone = "transcription" in server.kinds and "speech" not in server.kinds
        if transcribes or is_alias or (named.kind == "transcription" if named else hears_alone):
            return Roles(server.find("transcription", None if is_openai_model(name) else name, TRANSCRIBERS))
        if server.converses and not (named and named.kind == "speech"):
            writer = server.find("text", name, OPENAI_MODELS)
            return Roles(server.default("transcription"), writer, server.default("speech"))
        return Roles(speaker=server.find("speech", name, OPENAI_MODELS))

    @property
    def main(self) -> Service:
        """The one that the session is named after."""
        main = self.writer or self.speaker or self.transcriber
        assert main is not None
        return main
