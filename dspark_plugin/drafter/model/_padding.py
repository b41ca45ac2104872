"""A reduced vocabulary, saved at full size so that every stock engine loads it.

The Markov head gets one more column. It is 1 for every token before, and holds down each token that is left out.
"""

from collections.abc import Mapping

import torch.nn.functional as F
from torch import Tensor

W1, W2 = "markov_head.markov_w1.weight", "markov_head.markov_w2.weight"
_CONFIDENCE = "confidence_head.proj.weight"
_HELD_DOWN = -1000.0


def padded_heads(tensors: Mapping[str, Tensor], kept: Tensor) -> dict[str, Tensor]:
    """The tensors that change. `kept` holds the target's id of each draft token."""
    biases = F.pad(tensors[W1].new_zeros(tensors[W1].shape), (0, 1), value=_HELD_DOWN)
    biases[kept] = F.pad(tensors[W2], (0, 1))
    return {W1: F.pad(tensors[W1], (0, 1), value=1.0), W2: biases, _CONFIDENCE: F.pad(tensors[_CONFIDENCE], (0, 1))}


def kept_tokens(w1: Tensor, w2: Tensor) -> Tensor | None:
    """The only tokens that a vanilla head with these tables can propose. None if it is not padded."""
    if not (w1.is_floating_point() and w2.is_floating_point() and len(w1) == len(w2) and (w1[:, -1] == 1).all()):
        return None
    kept = (w2[:, -1] > _HELD_DOWN).nonzero().flatten()
    return kept if 0 < len(kept) < len(w2) else None
