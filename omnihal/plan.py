"""The steps of a load, cheapest first, so that a mistake is found before gigabytes are downloaded."""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from omnihal.draft_plan import find_draft
from omnihal.models.families import find_checkpoint, open_processor, processor_class
from omnihal.models.protocols import Draws, Processor, Writes
from omnihal.platforms import Platform
from omnihal.platforms.errors import Error
from omnihal.platforms.fallbacks import Fallbacks
from omnihal.platforms.ops.selection import Selector
from omnihal.platforms.ops.table import OpTable
from omnihal.platforms.registry import check_device
from omnihal.runtime.distributed.launch import Launch
from omnihal.runtime.engine.loaded_model import DraftSource, Job
from omnihal.runtime.errors import CheckpointError, InvalidRequest
from omnihal.runtime.limits import DEFAULT_CONTEXT
from omnihal.runtime.loading.adapter_files import choose_adapter, with_adapters_tokenizer
from omnihal.runtime.loading.checkpoint import ADAPTER_CONFIG, Checkpoint
from omnihal.runtime.loading.overrides import with_chat_template, with_generation_config, with_tokenizer
from omnihal.runtime.loading.quantised_format import layout_to_make, read_format
from omnihal.runtime.loading.weight_files import Fingerprint, download_weights, fingerprint
from omnihal.runtime.loading.weights import WeightLoader
from omnihal.runtime.settings import Settings
from omnihal.runtime.worker.caller import ThreadCaller
from omnihal.runtime.worker.client import Client
from omnihal.runtime.worker.inbox import CLOSED
from omnihal.runtime.worker.shared_device import start_clients

log = logging.getLogger("omnihal")


