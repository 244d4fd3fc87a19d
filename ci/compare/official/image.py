"""SenseNova-U1 in its makers' `sensenova_u1` package."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from PIL import Image
from torch.overrides import TorchFunctionMode

from ci.compare.cases import Case
from ci.compare.official.follower import Follower
from ci.compare.side import PHOTO_TOKEN, Arrays


class SameInputs(TorchFunctionMode):
    """Gives the official code the noise and the photos that omnihal gets.

    It draws its noise on the device, where a seed means other numbers. And it rounds an edit's photos to
    bfloat16 whatever the model's dtype, which fails in any other.
    """

    def __init__(self, dtype: torch.dtype, seed: int) -> None:
        super().__init__()
        self._dtype, self._seed = dtype, seed

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.randn:
            noise = torch.randn(*args, generator=torch.Generator().manual_seed(self._seed))
            return noise.to(kwargs["device"], kwargs["dtype"])
        if func.__name__ == "to" and args[-1] is torch.bfloat16:
            args = (*args[:-1], self._dtype)
        return func(*args, **kwargs)


class Official:
    def __init__(self, folder: str, device: torch.device, dtype: torch.dtype) -> None:
        import sensenova_u1
        from sensenova_u1.utils import load_model_and_tokenizer

        sensenova_u1.set_attn_backend("sdpa")  # flash-attn has no float32.
        self._model, self._tokenizer = load_model_and_tokenizer(folder, dtype=dtype, device_map=str(device))
        self._device, self._dtype = device, dtype

    def run(self, case: Case, ours: Arrays | None) -> dict[str, Any]:
        embedded: list[torch.Tensor] = []
        table = self._model.language_model.get_input_embeddings()
        with table.register_forward_pre_hook(lambda module, inputs: embedded.append(inputs[0])):
            result = self._draw(case) if case.call == "image" else self._chat(case, ours)
        photo = self._tokenizer.convert_tokens_to_ids("<IMG_CONTEXT>")
        return result | {"prompt_ids": [PHOTO_TOKEN if id == photo else id for id in embedded[0][0].tolist()]}

    def _draw(self, case: Case) -> dict[str, Any]:
        model, options = self._model, dict(case.options)
        options |= {"image_size": tuple(options.pop("size")), "num_steps": options.pop("steps")}
        photos = [Image.open(path) for path in options.pop("images", ())]
        # A chat sets this from the tokenizer. An edit assumes the released tokenizer's id.
        model.img_start_token_id = self._tokenizer.convert_tokens_to_ids("<img>")
        with SameInputs(self._dtype, options["seed"]):
            if photos:
                pixels = model.it2i_generate(self._tokenizer, case.prompt, photos, **options)
            else:
                pixels = model.t2i_generate(self._tokenizer, case.prompt, **options)
        return {"pixels": pixels[0].float().cpu().numpy()}

    def _chat(self, case: Case, ours: Arrays | None) -> dict[str, Any]:
        from sensenova_u1.models.neo_unify.utils import load_image_native

        model, follower, (photo,) = self._model, Follower(ours), case.options["images"]
        patches, grid = load_image_native(Image.open(photo), model.patch_size, model.downsample_ratio)
        settings = {
            "do_sample": False,
            "max_new_tokens": case.options["max_tokens"],
            "logits_processor": [follower],
        }
        patches, grid = patches.to(self._device, self._dtype), grid.to(self._device)
        with follower.reading(model.language_model.get_output_embeddings()):
            text = model.chat(self._tokenizer, patches, case.prompt, settings, grid_hw=grid)
        return {"text": text, **follower.notes}
