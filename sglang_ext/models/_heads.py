"""What SGLang's drafter lacks: no sequential head, and a head that reads the anchor's row."""

import logging
from collections.abc import Callable, Iterable
from typing import Any

import torch
from sglang.srt.runtime_context import get_spec
from torch import Tensor

from dspark_plugin.drafter import Description
from dspark_plugin.drafter.model import check_first_load, in_own_terms
from dspark_plugin.runtime import hook
from sglang_ext._paths import DRAFTER, DSPARK
from sglang_ext.models import _layers, _selector, _vocabulary

logger = logging.getLogger(__name__)

_anchor_rows: list[Tensor] = []
"""Of the block being drafted. A graph captures the pass and the head together, so a view serves."""


def anchor_rows() -> Tensor:
    return _anchor_rows[0]


@hook(f"{DRAFTER}.load_weights", "weights")
def load_weights(original: Callable[..., Any], drafter: Any, weights: Iterable[tuple[str, Tensor]]) -> Any:
    if isinstance(drafter.markov_head, _selector.Selector):
        drafter.set_block_size(get_spec().speculative_num_draft_tokens - drafter.sample_from_anchor)
        return original(drafter, _selector.with_the_heads_names(weights))
    if not (described := getattr(drafter.config, "dspark_plugin_description", None)):
        return original(drafter, weights)
    description = Description.model_validate_json(described)
    tensors, first = in_own_terms(description, weights), not hasattr(drafter.markov_head, "dspark_reads_anchor")
    if not getattr(drafter.config, "quantization_config", None):
        check_first_load(drafter, tensors, source="The drafter", engine="SGLang", warn=logger.warning)
    if description.draft_vocab_size < description.vocab_size:
        _vocabulary.widen(drafter, tensors, description.vocab_size)
    drafter.markov_head.dspark_reads_anchor = description.head_reads_anchor
    # SGLang wants these in every load. A checkpoint that lacks them gets zeros, and an update keeps what is there.
    wanted = ("confidence_head.", "markov_head.") if description.head == "none" else ("confidence_head.",)
    for name, parameter in drafter.named_parameters():
        if name.startswith(wanted) and name not in tensors:
            tensors[name] = torch.zeros_like(parameter) if first else parameter.detach().clone()
    loaded = original(drafter, tensors.items())
    _layers.scale_values(drafter, description)
    follow_new_weights(drafter)
    return loaded


def follow_new_weights(drafter: Any) -> None:
    _vocabulary.follow_update(drafter)
    _layers.refill_copies(drafter)


@hook(f"{DSPARK}.dspark_draft:select_draft_hidden_without_anchor", "hidden_states bs gamma")
@hook(f"{DSPARK}.dspark_draft_sampler:select_draft_hidden_without_anchor", "hidden_states bs gamma")
def drop_anchor_rows(original: Callable[..., Any], hidden_states: Tensor, *, bs: int, gamma: int) -> Any:
    _anchor_rows[:] = [hidden_states[:: gamma + 1]]
    return original(hidden_states, bs=bs, gamma=gamma)


@hook(
    f"{DSPARK}.dspark_draft:_draft_step",
    "markov_head prev_tokens base_logits hidden_states state temperatures noise step logits_out",
)
def draft_slot(original: Callable[..., Any], markov_head: Any, prev_tokens: Tensor, *rest: Any, **given: Any) -> Any:
    if isinstance(markov_head, _selector.Selector):
        return original(markov_head, prev_tokens, markov_head.candidates(*rest), **given)
    if given["step"] == 0 and getattr(markov_head, "dspark_reads_anchor", False):
        _, given["state"] = markov_head.step_bias(prev_tokens, hidden_states=anchor_rows(), state=given["state"])
    return _vocabulary.draft_slot(original, markov_head, prev_tokens, *rest, **given)
