"""What every family's processor has, whatever the family can do."""

from collections.abc import Mapping
from typing import Any, ClassVar, Protocol

from omnihal.runtime.layers.pipeline import ModelConfig
from omnihal.runtime.loading.checkpoint import Checkpoint


class Processor(Protocol):
    """Checks requests and builds their prompts, on the callers' threads. It does no device work."""

    built_in_sizes: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """By model name, the JSON files that stand for a checkpoint with random weights."""
    takes_adapters: ClassVar[bool] = True
    model_config: ModelConfig

    def __init__(self, checkpoint: Checkpoint, random_weights: bool) -> None:
        """Reads and checks everything but the weights."""
