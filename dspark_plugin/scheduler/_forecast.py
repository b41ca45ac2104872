"""What a budget is likely to gain in the next step, judged from blocks that are already verified."""

import numpy as np
from numpy.typing import NDArray

# The weight of a block falls by this factor with each later one. A single request is thus judged on its
# last dozen rounds or so, and a full batch on its last step.
_DECAY_PER_BLOCK = 0.88
_POINTS_PER_SLOT = 16


class Forecast:
    """A running mean of the accepted drafts per block, against the drafts verified per block.

    The slots of each step are ranked among themselves before steps are averaged. Pooling them would
    credit a lone request with moving budget between its good and bad rounds, which it cannot do.
    """

    def __init__(self, block_size: int, *, ragged: bool) -> None:
        self._ragged = ragged
        self._drafts_per_block = np.linspace(0, block_size, block_size * _POINTS_PER_SLOT + 1)
        self._gain_per_block = self._drafts_per_block.copy()  # until a block is seen, all drafts survive
        self._weight = 0.0

    def update(self, survivals: NDArray[np.float64]) -> None:
        """`survivals` is [blocks, block_size], from one step."""
        blocks = len(survivals)
        if not blocks:
            return
        admitted = np.sort(survivals, axis=None)[::-1] / blocks if self._ragged else survivals.mean(axis=0)
        gains = np.concatenate(([0.0], np.cumsum(admitted)))
        curve = np.interp(self._drafts_per_block, np.linspace(0, survivals.shape[1], len(gains)), gains)
        fresh = 1 - _DECAY_PER_BLOCK**blocks
        self._weight += fresh * (1 - self._weight)
        self._gain_per_block += fresh / self._weight * (curve - self._gain_per_block)

    def gains(self, blocks: int, budgets: NDArray[np.integer]) -> NDArray[np.float64]:
        """Expected accepted drafts for each budget, when `blocks` requests share it."""
        return blocks * np.interp(budgets / blocks, self._drafts_per_block, self._gain_per_block)
