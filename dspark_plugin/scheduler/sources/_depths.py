"""What the drafter's later slots add to a block, over all traffic.

Yields are always those of whole blocks. This says how much of them a short pass would keep, and stands in for the slots
that a short pass did not fill.
"""

import numpy as np
from numpy.typing import NDArray

from dspark_plugin.scheduler import _tuning as tuning
from dspark_plugin.scheduler._allocation import survival
from dspark_plugin.scheduler._forecast import Floats, survival_bins

_KEPT = 1 - 1 / tuning.TRAFFIC_MEMORY_ROUNDS


class Depths:
    def __init__(self, block_size: int, max_draft_length: int) -> None:
        self._whole_survivals = np.ones(block_size)
        """Summed over the recent rounds of whole passes."""
        self._all_gains, self._drafter_gains = np.zeros((2, max_draft_length, tuning.SURVIVAL_BINS))
        """The survivals of recent blocks, summed by position and bin: of all blocks, and of the drafter's own."""

    def completed(self, confidences: Floats, filled_slots: NDArray[np.integer]) -> Floats:
        """[rounds, block_size] confidences, with the usual one for its position in each slot that was not filled."""
        block_size = len(self._whole_survivals)
        whole = confidences[filled_slots == block_size]
        self._whole_survivals = _KEPT ** len(whole) * self._whole_survivals + survival(whole).sum(axis=0)
        usual = self._whole_survivals[1:] / np.maximum(self._whole_survivals[:-1], np.finfo(float).tiny)
        return np.where(np.arange(block_size) < filled_slots[:, None], confidences, [1, *usual])

    def add(self, survivals: Floats, from_drafter: NDArray[np.bool_]) -> None:
        """[rounds, max_draft_length] survivals of the blocks that were chosen."""
        places = (survival_bins(survivals) + tuning.SURVIVAL_BINS * np.arange(survivals.shape[1])).ravel()
        for gains, own in ((self._all_gains, survivals), (self._drafter_gains, survivals * from_drafter[:, None])):
            gains *= _KEPT ** len(survivals)
            gains += np.bincount(places, own.ravel(), gains.size).reshape(gains.shape)

    def kept_by(self, slots: int) -> Floats:
        """For each column of `as_blocks`, the share that is left if the drafter fills only so many slots."""
        lost = self._drafter_gains * (np.arange(len(self._all_gains)) >= slots)[:, None]
        by_position, by_bin = (
            1 - lost.sum(axis) / np.maximum(self._all_gains.sum(axis), np.finfo(float).tiny) for axis in (1, 0)
        )
        if not self._all_gains.any():  # the drafter is expected to fill whole blocks until one has been seen
            by_position[slots:], by_bin[:] = 0, slots / len(self._whole_survivals)
        return np.concatenate([by_position, by_bin, by_bin])
