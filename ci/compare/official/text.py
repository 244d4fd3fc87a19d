"""A text checkpoint in transformers."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ci.compare.cases import Case
from ci.compare.official.follower import Follower
from ci.compare.side import Arrays


class Official:
    def __init__(self, folder: str, device: torch.device, dtype: torch.dtype) -> None:
        self._tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        self._model: Any = AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, trust_remote_code=False, use_safetensors=True
        )
        self._model.to(device)

    def run(self, case: Case, ours: Arrays | None) -> dict[str, Any]:
        if self._tokenizer.chat_template:
            chat = [{"role": "user", "content": case.prompt}]
            inputs = self._tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)
        else:
            inputs = self._tokenizer(case.prompt)
        prompt, follower = torch.tensor([inputs["input_ids"]], device=self._model.device), Follower(ours)
        with follower.reading(self._model.get_output_embeddings()):
            output = self._model.generate(
                prompt,
                attention_mask=torch.ones_like(prompt),
                do_sample=False,
                max_new_tokens=case.options["max_tokens"],
                logits_processor=[follower],
            )
        text = self._tokenizer.decode(output[0, prompt.shape[1] :], skip_special_tokens=True)
        return {"prompt_ids": inputs["input_ids"], "text": text, **follower.notes}
