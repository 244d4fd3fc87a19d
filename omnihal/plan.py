"""The steps of a load, cheapest first, so that no mistake waits for gigabytes."""

import logging
import os
from dataclasses import dataclass, replace

import torch

from omnihal.models.families import FrontEnd, find_checkpoint, open_front_end
from omnihal.models.qwen3_tts import SpeechFrontEnd
from omnihal.platforms import Platform
from omnihal.platforms.fallbacks import Fallbacks
from omnihal.platforms.ops.selection import Selector
from omnihal.platforms.ops.table import OpTable
from omnihal.platforms.registry import check_device
from omnihal.runtime.adapter_files import find_adapter
from omnihal.runtime.checkpoint import Checkpoint
from omnihal.runtime.client import Client
from omnihal.runtime.errors import InvalidRequest
from omnihal.runtime.loaded_model import Job
from omnihal.runtime.settings import Settings
from omnihal.runtime.weights import WeightLoader

log = logging.getLogger("omnihal")


@dataclass(frozen=True)
class Plan:
    front_end: FrontEnd
    checkpoint: Checkpoint
    settings: Settings

    @staticmethod
    def make(model: str | os.PathLike[str], settings: Settings) -> "Plan":
        """Checks the device, the adapter, and everything of the model but its weights."""
        if not isinstance(model, str | os.PathLike):
            raise InvalidRequest(
                f"the model must be a folder or a Hugging Face id, not {type(model).__name__}"
            )
        check_device(settings.device, settings.simulate)
        checkpoint = find_checkpoint(model, settings.random_weights)
        front_end = open_front_end(checkpoint, settings.random_weights)
        if (settings.max_context or 0) > (longest := front_end.blueprint.max_context):
            raise InvalidRequest(f"max_context is {settings.max_context}, and the model's is {longest}")
        front_end.blueprint.check_split(settings.tensor_parallel, settings.cfg_parallel)
        return Plan(front_end, checkpoint, settings)._with_adapter()

    def _with_adapter(self) -> "Plan":
        """Fixes the adapter's path, for the workers, and merges it into a model that has only shapes."""
        lora, scale = self.settings.lora, self.settings.lora_scale
        if lora is None:
            if scale != Settings.lora_scale:
                raise InvalidRequest(f"lora_scale is {scale:g}, and there is no adapter; set lora too")
            return self
        if isinstance(self.front_end, SpeechFrontEnd):
            raise InvalidRequest("lora is for text and image models, and this one speaks; leave it out")
        lora = str(find_adapter(lora))
        loader = WeightLoader(self.checkpoint, torch.float32, torch.device("meta"), random=True, lora=lora)
        self.front_end.blueprint.build(loader, OpTable(Selector(Platform(), Fallbacks())), max_batch=1)
        return replace(self, settings=replace(self.settings, lora=lora))

    @property
    def max_context(self) -> int:
        """No less than the engine's will be, for checking a request before the load."""
        return self.settings.max_context or self.front_end.blueprint.max_context

    def download(self) -> "Plan":
        return (
            self if self.settings.random_weights else replace(self, checkpoint=self.checkpoint.with_weights())
        )

    def start(self) -> Client:
        client = Client(Job(self.front_end.blueprint, self.checkpoint, self.settings))
        if (platform := client.ready.platform).simulated:
            log.warning("%s is simulated on the CPU: nothing here runs on its hardware", platform.name)
        return client
