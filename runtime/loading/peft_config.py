"""The adapter_config.json that PEFT saves beside a LoRA."""

import math
import re
from collections.abc import Sequence

from omnihal.runtime.errors import CheckpointError
from omnihal.runtime.loading.checkpoint import ADAPTER_CONFIG, Checkpoint
from omnihal.runtime.loading.config import Config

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
_MERGE_IT = "which omnihal does not implement; merge it with PEFT, and load the result"


def read_peft_config(folder: Checkpoint) -> Config:
    config = Config(folder.json(ADAPTER_CONFIG), f"{ADAPTER_CONFIG} of {folder.name}")
    if config.string("peft_type", "LORA") != "LORA":
        config.refuse("peft_type", "and omnihal merges only LORA")
    for key in sorted(config.values.keys() - _READ - set(_HARMLESS.split())):
        if config.values[key]:
            config.refuse(key, _MERGE_IT)
    if config.values.get("init_lora_weights", True) not in _STARTS_THAT_KEEP_THE_BASE:
        config.refuse("init_lora_weights", "which changes the base weights; convert it to a plain LoRA")
    return config


def peft_scales(config: Config, ranks: dict[str, int]) -> dict[str, float]:
    """What multiplies each module's product, from the rank of each module's tensors."""
    modules, stabilised = list(ranks), config.flag("use_rslora")
    stated = _numbers(config, "r", "rank_pattern", modules)
    for (module, rank), said in zip(ranks.items(), stated, strict=True):
        if said != rank:
            raise CheckpointError(f"{config.file} gives {module} rank {said:g}, and its tensors have {rank}")
    alphas = zip(ranks.items(), _numbers(config, "lora_alpha", "alpha_pattern", modules), strict=True)
    return {module: alpha / (math.sqrt(rank) if stabilised else rank) for (module, rank), alpha in alphas}


def _numbers(config: Config, key: str, patterns_key: str, modules: Sequence[str]) -> list[float]:
    """For each module: the number of the first pattern that matches its name's end, or else that of `key`."""
    patterns = config.section(patterns_key, optional=True)
    try:
        compiled = {pattern: re.compile(rf"(?:.*\.)?(?:{pattern})") for pattern in patterns.values}
    except re.error:
        config.refuse(patterns_key, "whose keys are not all regular expressions")
    matches = (next((each for each in compiled if compiled[each].fullmatch(name)), None) for name in modules)
    return [config.number(key) if pattern is None else patterns.number(pattern) for pattern in matches]
