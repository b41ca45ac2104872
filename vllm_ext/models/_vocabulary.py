"""Drafting over only the tokens that a padded drafter can propose, on vLLM's own path for reduced vocabularies."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, UnquantizedEmbeddingMethod
from vllm.model_executor.models.qwen3_dspark import Qwen3DSparkForCausalLM

from dspark_plugin.drafter.model import W2, kept_tokens
from dspark_plugin.runtime import Hook, hook
from vllm_ext._names import GPU

_LAYERS = "vllm.model_executor.layers"
RELIES_ON = (
    Hook(f"{_LAYERS}.logits_processor:LogitsProcessor", "org_vocab_size scale"),
    Hook(f"{_LAYERS}.vocab_parallel_embedding:ParallelLMHead", "embedding_dim quant_method weight_loader"),
)


@hook(f"{GPU}.spec_decode.dspark.speculator:load_dspark_model", "target_model vllm_config")
def load_drafter(original: Callable[..., Any], target_model: Any, vllm_config: Any) -> Any:
    drafter = original(target_model, vllm_config)
    if _may_narrow(drafter, vllm_config):
        markov = drafter.model.markov_head
        if (kept := kept_tokens(markov.markov_w1.weight, markov.markov_w2.weight[: drafter.target_vocab_size])) is None:
            return drafter
        drafter.lm_head, markov.markov_w2 = _rows(drafter.lm_head, kept), _rows(markov.markov_w2, kept)
        drafter.logits_processor = LogitsProcessor(len(kept), scale=drafter.logits_processor.scale)
        offsets = kept - torch.arange(len(kept), device=kept.device)
        drafter.draft_id_to_target_id = torch.nn.Parameter(offsets, requires_grad=False)
        drafter.dspark_kept = kept
    return drafter


def _may_narrow(drafter: Any, vllm_config: Any) -> bool:
    return (
        type(drafter) is Qwen3DSparkForCausalLM
        and hasattr(drafter.config, "dspark_plugin_description")
        and drafter.config.draft_vocab_size == drafter.target_vocab_size
        and getattr(drafter.config, "dspark_draft_topk", None) is None
        and vllm_config.parallel_config.tensor_parallel_size == 1
        and not vllm_config.model_config.enable_sleep_mode  # waking reloads the weights, but not copies of them
        and all(
            type(getattr(head, "quant_method", None)) is UnquantizedEmbeddingMethod
            for head in (drafter.lm_head, drafter.model.markov_head.markov_w2)
        )
    )


def _rows(head: Any, kept: Tensor) -> Any:
    with head.weight.device:
        narrow = ParallelLMHead(len(kept), head.embedding_dim, params_dtype=head.weight.dtype)
    narrow.weight_loader(narrow.weight, head.weight[kept])
    narrow.quant_method.process_weights_after_loading(narrow)
    return narrow


def fit_update(drafter: Any, tensors: dict[str, Tensor]) -> None:
    """New weights for a running drafter still come at full size."""
    if (kept := getattr(drafter, "dspark_kept", None)) is not None:
        for name in tensors.keys() & {W2, "lm_head.weight"}:
            tensors[name] = tensors[name][kept.to(tensors[name].device)]
