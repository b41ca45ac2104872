"""vLLM's drafter classes with the heads that they lack. The backbones, tables and kernels stay vLLM's."""

import logging
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from vllm import ModelRegistry
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.models.gemma4_dspark import Gemma4DSparkForCausalLM
from vllm.model_executor.models.qwen3_dspark import Qwen3DSparkForCausalLM

from dspark_plugin.drafter import Checkpoint, Description
from dspark_plugin.drafter.model import check_first_load, check_tensors, in_own_terms, sequential_head
from dspark_plugin.runtime import Hook, hook, overrides
from vllm_ext._names import COMPILATION, SPECULATOR
from vllm_ext.launch import launch_of
from vllm_ext.models._vocabulary import fit_update

logger = logging.getLogger("vllm.dspark_plugin")

_HEAD = "markov_head."
_MODULE = "vllm.model_executor.models.qwen3_dspark"
_DRAFTER = f"{_MODULE}:Qwen3DSparkForCausalLM"

RELIES_ON = (
    *overrides(
        _DRAFTER,
        markov_embed="token_ids",
        markov_bias="markov_embed",
        apply_markov_bias_gathered="markov_embed logits values index",
        compute_confidence="head_hidden markov_embed",
    ),
    Hook(_DRAFTER, "model config draft_model_config lm_head logits_processor draft_id_to_target_id target_vocab_size"),
    Hook(f"{_MODULE}:Qwen3DSparkModel", "markov_head mask_embedding has_separate_mask_embedding"),
    Hook(f"{_MODULE}:DSparkMarkovHead", "markov_w1 markov_w2"),
    Hook(f"{_MODULE}:DSparkMarkovHead.bias", "markov_embed logits_processor"),
    Hook(f"{SPECULATOR}._markov_step", "prev draft_hidden state"),
    Hook(COMPILATION, "static_forward_context"),
)


class _AnyHead(Qwen3DSparkForCausalLM):
    """The speculator passes one tensor from `markov_step` to both the bias and the confidence head.

    The first needs the head's mixed features and the second the raw embedding, so the tensor holds the
    two side by side.
    """

    has_recurrent_markov_head = True

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self._description = description = vllm_config.speculative_config.dspark_description
        launch = launch_of(vllm_config)
        self.drafts_per_block = launch.block_size if launch else vllm_config.num_speculative_tokens
        self._rank = description.markov_rank
        self.sequential_head = sequential_head(description, tables=False)
        # Gemma 4's soft cap is for the base logits alone.
        self._bias_processor = LogitsProcessor(self.logits_processor.org_vocab_size, scale=self.logits_processor.scale)
        if self.sequential_head is None:
            self.model.markov_head = None
            self.register_buffer("_no_bias", torch.zeros(1, self.logits_processor.org_vocab_size), persistent=False)

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        hidden = super().forward(*args, **kwargs)
        if self._description.head_reads_anchor:
            # The speculator drops these rows. A graph captures this pass and the head together, so a view serves.
            self._anchor_rows = hidden[:: 1 + self.drafts_per_block]
        return hidden

    def markov_step(self, prev: Tensor, hidden: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if self.sequential_head is None:
            return hidden[:, :1], None  # only its length is read
        embedding = self.markov_embed(prev)
        if state is None and self._description.head_reads_anchor:
            _, state = self.sequential_head.mix(embedding, self._anchor_rows[: len(prev)], None)
        mixed, state = self.sequential_head.mix(embedding, hidden, state)
        return torch.cat([embedding, mixed], dim=-1), state

    def markov_bias(self, markov_embed: Tensor) -> Tensor:
        if self.sequential_head is None:
            return self._no_bias.expand(len(markov_embed), -1)
        return self.model.markov_head.bias(markov_embed[:, self._rank :].contiguous(), self._bias_processor)

    def apply_markov_bias_gathered(self, markov_embed: Tensor, logits: Tensor, values: Tensor, index: Tensor) -> Tensor:
        if self.sequential_head is None:
            return logits.scatter_(1, index, values)
        return super().apply_markov_bias_gathered(markov_embed[:, self._rank :].contiguous(), logits, values, index)

    def compute_confidence(self, head_hidden: Tensor, markov_embed: Tensor) -> Tensor:
        return super().compute_confidence(head_hidden, markov_embed[:, : self._rank])

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        tensors = _take_in(self, weights)
        if self._description.head == "vanilla":
            _check_once(self, tensors)
        elif self.draft_model_config.quantization is None and not _is_update(self):
            check_tensors(self._description, tensors, self.draft_model_config.model)
        if self.sequential_head is not None:
            # Taken out first, or vLLM would rename the head's `gate_proj` as if it were an MLP's.
            names = [name for name in self.sequential_head.state_dict() if _HEAD + name in tensors]
            self.sequential_head.load_state_dict({name: tensors.pop(_HEAD + name) for name in names}, strict=False)
        super().load_weights(tensors.items())


class Qwen3Drafter(_AnyHead):
    pass


class Gemma4Drafter(_AnyHead, Gemma4DSparkForCausalLM):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        # vLLM gives its layers the very names that a text-only Gemma 4 target has taken.
        taken = any(name.startswith("model.layers.") for name in vllm_config.compilation_config.static_forward_context)
        super().__init__(vllm_config=vllm_config, prefix=prefix or ("drafter" if taken else ""))


@hook(f"{_DRAFTER}.load_weights", "weights")
def load_weights(original: Callable[..., Any], drafter: Any, weights: Iterable[tuple[str, Tensor]]) -> Any:
    """vLLM's own class would leave a missing tensor as it was made, and cast a packed one."""
    if isinstance(drafter, _AnyHead) or not hasattr(drafter.config, "dspark_plugin_description"):
        return original(drafter, weights)
    _check_once(drafter, tensors := _take_in(drafter, weights))
    fit_update(drafter, tensors)
    return original(drafter, tensors.items())


def _take_in(drafter: Any, weights: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """vLLM reads the mask's file only under method dflash, though these classes have a place for its vector."""
    description = Description.model_validate_json(drafter.config.dspark_plugin_description)
    config = drafter.draft_model_config
    if description.has_mask_file and not _is_update(drafter):
        drafter.model.mask_embedding.data.copy_(Checkpoint(config.model, config.revision).mask_vector(description))
        drafter.model.has_separate_mask_embedding = True
    return in_own_terms(description, weights)


def _is_update(drafter: Any) -> bool:
    """Weights that reach a drafter once it serves may be any part of it. The first may have been dummies."""
    return hasattr(drafter, "dspark_serves")


def _check_once(drafter: Any, tensors: dict[str, Tensor]) -> None:
    if (config := drafter.draft_model_config).quantization is None and not _is_update(drafter):
        check_first_load(drafter, tensors, source=config.model, engine="vLLM", warn=logger.warning)


def register_models() -> None:
    ModelRegistry.register_model("PluginQwen3Drafter", Qwen3Drafter)
    ModelRegistry.register_model("PluginGemma4Drafter", Gemma4Drafter)
