"""The target and the drafter's context for one batch, with caches that roll back.

Rows are padded to the longest. A cache entry carries its position, or -1 if it is padding.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dspark_plugin.decoding._passes import Tokens, cut, passes_of
from dspark_plugin.drafter.model import Drafter, KeysValues


class Caches:
    def __init__(self, target: Any, drafter: Drafter, requests: int) -> None:
        self._passes, self._drafter = passes_of(target, drafter.description.target_layer_ids), drafter
        self.context: list[KeysValues] = []
        self.positions = torch.empty((requests, 0), dtype=torch.long, device=target.device)

    @property
    def lengths(self) -> Tensor:
        return (self.positions >= 0).sum(dim=1)

    def extend(self, tokens: Tokens, *, last_logits_only: bool = False, sees: Tensor | None = None) -> list[Tensor]:
        """Run each request's new tokens through the target, and return its logits, a row for each.

        For trees, [requests, nodes, nodes] `sees` has each node's ancestors and itself. A node's place is its depth.
        """
        width = max(map(len, tokens))
        offsets = self.positions.new_tensor([range(len(row) - width, len(row)) for row in tokens])
        if sees is not None:
            sees = sees.to(offsets.device)
            offsets = sees.sum(dim=2) - 1
        new = torch.where(offsets >= 0, self.lengths[:, None] + offsets, -1)
        self.positions = torch.cat([self.positions, new], dim=1)
        logits, taps = self._passes.run(tokens, self.positions, 1 if last_logits_only else width, sees)
        fresh = self._drafter.context(taps, new.clamp(min=0))
        if self.context:
            fresh = [
                (torch.cat([keys, new_keys], dim=2), torch.cat([values, new_values], dim=2))
                for (keys, values), (new_keys, new_values) in zip(self.context, fresh, strict=True)
            ]
        self.context = fresh
        return logits

    def leave_branches(self, is_on_path: Tensor) -> None:
        """Of the [requests, nodes] of the last trees, those off the accepted path become padding."""
        self.positions[:, -is_on_path.shape[1] :].masked_fill_(~is_on_path.to(self.positions.device), -1)

    def roll_back(self, rows: Sequence[int], lengths: Sequence[int]) -> None:
        """Keep only these requests, and of each only its first `lengths` positions."""
        positions = self.positions[self.positions.new_tensor(rows)]
        positions = positions.masked_fill(positions >= positions.new_tensor(lengths)[:, None], -1)
        columns = (positions < 0).to(torch.int8).argsort(dim=1, stable=True)[:, : max(lengths, default=0)]
        self.positions = positions.gather(1, columns)
        self._passes.keep(rows, lengths, columns)
        self.context = [(cut(keys, rows, columns), cut(values, rows, columns)) for keys, values in self.context]
