"""What each budget is expected to gain, from the mean blocks of a batch's requests."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dspark_plugin.scheduler import _tuning as tuning

Floats = NDArray[np.float64]


def survival_bins(survivals: Floats) -> NDArray[np.intp]:
    """The highest survivals are in bin 0."""
    return np.minimum(((1 - survivals) * tuning.SURVIVAL_BINS).astype(np.intp), tuning.SURVIVAL_BINS - 1)


def as_blocks(survivals: Floats) -> Floats:
    """[rows, slots] survivals in a form that can be added and averaged without losing how they are spread.

    A row holds the survival at each position. Then, for each bin of survival from the highest down, it holds the
    number of its slots in that bin, and then their sum.
    """
    count, bins = len(survivals), tuning.SURVIVAL_BINS
    places = survival_bins(survivals) + bins * np.arange(count)[:, None]
    counts = np.bincount(places.ravel(), minlength=count * bins).reshape(count, bins)
    sums = np.bincount(places.ravel(), survivals.ravel(), count * bins).reshape(count, bins)
    return np.concatenate([survivals, counts, sums], axis=1)


def surplus(blocks: Floats, slot_price: float) -> Floats:
    """[requests]: the tokens that a block gains, if each verified slot costs `slot_price` of a token."""
    bins = _bins(blocks)
    return np.maximum(bins[:, 1] - slot_price * bins[:, 0], 0).sum(axis=1)


def _bins(blocks: Floats) -> Floats:
    return blocks[:, -2 * tuning.SURVIVAL_BINS :].reshape(len(blocks), 2, -1)


@dataclass(frozen=True, kw_only=True, slots=True)
class Forecast:
    requests: int
    gains: Floats
    """[slots + 1]: the drafts that each budget is expected to have accepted."""
    block_size: int
    block_gain: float
    """That of a request's first `block_size` slots, which are all that the drafter fills."""
    past_the_block: float
    """The survival of the next slot, in the request where it is highest.

    A ragged batch spends its budget on good rounds, so there it is that of a round whose first slot is accepted.
    """
    overruns_per_token: float
    """An engine that plans ahead spends a step on each request that has just ended."""
    correction: float = 1.0
    """The factor by which the gains above have been corrected."""
    slot_share: float = 1.0
    """Of a block, the part that the drafter fills."""

    @classmethod
    def of(
        cls,
        blocks: Floats,
        block_size: int,
        *,
        ragged: bool,
        slots: int | None = None,
        overruns_per_token: float = 0,
        correction: float = 1.0,
        slot_share: float = 1.0,
    ) -> Self:
        """From each request's mean block, of which only the first `slots` are offered."""
        requests, survivals = len(blocks), blocks[:, : slots or -2 * tuning.SURVIVAL_BINS]
        admitted = np.sort(survivals, axis=None)[::-1] if ragged else survivals.mean(axis=0).repeat(requests)
        gains = np.zeros(len(admitted) + 1)
        admitted.cumsum(out=gains[1:])
        past = survivals[:, block_size:].max(axis=1, initial=0)
        if ragged and requests > 1:
            past = past / np.maximum(survivals[:, 0], np.finfo(float).tiny)
            # A large batch also moves its budget to whichever requests have a good round. A lone request cannot,
            # and what a batch lacks of that gain falls as one over its size.
            pooled = np.zeros((2, tuning.SURVIVAL_BINS + 1))
            _bins(blocks).sum(axis=0).cumsum(axis=1, out=pooled[:, 1:])
            moved = np.minimum(np.interp(np.arange(len(gains)), pooled[0], pooled[1]), gains[-1])
            gains += (moved - gains) * (1 - 1 / requests)
        return cls(
            requests=requests,
            gains=correction * gains,
            block_size=block_size,
            block_gain=correction * float(survivals[:, :block_size].sum()) / requests,
            past_the_block=float(past.max()),
            overruns_per_token=overruns_per_token,
            correction=correction,
            slot_share=slot_share,
        )

    def at(self, blocks: NDArray[np.integer] | int, budgets: NDArray[np.integer]) -> Floats:
        """The gains of another number of requests like these."""
        scale = np.maximum(blocks, 1) / self.requests
        return scale * np.interp(budgets / scale, np.arange(len(self.gains)), self.gains)

    def less_overruns(self, tokens: NDArray[Any], anchors: int) -> Floats:
        """A step's tokens, less those of the rounds that are wasted on requests which have just ended."""
        return tokens / (1 + self.overruns_per_token * tokens / anchors)

    def slot_price(self, budget: int) -> float:
        """The survival of the best slot that does not fit the budget. A slot is worth verifying only above that."""
        return float(self.gains[budget + 1] - self.gains[budget]) if budget + 1 < len(self.gains) else 0.0
