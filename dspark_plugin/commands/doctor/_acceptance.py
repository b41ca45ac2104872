"""Greedy acceptance at every position of the target's own text, for a drafter and for variants of its config."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dspark_plugin.decoding import Target
from dspark_plugin.drafter import Description
from dspark_plugin.drafter.model import Drafter

_ANCHORS_AT_ONCE = 32


@dataclass(frozen=True)
class Blocks:
    """One block from each token of each answer but its last. Every variant has the same anchors."""

    accepted: NDArray[np.int64]  # [anchors]
    room: NDArray[np.int64]  # [anchors]; the tokens of the answer that follow the anchor
    confidence_logits: NDArray[np.float64] | None  # [anchors, block_size]
    finite: NDArray[np.bool_]  # [anchors]

    def rounds(self) -> list[int]:
        """The anchors that decoding would meet: each round starts where the last one ended."""
        met, at = [], 0
        while at < len(self.accepted):
            met.append(at)
            at += int(min(self.accepted[at] + 1, self.room[at]))
        return met

    @property
    def accepted_length(self) -> float:
        return 1 + float(self.accepted[self.rounds()].mean())


@torch.inference_mode()
def measure(
    target: Target,
    drafter: Drafter,
    texts: Sequence[tuple[list[int], list[int]]],
    variants: Mapping[str, Description],
) -> dict[str, Blocks]:
    """`texts` are prompts with their answers, of two tokens or more. The target reads each once."""
    parts: dict[str, list[tuple[Tensor, ...]]] = {name: [] for name in variants}
    own = drafter.description
    try:
        for prompt, answer in texts:
            ids = torch.tensor(prompt + answer, device=target.model.device)
            states = target.model(input_ids=ids[None], output_hidden_states=True, logits_to_keep=1).hidden_states
            for name, variant in variants.items():
                drafter.read_as(variant)
                parts[name] += _draft_everywhere(drafter, drafter.features(states), ids, len(prompt))
    finally:
        drafter.read_as(own)
    columns = {
        name: [torch.cat(column).cpu().numpy() for column in zip(*rows, strict=True)] for name, rows in parts.items()
    }
    return {
        name: Blocks(accepted, room, logits if logits.size else None, finite)
        for name, (accepted, room, logits, finite) in columns.items()
    }


def _draft_everywhere(drafter: Drafter, features: Tensor, ids: Tensor, first: int) -> list[tuple[Tensor, ...]]:
    block_size, positions = drafter.description.block_size, torch.arange(len(ids), device=ids.device)
    context = drafter.context(features, positions[None])
    following = torch.cat([ids[1:], ids.new_full((block_size,), -1)]).unfold(0, block_size, 1)
    parts: list[tuple[Tensor, ...]] = []
    for anchors in positions[first:-1].split(_ANCHORS_AT_ONCE):
        count, hidden = len(anchors), drafter(ids[anchors][None], anchors[None], context, positions[None])[0]
        block = drafter.draft(hidden, ids[anchors])
        accepted = (block.tokens == following[anchors]).long().cumprod(dim=1).sum(dim=1)
        logits = hidden.new_empty(count, 0) if block.confidence_logits is None else block.confidence_logits
        parts.append((accepted, len(ids) - 1 - anchors, logits.double(), hidden.isfinite().flatten(1).all(dim=1)))
    return parts
