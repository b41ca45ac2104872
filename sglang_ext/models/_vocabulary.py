"""Drafters that propose only some tokens. SGLang drafts over the target's vocabulary, so the others get no chance."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dspark_plugin.drafter.model import W2, kept_tokens
from dspark_plugin.runtime import Hook, hook, swapped
from sglang_ext._paths import DRAFTER
from sglang_ext.models._layers import use_mask_file

RELIES_ON = (Hook("sglang.srt.models.dspark:VanillaMarkov", "markov_w1 markov_w2 step_bias step_logits_dtype"),)


def widen(drafter: Any, tensors: dict[str, Tensor], vocab_size: int) -> None:
    """For a checkpoint with a reduced vocabulary, or any part of one, before SGLang loads it."""
    like, own_head = next(drafter.parameters()), tensors.get("lm_head.weight")
    offsets = tensors.pop("d2t", None)
    given_ids = None if offsets is None else offsets.to(like.device) + torch.arange(len(offsets), device=like.device)
    if not hasattr(drafter, "dspark_vocabulary"):
        drafter.dspark_vocabulary = given_ids, None if own_head is None else own_head.to(like, copy=True)
    # An update is made in place, since graphs hold these. It may also bring the target's own, wider head.
    ids, rows = drafter.dspark_vocabulary
    if given_ids is not None:
        ids.copy_(given_ids)
    if rows is not None and own_head is not None and own_head.shape == rows.shape:
        rows.copy_(own_head)
    if (narrow := tensors.get(W2)) is not None:
        tensors[W2] = narrow.new_zeros(vocab_size, narrow.shape[1]).index_copy(0, ids.to(narrow.device), narrow)


@hook(f"{DRAFTER}.attach_shared_modules", "embed_tokens lm_head")
def attach_head(original: Callable[..., None], drafter: Any, **given: Any) -> None:
    """Copy out the rows that count, so that a draft reads no others."""
    original(drafter, **given)
    use_mask_file(drafter)
    if hasattr(drafter, "dspark_vocabulary"):
        # The ids were loaded among the weights, whose memory SGLang may release. An update need not bring them again.
        ids, own_head = drafter.dspark_vocabulary
        drafter.dspark_vocabulary = ids.clone(), own_head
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
    vars(drafter).update(dspark_vocabulary=(ids, own_head), dspark_lm_rows=lm_rows)
    vars(markov).update(dspark_narrow=(ids, narrow))


def _linear(weight: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    layer.weight = nn.Parameter(weight.detach(), requires_grad=False)
    return layer


def follow_update(drafter: Any) -> None:
    """After new weights for a running drafter. In place, since graphs hold the copies."""
    if narrowed := getattr(drafter.markov_head, "dspark_narrow", None):
        (ids, narrow), (_, own_head) = narrowed, drafter.dspark_vocabulary
        narrow.markov_w2.weight.data.copy_(drafter.markov_head.markov_w2.weight[ids])
        if own_head is None:
            drafter.dspark_lm_rows.weight.data.copy_(drafter.lm_head.weight[ids])


@hook(f"{DRAFTER}.compute_base_logits", "hidden")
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
