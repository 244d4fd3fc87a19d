"""What the boundary check reports."""

from dataclasses import dataclass

REMEDIES = {
    "vendor": "a vendor's code belongs in platforms/",
    "device-type": "ask platform.info what the device can do, not what it is",
    "platform-name": "ask platform.info what the device can do, and take the device from platform.device",
    "pinning": "use platform.allocate_pinned",
    "stream": "use the platform's streams and events",
    "graph": "hand the work to the graph registry",
    "grad-mode": "the engine enters platform.execution_mode, once",
    "float64": "some devices have none; use float32, or NumPy on the host",
    "model-name": "platforms/ and runtime/ serve every model alike",
}


@dataclass(frozen=True, order=True)
class Violation:
    path: str
    line: int
    rule: str
    code: str

    def __str__(self) -> str:
        return f"{self.path}:{self.line}: [{self.rule}] {self.code}: {REMEDIES[self.rule]}"
