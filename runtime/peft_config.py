"""The adapter_config.json that PEFT saves beside a LoRA."""

import math
import re
import reprlib
from typing import Any, NoReturn

from omnihal.runtime.checkpoint import ADAPTER_CONFIG, Checkpoint
from omnihal.runtime.errors import CheckpointError

_READ = {"peft_type", "init_lora_weights", "r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora"}
# These describe the training, or which tensors the file holds. Any other key that is set is refused, as it
# may change the arithmetic.
_HARMLESS = """
    astra_config auto_mapping base_model_name_or_path bias corda_config ensure_weight_tying eva_config
    exclude_modules fan_in_fan_out inference_mode layers_pattern layers_to_transform loftq_config lora_dropout
    lora_ga_config megatron_core modules_to_save peft_version qalora_group_size revision runtime_config
    target_modules task_type
"""
_STARTS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


class PeftConfig:
    def __init__(self, folder: Checkpoint) -> None:
        self._name = f"{ADAPTER_CONFIG} of {folder.name}"
        self._values = values = folder.json(ADAPTER_CONFIG)
        if values.get("peft_type", "LORA") != "LORA":
            self._refuse("peft_type", "and omnihal merges only LORA")
        for key in sorted(values.keys() - _READ - set(_HARMLESS.split())):
            if values[key]:
                self._refuse(key, "which omnihal does not implement; merge it with PEFT, and load the result")
        if values.get("init_lora_weights", True) not in _STARTS_THAT_KEEP_THE_BASE:
            self._refuse("init_lora_weights", "which changes the base weights; convert it to a plain LoRA")
        if not isinstance(values.get("use_rslora") or False, bool):
            self._refuse("use_rslora", "which is not true or false")

    def scale(self, module: str, rank: int) -> float:
        """What multiplies a module's product. `rank` is that of its tensors."""
        if (said := self._number(module, "r", "rank_pattern")) != rank:
            raise CheckpointError(f"{self._name} gives {module} rank {said:g}, and its tensors have {rank}")
        alpha = self._number(module, "lora_alpha", "alpha_pattern")
        return alpha / (math.sqrt(rank) if self._values.get("use_rslora") else rank)

    def _number(self, module: str, key: str, patterns_key: str) -> float:
        """The first pattern that matches the end of the module's name, from a dot on, overrides `key`."""
        patterns: Any = self._values.get(patterns_key) or {}
        try:
            found = [value for end, value in patterns.items() if re.fullmatch(rf"(?:.*\.)?(?:{end})", module)]
        except (AttributeError, re.error):
            self._refuse(patterns_key, "which does not map regular expressions to numbers")
        value: Any = found[0] if found else self._values.get(key)
        if type(value) not in (int, float) or not abs(value) < 1e30:
            self._refuse(patterns_key if found else key, f"and {module} needs a finite number")
        return float(value)

    def _refuse(self, key: str, why: str) -> NoReturn:
        raise CheckpointError(f"{self._name} has {key} = {reprlib.repr(self._values.get(key))}, {why}")
