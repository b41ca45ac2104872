"""A target in Transformers, with its tokenizer."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from dspark_plugin.decoding._plain import Until, Watch, decode, read
from dspark_plugin.drafter import Checkpoint
from dspark_plugin.support import InputError, first_sentence
from dspark_plugin.support.prompts import ApiRequest, cannot_load, load_tokenizer, tokens_of

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int] | ApiRequest

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


class Target:
    def __init__(
        self,
        name: str | PathLike[str],
        *,
        dtype: str = "auto",
        device: str = "auto",
        revision: str | None = None,
        lora: str | None = None,
    ) -> None:
        """`auto` is CUDA in the target's own type, or else the CPU in float32. A `lora` adapter is merged into it."""
        if Checkpoint(str(name)).is_local and Checkpoint(str(name)).base_of_adapter() is not None:
            Checkpoint(str(name)).config_path()  # it says what to do with an adapter that is given as the target
        where = _device(device)
        if dtype != "auto" and dtype not in _DTYPES:
            raise InputError(f"dtype is {dtype!r}; it must be auto, {', '.join(_DTYPES)}")
        chosen = _DTYPES.get(dtype, torch.float32 if where.type == "cpu" else "auto")
        self.tokenizer = load_tokenizer(name, revision)
        try:
            self.model = AutoModelForCausalLM.from_pretrained(name, revision=revision, dtype=chosen)
        except Exception as error:  # Transformers raises a dozen kinds for a wrong or damaged model
            raise cannot_load(name, error) from error
        self.model = _merged(self.model, lora) if lora else self.model
        self.model.to(where).requires_grad_(False)
        self.config = self.model.config.get_text_config()
        self.max_length: int = getattr(self.config, "max_position_embeddings", 2**63)
        listed = self.model.generation_config.eos_token_id
        self.stop_tokens = {*(listed if isinstance(listed, list) else [listed]), self.tokenizer.eos_token_id} - {None}

    def encode(self, prompt: Prompt, number: object, *, fit: bool = True) -> list[int]:
        """`number` names it in errors. With `fit`, too long is one."""
        if not (ids := tokens_of(self.tokenizer, prompt, number)):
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

    def answer(
        self,
        prompts: Sequence[list[int]],
        max_new_tokens: int,
        *,
        temperature: float = 0,
        watch: Watch | None = None,
        until: Until | None = None,
    ) -> list[list[int]]:
        """Plain decoding of one batch. An answer ends with its stop token, if it has one."""
        room = min(max_new_tokens, self.max_length - max(map(len, prompts)))
        return decode(self.model, prompts, room, self.stop_tokens, temperature, watch, until)

    def read(self, ids: Tensor, pick: Callable[[Sequence[Tensor]], Tensor], last: int) -> Tensor:
        return read(self.model, ids.to(self.model.device), pick, last)


def _merged(model: Any, adapter: str) -> Any:
    try:
        from peft import PeftModel
    except ImportError:
        raise InputError("a LoRA adapter needs the package peft: pip install peft") from None
    checkpoint = Checkpoint(adapter)
    if checkpoint.base_of_adapter() is None or not checkpoint.find("adapter_model.safetensors"):
        raise InputError(f"{adapter} is no LoRA adapter with adapter_config.json and adapter_model.safetensors")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Found missing adapter keys")  # those layers would stay as they were
            return PeftModel.from_pretrained(model, checkpoint.folder).merge_and_unload()
    except Exception as error:  # peft raises many kinds for an adapter of another model
        raise InputError(f"the adapter {adapter} does not fit the target ({first_sentence(error):.200})") from error


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"device {name!r} cannot be used ({str(error).splitlines()[0]}). Try cpu") from None
    return device
