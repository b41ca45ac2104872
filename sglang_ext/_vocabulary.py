"""Drafters that propose only some tokens. SGLang drafts over the target's vocabulary, so the others get no chance."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dspark_plugin._hooks import swapped
from dspark_plugin.drafter._padding import W2, kept_tokens


def widen(drafter: Any, tensors: dict[str, Tensor], vocab_size: int) -> None:
    """For a checkpoint with a reduced vocabulary, before SGLang loads it."""
    like, offsets = next(drafter.parameters()), tensors.pop("d2t")
    ids = offsets + torch.arange(len(offsets), device=offsets.device)
    if (narrow := tensors.get(W2)) is not None:
        tensors[W2] = narrow.new_zeros(vocab_size, narrow.shape[1]).index_copy(0, ids, narrow)
    own_head = tensors.get("lm_head.weight")
    drafter.dspark_vocabulary = ids.to(like.device), None if own_head is None else own_head.to(like)


def attach_head(original: Callable[..., None], drafter: Any, **given: Any) -> None:
    """Copy out the rows that count, so that a draft reads no others."""
    original(drafter, **given)
    head, markov = drafter.lm_head, drafter.markov_head
    if not (
        hasattr(drafter.config, "dspark_plugin_description")
        and type(markov).__name__ == "VanillaMarkov"
        and type(getattr(head, "quant_method", None)).__name__ == "UnquantizedEmbeddingMethod"
        and head.tp_size == 1
    ):
        return
    ids, own_head = getattr(drafter, "dspark_vocabulary", (None, None))
    if ids is None and (ids := kept_tokens(markov.markov_w1.weight, markov.markov_w2.weight)) is None:
        return
    lm_rows = _linear(head.weight[ids] if own_head is None else own_head)
    vars(lm_rows).update(quant_method=head.quant_method, org_vocab_size=len(ids))
    narrow = copy.copy(markov)
    narrow._modules = markov._modules | {"markov_w2": _linear(markov.markov_w2.weight[ids])}
    # Not as submodules: SGLang must not take them for weights to load.
    vars(drafter).update(dspark_vocabulary=(ids, None), dspark_lm_rows=lm_rows)
    vars(markov).update(dspark_narrow=(ids, narrow))


def _linear(weight: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    layer.weight = nn.Parameter(weight.detach(), requires_grad=False)
    return layer


def follow_update(markov_head: Any) -> None:
    """After new weights for a running drafter. In place, since graphs hold the copy."""
    if narrowed := getattr(markov_head, "dspark_narrow", None):
        ids, narrow = narrowed
        narrow.markov_w2.weight.data.copy_(markov_head.markov_w2.weight[ids])


def base_logits(original: Callable[..., Any], drafter: Any, hidden: Tensor) -> Any:
    if (vocabulary := getattr(drafter, "dspark_vocabulary", None)) is None:
        return original(drafter, hidden)
    ids, own_head = vocabulary
    if (lm_rows := getattr(drafter, "dspark_lm_rows", None)) is not None:
        with swapped(drafter, "lm_head", lm_rows):
            narrow = original(drafter, hidden)[0]
    else:
        narrow = original(drafter, hidden)[0].index_select(-1, ids) if own_head is None else hidden @ own_head.T
    wide = narrow.new_full((*narrow.shape[:-1], drafter.config.vocab_size), -torch.inf)
    return wide.index_copy_(-1, ids, narrow), hidden


def draft_slot(original: Callable[..., Any], markov_head: Any, prev: Tensor, base_logits: Tensor, **given: Any) -> Any:
    if not (narrowed := getattr(markov_head, "dspark_narrow", None)):
        return original(markov_head, prev, base_logits, **given)
    (ids, narrow), wide = narrowed, given["logits_out"]
    logits = None if wide is None else wide.new_empty(len(wide), len(ids))
    tokens, state = original(narrow, prev, base_logits.index_select(-1, ids), **given | {"logits_out": logits})
    if wide is not None:
        wide.fill_(-torch.inf).index_copy_(-1, ids, logits)
    return ids[tokens.clamp(0, len(ids) - 1)], state  # a kernel's answer to NaN may lie outside
