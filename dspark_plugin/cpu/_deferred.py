"""Putting off the drafter's cache writes until it runs.

Each step hands the drafter the target's states. Projecting a few rows takes about as long as projecting
a hundred, and while no draft runs, nothing reads them.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

_MOST_ROWS = 256


class DeferredWrites:
    def __init__(self) -> None:
        self._waiting: list[tuple[Tensor, Tensor, Tensor]] = []
        self._rows = 0
        self._write: Callable[[Tensor, Tensor, Tensor], None] | None = None

    def add(
        self, write: Callable[[Tensor, Tensor, Tensor], None], states: Tensor, positions: Tensor, slots: Tensor
    ) -> None:
        """The tensors are kept, so they must be the caller's own copies. `write` is called with many steps' rows."""
        self._waiting.append((states, positions, slots))
        self._rows, self._write = self._rows + len(slots), write
        if self._rows >= _MOST_ROWS:
            self.flush()

    def flush(self) -> None:
        """Call before anything else reads or writes the drafter's cache."""
        if not self._waiting:
            return
        assert self._write is not None
        columns, self._waiting, self._rows = self._waiting, [], 0
        if len(columns) == 1:
            return self._write(*columns[0])
        states, positions, slots = map(torch.cat, zip(*columns, strict=True))
        # A slot may have been freed and given out again since. Its last write counts.
        last = torch.from_numpy(len(slots) - 1 - np.unique(slots.numpy()[::-1], return_index=True)[1])
        return self._write(states[last], positions[last], slots[last])
