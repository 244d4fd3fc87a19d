"""llama.cpp, through llama-cpp-python and gguf, with the weights of a Llama checkpoint."""

import ctypes
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

NEEDS = ("llama_cpp", "gguf", "transformers")


class LlamaCpp:
    def __init__(self, name: str, kind: str, context: int, stack: ExitStack) -> None:
        """`kind` is a GGUF type, such as F16 or Q4_0."""
        import llama_cpp as llama

        path = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "model.gguf"
        self._vocabulary = _write_gguf(name, path, "F16" if kind.startswith("Q") else kind)
        if kind.startswith("Q"):
            path = _quantise_gguf(path, kind)
        loaded = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
        stack.callback(llama.llama_model_free, loaded)
        settings = llama.llama_context_default_params()
        settings.n_ctx = context
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        self._llama, self._context = llama, llama.llama_init_from_model(loaded, settings)
        stack.callback(llama.llama_free, self._context)
        features = llama.llama_print_system_info().decode().replace(" = 1", "").replace("|", "").split()
        self.version = f"{llama.__version__}; {' '.join(features[2:])}"

    def clear(self) -> None:
        self._llama.llama_memory_clear(self._llama.llama_get_memory(self._context), True)

    def logits(self, tokens: list[int], every: bool = False) -> NDArray[np.float32]:
        """Goes on from the tokens so far. The last token's row, or `every` one's, until the next call."""
        llama, ids = self._llama, (self._llama.llama_token * len(tokens))(*tokens)
        batch = llama.llama_batch_get_one(ids, len(tokens))
        if every:
            batch.logits = (ctypes.c_int8 * len(tokens))(*[1] * len(tokens))
        if status := llama.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        shape = [len(tokens) if every else 1, self._vocabulary]
        return np.ctypeslib.as_array(llama.llama_get_logits(self._context), shape)


def _write_gguf(name: str, path: Path, kind: str) -> int:
    """It has no tokenizer. Gives the size of the vocabulary."""
    import gguf
    import transformers

    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name)
    config, file = model.config, gguf.GGUFWriter(path, "llama")
    sizes = {
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "block_count": config.num_hidden_layers,
        "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads,
        "layer_norm_rms_eps": config.rms_norm_eps,
        "rope_freq_base": config.rope_parameters["rope_theta"],
        "vocab_size": config.vocab_size,
        "tokenizer_model": "none",
    }
    for key, value in sizes.items():
        getattr(file, f"add_{key}")(value)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, weight in model.requires_grad_(False).named_parameters():
        if key.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, and not halves.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        stored = gguf.GGMLQuantizationType["F32" if weight.ndim == 1 else kind]
        values = gguf.quantize(weight.float().numpy(), stored)
        file.add_tensor(names.get_name(key, try_suffixes=[".weight"]), values, raw_dtype=stored)
    for write in (file.write_header_to_file, file.write_kv_data_to_file, file.write_tensors_to_file):
        write()
    file.close()
    return int(config.vocab_size)


def _quantise_gguf(path: Path, kind: str) -> Path:
    """With llama.cpp's own quantiser, which chooses each tensor's type as it does for published files."""
    import llama_cpp as llama

    settings, result = llama.llama_model_quantize_default_params(), path.with_stem(kind)
    settings.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if status := llama.llama_model_quantize(bytes(path), bytes(result), ctypes.byref(settings)):
        raise RuntimeError(f"llama_model_quantize returned {status}")
    return result
