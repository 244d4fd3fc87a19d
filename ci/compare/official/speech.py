"""Qwen3-TTS in the `qwen-tts` package."""

import sys
from collections.abc import Mapping
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any
from unittest import mock

import torch

from ci.compare.cases import Case
from ci.compare.official.follower import Follower
from ci.compare.side import Arrays

_ONLY_FOR_25_HZ = ("sox", "onnxruntime", "torchaudio", "torchaudio.compliance", "torchaudio.compliance.kaldi")
_NAMES = {"voice": "speaker", "instructions": "instruct", "language": "language"}


def _model_class() -> Any:
    """The package imports what only its other codec uses, and torchaudio must match torch's build."""
    import transformers.modeling_utils  # noqa: F401 (it looks for the real ones as it starts)

    sys.modules.update({name: module_from_spec(ModuleSpec(name, None)) for name in _ONLY_FOR_25_HZ})
    from qwen_tts import Qwen3TTSModel

    return Qwen3TTSModel


class Official:
    def __init__(self, folder: str, device: torch.device, dtype: torch.dtype) -> None:
        self._tts = _model_class().from_pretrained(
            folder, device_map=str(device), dtype=dtype, attn_implementation="eager", use_safetensors=True
        )

    def run(self, case: Case, ours: Arrays | None) -> dict[str, Any]:
        model, options, follower = self._tts.model, case.options, Follower(ours)
        arguments = {theirs: options[name] for name, theirs in _NAMES.items() if name in options}
        arguments["max_new_tokens"] = options["max_frames"] + 1  # The last token is never voiced.
        if "non_streaming_mode" in options:
            arguments["non_streaming_mode"] = options["non_streaming_mode"]
        if options.get("temperature") == 0:
            arguments |= {"do_sample": False, "subtalker_dosample": False}
        result: dict[str, Any] = {}
        if "ref_audio" in options:
            arguments["voice_clone_prompt"], result = self._clone(options, ours)
        task = "voice_clone" if model.tts_model_type == "base" else model.tts_model_type
        torch.manual_seed(options.get("seed", 0))
        with (
            _led(model.talker, follower),
            _led(model.talker.code_predictor, follower),
            follower.reading(model.talker.codec_head),
            mock.patch.object(model, "generate", wraps=model.generate) as generate,
        ):
            (audio,), rate = getattr(self._tts, f"generate_{task}")(case.prompt, **arguments)
        ids = _prompt_ids(generate.call_args.kwargs)
        return result | follower.notes | {"prompt_ids": ids, "audio": audio, "sample_rate": rate}

    def _clone(self, options: Mapping[str, Any], ours: Arrays | None) -> tuple[list[Any], dict[str, Any]]:
        (voice,) = self._tts.create_voice_clone_prompt(
            options["ref_audio"], options.get("ref_text"), options.get("x_vector_only_mode", False)
        )
        encoded = {"speaker": voice.ref_spk_embedding.float().cpu().numpy()}
        if voice.ref_code is not None:
            encoded["clip_codes"] = voice.ref_code.cpu().numpy()
            if ours:  # These are choices too, and a near tie among them would change all that follows.
                voice.ref_code = torch.tensor(ours["clip_codes"]).to(voice.ref_code)
        return [voice], encoded


def _led(model: Any, follower: Follower) -> Any:
    return mock.patch.object(model, "generate", partial(model.generate, logits_processor=[follower]))


def _prompt_ids(given: Mapping[str, Any]) -> list[int]:
    """The parts of its three templates that the model embeds."""

    def ids(name: str) -> list[int]:
        (tensor,) = given.get(name) or [None]
        return [] if tensor is None else tensor[0].tolist()

    text = ids("input_ids")
    return [*ids("instruct_ids"), *text[:3], *ids("ref_ids")[3:-2], *text[3:-5]]
