"""What a budget is likely to gain in the next step, judged from blocks that are already verified."""

import math
from collections import deque

import numpy as np
from numpy.typing import NDArray

_POINTS_PER_SLOT = 16
# The weight of a block falls by these factors with each later block, and with each step that drafts nothing.
_STEADY_DECAY, _RECENT_DECAY = 0.993, 0.85
_STEADY_IDLE_DECAY, _RECENT_IDLE_DECAY = 0.997, 0.97
# Page's test, in standard deviations of a block's gain: the shift that is ignored, and the sum that is a change.
_SLACK, _CHANGE = 0.4, 8.0
_LARGEST_SHIFT = 2.5  # so that a few lucky blocks among poor ones are no change
# Ranking bends the curve more in a larger batch. So what was seen in batches this many times larger or smaller
# counts for only a few blocks.
_OTHER_LOAD, _KEPT_FROM_OTHER_LOAD = 4, 6
_LONE_REQUESTS_KEPT, _BLOCKS_TO_JUDGE_ONE = 2, 8


class _Mean:
    def __init__(self, curve: NDArray[np.float64]) -> None:
        self.curve, self.weight = curve, 0.0

    def add(self, curve: NDArray[np.float64], blocks: int, decay: float) -> None:
        self.weight = self.weight * decay**blocks + blocks
        self.curve = self.curve + blocks / self.weight * (curve - self.curve)


class Forecast:
    """A running mean of the accepted drafts per block, against the drafts verified per block.

    It remembers some 150 blocks, so that a run of bad luck moves nothing, and starts afresh from the last
    few when the text changes.

    The slots of each step are ranked among themselves before steps are averaged. Pooling them would
    credit a lone request with moving budget between its good and bad rounds, which it cannot do.
    """

    def __init__(self, block_size: int, *, ragged: bool) -> None:
        self._ragged = ragged
        self._drafts_per_block = np.linspace(0, block_size, block_size * _POINTS_PER_SLOT + 1)
        # Until a block is seen, all drafts survive.
        self._steady, self._recent, self._lone = (_Mean(self._drafts_per_block) for _ in range(3))
        self._earlier_lone: deque[NDArray[np.float64]] = deque(maxlen=_LONE_REQUESTS_KEPT)
        self._variance = self._usual_blocks = 1.0
        self._rise = self._fall = 0.0

    def update(self, survivals: NDArray[np.float64]) -> None:
        """`survivals` is [blocks, block_size], from one step."""
        blocks, block_size = survivals.shape
        if not blocks:
            return
        self._follow_load(blocks)
        admitted = np.sort(survivals, axis=None)[::-1] if self._ragged else survivals.sum(axis=0)
        gains = np.zeros(len(admitted) + 1)
        admitted.cumsum(out=gains[1:])
        curve = np.interp(self._drafts_per_block * (len(admitted) / block_size), np.arange(len(gains)), gains) / blocks
        jump = float(curve[-1] - self._recent.curve[-1])
        self._variance += 0.02 * (min(blocks * jump**2, 25 * self._variance + 0.1) - self._variance)
        shift = float(curve[-1] - self._steady.curve[-1]) / math.sqrt(self._variance + 0.01)
        shift = min(max(shift, -_LARGEST_SHIFT), _LARGEST_SHIFT)
        self._rise = max(self._rise + blocks * (shift - _SLACK), 0.0)
        self._fall = max(self._fall - blocks * (shift + _SLACK), 0.0)
        self._recent.add(curve, blocks, _RECENT_DECAY)
        self._steady.add(curve, blocks, _STEADY_DECAY)
        if blocks == 1:
            self._lone.add(curve, blocks, _STEADY_DECAY)
        if max(self._rise, self._fall) > _CHANGE:
            self._steady.curve, self._steady.weight = self._recent.curve, self._recent.weight
            self._rise = self._fall = 0.0

    def _follow_load(self, blocks: int) -> None:
        if self._ragged and not 1 / _OTHER_LOAD < blocks / self._usual_blocks < _OTHER_LOAD:
            self._steady.weight = min(self._steady.weight, max(_KEPT_FROM_OTHER_LOAD, blocks))
            self._usual_blocks = blocks
        self._usual_blocks += (blocks - self._usual_blocks) * blocks / (self._steady.weight + blocks)

    def expect_other_text(self) -> None:
        """One lone request follows another. It starts as the better of the last two did.

        Too much hope is corrected by the very blocks that it causes. Too little would wait for a probe.
        """
        if self._lone.weight >= _BLOCKS_TO_JUDGE_ONE:
            self._earlier_lone.append(self._lone.curve)
        self._lone.weight = 0.0
        best = max((self._steady.curve, *self._earlier_lone), key=lambda curve: curve[-1])
        if best is not self._steady.curve:
            self._steady.curve = self._recent.curve = best
            self._steady.weight = min(self._steady.weight, _BLOCKS_TO_JUDGE_ONE)
            self._rise = self._fall = 0.0

    def age(self) -> None:
        """A step has gone by with no block to judge it by."""
        self._steady.weight *= _STEADY_IDLE_DECAY
        self._recent.weight *= _RECENT_IDLE_DECAY

    @property
    def evidence(self) -> float:
        """The number of blocks that the forecast rests on."""
        return self._steady.weight

    @property
    def may_be_rising(self) -> bool:
        return self._rise > 0

    def gains(self, blocks: int, budgets: NDArray[np.integer], *, recent: bool = False) -> NDArray[np.float64]:
        """Expected accepted drafts for each budget, when `blocks` requests share it."""
        curve = (self._recent if recent else self._steady).curve
        return np.interp(budgets, blocks * self._drafts_per_block, blocks * curve)