@dataclass(frozen=True)
class Plan:
    processor: Processor
    checkpoint: Checkpoint
    settings: Settings
    files: Fingerprint | None = None
    """Set by `download`."""
    draft: DraftSource | None = None

    @staticmethod
    def make(model: str | os.PathLike[str], settings: Settings) -> "Plan":
        """Checks the device, the adapter, and everything of the model but its weights."""
        if not isinstance(model, str | os.PathLike):
            raise InvalidRequest(
                f"the model must be a folder or a Hugging Face id, not {type(model).__name__}"
            )
        check_device(settings.device, settings.simulate)
        checkpoint = find_checkpoint(model, settings.random_weights, settings.revision)
        if adapter := _adapter(checkpoint, settings):
            checkpoint = with_adapters_tokenizer(checkpoint, adapter)
            settings = replace(settings, lora=str(adapter))
        checkpoint = _overridden(checkpoint, settings)
        processor = open_processor(checkpoint, settings.random_weights)
        config = processor.model_config
        layout_to_make(checkpoint, settings.quantize, settings.random_weights)  # Refuses what is not read.
        if (settings.max_context or 0) > (longest := config.max_context):
            raise InvalidRequest(f"max_context is {settings.max_context}, and the model's is {longest}")
        config.check_split(settings)
        if adapter:  # Merging it into a model that has only shapes finds each tensor that does not fit.
            loader = WeightLoader(checkpoint, torch.float32, torch.device("meta"), True, lora=settings.lora)
            config.build(loader, OpTable(Selector(Platform(), Fallbacks())), max_batch=1)
        return Plan(processor, checkpoint, settings, draft=find_draft(processor, settings))

    @property
    def max_context(self) -> int:
        """No less than the engine's will be, for checking a request before the load."""
        return self.settings.max_context or self.processor.model_config.max_context

    @property
    def layout(self) -> str | None:
        """That of the layers' matrices, if they are quantised."""
        format = read_format(self.checkpoint)
        return format.schemes[0].layout if format else self.settings.quantize

    def bytes_per_step(self, dtype: torch.dtype) -> float:
        """Of the weights that a decode step reads, over all ranks."""
        config, settings = self.processor.model_config, self.settings
        where, random = torch.device("meta"), settings.random_weights
        loader = WeightLoader(self.checkpoint, dtype, where, random, quantize=settings.quantize)
        layers, head = config.weights_per_step - config.head_weights, config.head_weights
        if isinstance(self.processor, Writes):
            return loader.bytes_of(layers, head)
        return loader.bytes_of(layers) + head * dtype.itemsize

    def download(self) -> "Plan":
        """Fetches the weights. Each worker that the returned plan starts must find the same files."""
        if self.files is not None:
            return self
        random = self.settings.random_weights
        if not random:
            download_weights(self.checkpoint)
            if self.draft:
                download_weights(self.draft.checkpoint)
        return replace(self, files=fingerprint(self.checkpoint, random, self.settings.lora))

    def lead(self) -> "Plan":
        """This plan, unless a launcher has made this process a rank other than 0.

        Such a process serves as that rank until rank 0 closes the model, and exits. It raises any other end.
        """
        if not (self.settings.launched and Launch.read(self.settings).rank):
            return self
        with closing(self.download().start()) as client:
            try:
                client.watch(ThreadCaller()).receive()
            except Error as error:
                if str(error) != CLOSED:
                    raise
        raise SystemExit(0)

    def start(self) -> Client:
        return Plan.start_together([self])[0]

    @staticmethod
    def start_together(plans: Sequence["Plan"]) -> list[Client]:
        """In one worker, whose device and other settings of its own are those of the first."""
        clients = start_clients(
            [Job(p.processor.model_config, p.checkpoint, p.settings, p.files, draft=p.draft) for p in plans]
        )
        if (platform := clients[0].ready.platform).simulated:
            log.warning("%s is simulated on the CPU: nothing here runs on its hardware", platform.name)
        for plan, client in zip(plans, clients, strict=True):
            plan._report_short_context(client.ready.limits.max_context, platform.knows_memory)
        return clients

    def _report_short_context(self, context: int, measured: bool) -> None:
        settings = self.settings
        expected = settings.max_context or min(self.max_context, DEFAULT_CONTEXT, settings.kv_tokens or 2**31)
        if context >= expected:
            return
        if settings.kv_tokens is not None:
            cause = "kv_tokens holds no more; raise it"
        elif settings.memory_fraction is not None:
            cause = "memory_fraction leaves room for no more; raise it or free the device's memory"
        elif not measured:
            cause = "the device reports no memory figures; set max_context or kv_tokens"
        else:
            cause = "the KV pool leaves some of the free memory alone; set max_context or memory_fraction"
        log.warning("max_context is %d and not %d, as %s", context, expected, cause)


def _overridden(checkpoint: Checkpoint, settings: Settings) -> Checkpoint:
    overrides: dict[str, Callable[[Checkpoint, Any], Checkpoint]] = {
        "tokenizer": with_tokenizer,
        "chat_template": with_chat_template,
        "override_generation_config": with_generation_config,
    }
    for name, override in overrides.items():
        if (value := getattr(settings, name)) in (None, {}):
            continue
        family = processor_class(checkpoint).__mro__
        if Writes not in family or Draws in family:
            raise InvalidRequest(f"{name} is for text models, and not speech or image ones; leave it out")
        checkpoint = override(checkpoint, value)
    return checkpoint


def _adapter(checkpoint: Checkpoint, settings: Settings) -> Path | None:
    """The absolute path of the tensors to merge, which means the same in a worker."""
    if settings.lora is None and not checkpoint.has(ADAPTER_CONFIG):
        if settings.lora_scale != Settings.lora_scale:
            raise InvalidRequest(
                f"lora_scale is {settings.lora_scale:g}, and there is no adapter; set lora too"
            )
        return None
    if not processor_class(checkpoint).takes_adapters:
        if settings.lora is not None:
            raise InvalidRequest("lora is for text and image models, and this one speaks; leave it out")
        raise CheckpointError(
            f"{checkpoint.name} has an {ADAPTER_CONFIG}, and a speech model takes no adapter; merge it with "
            "PEFT, and load the result"
        )
    return choose_adapter(checkpoint, settings.lora)
