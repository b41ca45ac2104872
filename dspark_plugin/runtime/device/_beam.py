"""The drafter's candidates for a tree: a beam search through its heads. It can be captured in the draft pass's graph.

One pass gives the base logits of every slot, whatever tokens come before. So only the sequential head is run again.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from dspark_plugin.runtime.device import kernels
from dspark_plugin.runtime.device.kernels import BEAM, CHILDREN, VOCAB_PARTS

NextLogits = Callable[[int, Tensor, Tensor | None], tuple[Tensor, Tensor | None]]
"""From a slot, the [requests * BEAM] tokens before it and the head's state, to the slot's logits and the next state."""


class Beam:
    def __init__(self, requests: int, block_size: int, device: torch.device) -> None:
        self._kernels, rows = kernels.for_trees(device), requests * BEAM

        def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        shape = requests, block_size, BEAM, CHILDREN + 1
        self.candidates = zeros(*shape, dtype=torch.int32), zeros(*shape), zeros(*shape, dtype=torch.int32)
        """For each child of each path: its token, the drafter's belief in it, and its own row in the next slot."""
        self._values = zeros(rows, VOCAB_PARTS, CHILDREN + 1)
        self._columns = zeros(rows, VOCAB_PARTS, CHILDREN + 1, dtype=torch.int32)
        self._path_probs = zeros(rows)
        self._tokens, self._sources = zeros(2, rows, dtype=torch.int64)

    def search(
        self, anchors: Tensor, next_logits: NextLogits, *, state: Tensor | None = None, token_ids: Tensor | None = None
    ) -> None:
        """Fill the `candidates`. With a reduced vocabulary, `token_ids` are those of the logits' columns."""
        rows = len(anchors) * BEAM
        tokens, values, columns = self._tokens[:rows], self._values[:rows], self._columns[:rows]
        tokens.view(-1, BEAM).copy_(anchors[:, None])
        for slot in range(self.candidates[0].shape[1]):
            logits, state = next_logits(slot, tokens, state)
            self._kernels.best_of_parts(logits, values, columns)
            paths = self._path_probs, self._tokens, self._sources
            self._kernels.grow_beam(values, columns, token_ids, slot, *self.candidates, *paths)
            state = None if state is None else state[self._sources[:rows]]


def for_each_path(by_request: Tensor) -> Tensor:
    """[requests, any] to [requests * BEAM, any]."""
    return by_request[:, None].expand(-1, BEAM, -1).flatten(0, 1)


def with_base_logits(biases: Tensor, base_logits: Tensor) -> Tensor:
    """[requests * BEAM, vocabulary] from the sequential head, plus each request's own."""
    return (biases.unflatten(0, (-1, BEAM)) + base_logits[:, None]).flatten(0, 1)
