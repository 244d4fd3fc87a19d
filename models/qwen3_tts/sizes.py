"""The sizes of the released models, and of tiny ones, for random weights."""

from typing import Any

from omnihal.models.qwen3_tts.prompt import RELEASED_VOICES

_Files = dict[str, dict[str, Any]]
_CODEC = "speech_tokenizer/config.json"


def _stack(layers: int, width: int, mlp: int, heads: tuple[int, int, int], theta: float) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "head_dim": heads[2],
        "rope_theta": theta,
    }


def _files(
    size: str, talker: dict[str, Any], predictor: dict[str, Any], codec: dict[str, Any], text: tuple[int, int]
) -> _Files:
    """Ids mean nothing to random weights, so they are simply counted off."""
    codes = codec["codebook_size"]
    tags = ("pad", "bos", "eos_token", "think", "nothink", "think_bos", "think_eos")
    marks = ("tts_pad", "tts_bos", "tts_eos", "im_start", "im_end", "assistant")
    languages = "chinese english german italian portuguese spanish japanese korean french russian"
    talker = {
        **talker,
        **{f"codec_{tag}_id": id for id, tag in enumerate(tags, codes)},
        "codec_language_id": {name: id for id, name in enumerate(languages.split(), codes + 16)},
        "spk_id": {name: id for id, name in enumerate(RELEASED_VOICES, codes + 32)},
        "code_predictor_config": {**predictor, "vocab_size": codes},
        "num_code_groups": 16,
        "vocab_size": codes + 1024,
        "text_vocab_size": text[0],
        "text_hidden_size": text[1],
    }
    config = {f"{mark}_token_id": id for id, mark in enumerate(marks, 256)}
    upsampling = {"upsampling_ratios": [2, 2], "upsample_rates": [8, 5, 4, 3]}
    decoder = {**codec, **upsampling, "num_quantizers": 16, "rms_norm_eps": 1e-5}
    return {
        "config.json": {**config, "model_type": "qwen3_tts", "tts_model_size": size, "talker_config": talker},
        _CODEC: {"output_sample_rate": 24_000, "decoder_config": decoder},
    }


def _released(size: str, width: int, mlp: int) -> _Files:
    heads = (16, 8, 128)
    codec = _stack(8, 512, 1024, (16, 16, 64), 1e4)
    codec.update(codebook_size=2048, codebook_dim=512, latent_dim=1024, decoder_dim=1536, sliding_window=72)
    return _files(
        size, _stack(28, width, mlp, heads, 1e6), _stack(5, 1024, 3072, heads, 1e6), codec, (151_936, 2048)
    )


def _tiny() -> _Files:
    heads = (4, 2, 16)
    codec = _stack(1, 32, 48, (2, 2, 16), 1e4)
    codec.update(codebook_size=64, codebook_dim=16, latent_dim=32, decoder_dim=64, sliding_window=4)
    return _files("tiny", _stack(2, 64, 96, heads, 1e6), _stack(1, 32, 64, heads, 1e6), codec, (288, 32))


def _without_voices(files: _Files, kind: str) -> _Files:
    config = files["config.json"]
    talker = {**config["talker_config"], "spk_id": {}}
    return {**files, "config.json": {**config, "tts_model_type": kind, "talker_config": talker}}


def _base(files: _Files, speaker: dict[str, Any], encoder: dict[str, Any]) -> _Files:
    config, codec = _without_voices(files, "base")["config.json"], files[_CODEC]
    decoder = codec["decoder_config"]
    speaker = {**speaker, "enc_dim": config["talker_config"]["hidden_size"]}
    codes = {"codebook_size": decoder["codebook_size"], "codebook_dim": decoder["codebook_dim"] // 2}
    return {
        "config.json": {**config, "speaker_encoder_config": speaker},
        _CODEC: {**codec, "encoder_config": {**encoder, **codes, "upsampling_ratios": [8, 6, 5, 4]}},
    }


_SMALL, _LARGE = _released("0b6", 1024, 3072), _released("1b7", 2048, 6144)
_ENCODER = {**_stack(8, 512, 2048, (8, 8, 64), 1e4), "num_filters": 64}

SIZES = {
    "Qwen/Qwen3-TTS-12Hz-0.6B-CustomVoice": _SMALL,
    "Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice": _LARGE,
    "Qwen/Qwen3-TTS-12Hz-1.7B-VoiceDesign": _without_voices(_LARGE, "voice_design"),
    "Qwen/Qwen3-TTS-12Hz-0.6B-Base": _base(_SMALL, {}, _ENCODER),
    "Qwen/Qwen3-TTS-12Hz-1.7B-Base": _base(_LARGE, {}, _ENCODER),
    "tiny-speech": _tiny(),
    "tiny-cloning": _base(
        _tiny(),
        {"enc_channels": [16, 16, 16, 16, 48], "enc_res2net_scale": 4},
        {**_stack(1, 32, 48, (2, 2, 16), 1e4), "num_filters": 4},
    ),
}
