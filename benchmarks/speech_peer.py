"""faster-qwen3-tts, around the official model classes with random weights. It needs CUDA."""

import importlib.util
import statistics
import sys
import time
from importlib import metadata
from importlib.machinery import ModuleSpec
from typing import Any

import numpy as np
import torch

from benchmarks.turn import Turn
from omnihal.bench.workload import FIRST_OUTPUTS, REPEATS, SPEECH_TOKENS, STEPS
from omnihal.models.families import BUILT_IN_SIZES, built_in_size

_FRAME_SAMPLES = 1920
_CACHE_TOKENS = 2048  # Its default.
_FRAMING_TOKENS = 8  # Of the turn around the text.
_FOR_AUDIO_FILES = (
    ("librosa", "librosa.filters"),
    ("soundfile",),
    ("sox",),
    ("onnxruntime",),
    ("torchaudio", "torchaudio.compliance", "torchaudio.compliance.kaldi"),
)


def speak(turn: Turn, model: str) -> None:
    versions = {name: metadata.version(name) for name in ("faster-qwen3-tts", "qwen-tts-hf")}
    peer = _with_graphs(official_model(model, torch.device(turn.options.device), turn.options.tiny))
    for frames, chunk in ((STEPS, 8), (1, 1), (1, 1)):  # Its codec plans anew for each length.
        _stream(peer, frames, chunk)
    turn.wait()
    frame = statistics.median(_stream(peer, STEPS, 8)[1] for _ in range(REPEATS))
    first = statistics.median(_stream(peer, 1, 1)[0] for _ in range(FIRST_OUTPUTS * REPEATS))
    turn.record(frame={"ms": frame}, first_audio={"ms": first}, versions=versions)


def _stream(peer: Any, frames: int, chunk: int) -> tuple[float, float]:
    """Milliseconds to the first audio, and of a frame without the codec by its own timer."""
    torch.cuda.synchronize()
    begun = time.perf_counter()
    stream = peer.generate_custom_voice_streaming(
        text="unread", speaker="ryan", language="English", max_new_tokens=frames, chunk_size=chunk
    )
    chunks = [next(stream)]
    first = time.perf_counter() - begun
    chunks += stream
    audio = np.concatenate([samples for samples, _, _ in chunks])
    if len(audio) != frames * _FRAME_SAMPLES or not np.isfinite(audio).all():
        raise RuntimeError(f"the peer did not make {frames} frames of finite audio")
    return first * 1e3, sum(timing["decode_ms"] for _, _, timing in chunks) / frames


def _with_graphs(official: Any) -> Any:
    from faster_qwen3_tts import FasterQwen3TTS
    from faster_qwen3_tts.predictor_graph import PredictorGraph
    from faster_qwen3_tts.talker_graph import TalkerGraph

    talker, config = official.model.talker, official.model.config.talker_config
    predictor = PredictorGraph(talker.code_predictor, talker.code_predictor.model.config, config.hidden_size)
    graph = TalkerGraph(talker.model, config, max_seq_len=_CACHE_TOKENS)
    return FasterQwen3TTS(official, predictor, graph, max_seq_len=_CACHE_TOKENS)


def official_model(model: str, device: torch.device, tiny: bool) -> Any:
    _do_without_audio_libraries()
    from qwen_tts import Qwen3TTSModel, Qwen3TTSTokenizer, core
    from qwen_tts.core import models

    sizes, codec_sizes = _sizes(model, tiny)
    codec_config = core.Qwen3TTSTokenizerV2Config(decoder_config=codec_sizes)
    codec_config.encoder_config.rope_theta = 1e4  # It is read, and transformers 5 no longer sets it.
    how = {"dtype": torch.bfloat16, "attn_implementation": "sdpa"}
    with device:
        network = models.Qwen3TTSForConditionalGeneration._from_config(models.Qwen3TTSConfig(**sizes), **how)
        codec = core.Qwen3TTSTokenizerV2Model._from_config(codec_config, **how)
    for module in (network, codec):
        module.eval().requires_grad_(False)
    for name, codebook in codec.decoder.named_parameters():
        if name.endswith("embedding_sum"):  # Zeros, until they are trained.
            codebook.normal_()
    # A logit of 0 is never among the top 50, so no request stops early.
    network.talker.codec_head.weight[sizes["talker_config"]["codec_eos_token_id"]] = 0
    wrapper = Qwen3TTSTokenizer()
    wrapper.model, wrapper.config, wrapper.device = codec, codec.config, codec.device
    network.load_speech_tokenizer(wrapper)
    ids = torch.arange(1000, 1000 + SPEECH_TOKENS + _FRAMING_TOKENS)[None]
    return Qwen3TTSModel(network, lambda text, **_: {"input_ids": ids})


def _sizes(model: str, tiny: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """omnihal's built-in sizes, with the fields that only the official classes read."""
    files = BUILT_IN_SIZES[built_in_size(model) or model]
    config, codec = files["config.json"], files["speech_tokenizer/config.json"]["decoder_config"]
    talker, layers = config["talker_config"], {"num_hidden_layers": 1} if tiny else {}
    both = {
        "num_code_groups": talker["num_code_groups"],
        "rms_norm_eps": 1e-6,
        "pad_token_id": None,
        **layers,
    }
    talker = {
        **talker,
        **both,
        "max_position_embeddings": 32_768,
        "rope_scaling": {
            "interleaved": True,
            "mrope_section": [24, 20, 20],
            "rope_type": "default",
            "type": "default",
        },
        "spk_is_dialect": dict.fromkeys(talker["spk_id"], False),
        "code_predictor_config": {
            **talker["code_predictor_config"],
            **both,
            "max_position_embeddings": 65_536,
        },
    }
    kind = {"tokenizer_type": "qwen3_tts_tokenizer_12hz", "tts_model_type": "custom_voice"}
    return {"talker_config": talker, "tts_model_size": config["tts_model_size"], **kind}, {**codec, **layers}


def _do_without_audio_libraries() -> None:
    """The official package imports them, and a built-in voice calls none."""
    importlib.import_module("transformers.models.mimi.modeling_mimi")  # It must see what is really there.
    for names in _FOR_AUDIO_FILES:
        if importlib.util.find_spec(names[0]) is None:
            for name in names:
                sys.modules[name] = importlib.util.module_from_spec(ModuleSpec(name, None))
                vars(sys.modules[name])["mel"] = None  # The one name that it imports from them.
