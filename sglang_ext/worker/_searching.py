"""The core's beam search through the heads of SGLang's drafter, inside a draft pass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from dspark_plugin.runtime import swapped
from dspark_plugin.runtime.device import Beam, for_each_path, with_base_logits
from sglang_ext.models import anchor_rows


@contextmanager
def searching(model: Any, beam: Beam, anchors: Tensor, shortlisted: Callable[..., Tensor] | None) -> Iterator[None]:
    """The search runs as soon as the base logits are there, before SGLang's own walk through the slots.

    `shortlisted` takes a slot and the input of `markov_w2`, and gives the slot's logits with the base logits in them.
    """
    markov, compute_base_logits = model.markov_head, model.compute_base_logits

    def compute_and_search(hidden: Tensor) -> tuple[Tensor, Tensor]:
        base_logits, features = compute_base_logits(hidden)
        by_slot = (
            hidden.view(len(anchors), -1, hidden.shape[-1]),
            base_logits.view(len(anchors), -1, base_logits.shape[-1]),
        )
        _search(markov, beam, anchors, *by_slot, shortlisted)
        return base_logits, features

    with (
        swapped(model, "compute_base_logits", compute_and_search),
        swapped(markov, "vocab_shard", None),  # a path's likeliest tokens may lie on any rank
        swapped(markov, "_w2_rows", None),
    ):
        yield


def _search(
    markov: Any,
    beam: Beam,
    anchors: Tensor,
    hidden: Tensor,
    base_logits: Tensor,
    shortlisted: Callable[..., Tensor] | None,
) -> None:
    """`hidden` and `base_logits` are [requests, slots, any]."""
    token_ids, head = getattr(markov, "dspark_narrow", (None, markov))
    if token_ids is not None:
        base_logits = base_logits.index_select(-1, token_ids)
    elif candidates := getattr(markov, "candidates", None):  # DFlash2's selector
        base_logits = candidates(base_logits)
    project, reads_hidden = head.project_bias, type(head).__name__ != "VanillaMarkov"

    def mixed(tokens: Tensor, hidden: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The input of `markov_w2` for each path, and the head's next state."""
        hidden_states = for_each_path(hidden) if reads_hidden else None
        with swapped(head, "project_bias", lambda markov_input: markov_input):
            state = head.init_state(hidden_states) if state is None else state
            return head.step_bias(tokens, hidden_states=hidden_states, state=state)

    def next_logits(slot: int, tokens: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if slot == 0 and getattr(markov, "dspark_reads_anchor", False):
            _, state = mixed(tokens, anchor_rows(), state)
        markov_input, state = mixed(tokens, hidden[:, slot], state)
        if shortlisted:
            return shortlisted(slot, markov_input), state
        return with_base_logits(project(markov_input), base_logits[:, slot]), state

    beam.search(anchors.to(torch.int64), next_logits, token_ids=token_ids)
