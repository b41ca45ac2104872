"""A target in Transformers, with its tokenizer."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from os import PathLike
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from dspark_plugin._errors import InputError

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


class Target:
    def __init__(
        self, name: str | PathLike[str], *, dtype: str = "auto", device: str = "auto", revision: str | None = None
    ) -> None:
        """`auto` is CUDA in the target's own type, or else the CPU in float32."""
        where = _device(device)
        if dtype != "auto" and dtype not in _DTYPES:
            raise InputError(f"dtype is {dtype!r}; it must be auto, {', '.join(_DTYPES)}")
        chosen = _DTYPES.get(dtype, torch.float32 if where.type == "cpu" else "auto")
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(name, revision=revision)
            self.model = AutoModelForCausalLM.from_pretrained(name, revision=revision, dtype=chosen)
        except Exception as error:  # Transformers raises a dozen kinds for a wrong or damaged model
            raise InputError(f"cannot load the target {name}: {str(error).strip().splitlines()[0]}") from error
        self.model.to(where).requires_grad_(False)
        self.config = self.model.config.get_text_config()
        self.max_length: int = getattr(self.config, "max_position_embeddings", 2**63)
        listed = self.model.generation_config.eos_token_id
        self.stop_tokens = {*(listed if isinstance(listed, list) else [listed]), self.tokenizer.eos_token_id} - {None}
        # Its own defaults, such as a repetition penalty, would be added to whatever `answer` asks for.
        self.model.generation_config = GenerationConfig()

    def encode(self, prompt: Prompt, number: object, *, fit: bool = True) -> list[int]:
        """Text and messages go through the chat template. `number` names it in errors. With `fit`, too long is one."""
        if not (ids := self._tokens(prompt, number)):
            raise InputError(f"prompt {number} has no tokens")
        if outside := [token for token in ids if not 0 <= token < self.config.vocab_size]:
            raise InputError(
                f"prompt {number} has the id {outside[0]}, outside the target's {self.config.vocab_size} tokens"
            )
        if fit and len(ids) >= self.max_length:
            raise InputError(
                f"prompt {number} has {len(ids)} tokens, and the target has room for {self.max_length - 1}. Shorten it"
            )
        return ids

    def answer(self, prompts: Sequence[list[int]], max_new_tokens: int, *, temperature: float = 0) -> list[list[int]]:
        """Plain decoding of one batch. An answer ends with its stop token, if it has one."""
        width, device = max(map(len, prompts)), self.model.device
        ids = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
        rows = self.model.generate(
            input_ids=ids.clamp(min=0),
            attention_mask=(ids >= 0).long(),
            **({"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {"do_sample": False}),
            max_new_tokens=min(max_new_tokens, self.max_length - width),
            eos_token_id=sorted(self.stop_tokens) or None,
            pad_token_id=0,
        )
        return [
            row[: next((end for end, token in enumerate(row, 1) if token in self.stop_tokens), None)]
            for row in rows[:, width:].tolist()
        ]

    def _tokens(self, prompt: Any, number: object) -> list[int]:
        if not isinstance(prompt, str) and all(isinstance(token, Integral) for token in prompt):
            return [int(token) for token in prompt]
        if not self.tokenizer.chat_template:
            if isinstance(prompt, str):
                return self.tokenizer.encode(prompt)
            raise InputError(
                f"prompt {number} is a list of messages, but the target has no chat template. Give text or ids"
            )
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        try:
            return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        except Exception as error:  # a template may raise anything
            raise InputError(f"the target's chat template refuses prompt {number}: {error}") from error


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"device {name!r} cannot be used ({str(error).splitlines()[0]}). Try cpu") from None
    return device
