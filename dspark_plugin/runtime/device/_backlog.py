"""Putting off the drafter's upkeep while nothing is drafted.

Each step hands the drafter the target's states, from which it computes its own keys and values. For a few rows that is
a pass over its weights and a dozen launches, and so it is for a hundred.
"""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

ROWS = 256
STEPS = 32
"""A drafter with a shorter window could lose the cache slots of rows that still wait."""


class Backlog:
    """Rows wait only through plain steps of one and the same batch, in which no cache slot changes hands.

    So the drafter's cache is never left with a hole, for this request or for one that shares its prefix.
    """

    def __init__(self, write: Callable[[Tensor, Tensor, Tensor], None], states: Tensor, groups: int = 1) -> None:
        """`states` is any tensor like a step's. `write` takes states, positions and [groups, rows] cache slots."""
        self._write = write
        self._states = states.new_zeros(ROWS, states.shape[1])
        self._positions = torch.zeros(ROWS, dtype=torch.int64, device=states.device)
        self._slots = torch.zeros(groups, ROWS, dtype=torch.int64, device=states.device)
        self._batch: Sequence[Hashable] = ()
        self._rows = 0

    @property
    def takes_step(self) -> bool:
        return bool(self._batch)

    def begin(self, plain_batch: Sequence[Hashable]) -> bool:
        """Call before every step, with its requests if it is a plain one. Returns whether rows had to be written."""
        batch = plain_batch if 2 * len(plain_batch) <= ROWS else ()
        rows, same, self._batch = self._rows, batch == self._batch, batch
        if not rows or (same and rows + len(batch) <= min(ROWS, STEPS * len(batch))):
            return False
        self._rows = 0
        with torch.inference_mode():
            self._write(self._states[:rows], self._positions[:rows], self._slots[:, :rows])
        return True

    def add(self, taps: Sequence[Tensor], positions: Tensor, slots: Tensor) -> None:
        """This step's rows, which may be followed by padding."""
        count = len(self._batch)
        rows, self._rows = slice(self._rows, self._rows + count), self._rows + count
        torch.cat([tap[:count] for tap in taps], dim=-1, out=self._states[rows])
        self._positions[rows], self._slots[:, rows] = positions[:count], slots[..., :count]
