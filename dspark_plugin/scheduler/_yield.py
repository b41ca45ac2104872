"""Yield: what each request's drafts will be worth, judged from rounds that are already verified."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from dspark_plugin.scheduler import _tuning as tuning

Floats = NDArray[np.float64]

_TRAFFIC = 0  # the row of the prior, which stands in for any request that has no row of its own


@dataclass(frozen=True, kw_only=True, slots=True)
class Forecast:
    requests: int
    gains: Floats
    """[requests * block_size + 1]: the drafts that each budget is expected to have accepted."""
    doubt: float
    """One over the recent rounds that a request's forecast rests on."""
    overruns_per_token: float
    """An engine that plans ahead spends a step on each request that has just ended."""

    def at(self, blocks: NDArray[np.integer] | int, budgets: NDArray[np.integer]) -> Floats:
        """The gains of another number of requests like these."""
        scale = np.maximum(blocks, 1) / self.requests
        return scale * np.interp(budgets / scale, np.arange(len(self.gains)), self.gains)


class Yields:
    """A row for each request: the mean of its recent blocks, which starts as the traffic's.

    A block is its survival at each position, and then the count and the sum of those survivals in each bin, best first.
    """

    def __init__(self, block_size: int, *, ragged: bool) -> None:
        self._block_size, self._ragged = block_size, ragged
        self._rows: dict[Hashable, int] = {}
        self._means = self._as_rows(np.ones((1, block_size)))  # until a block is seen, all drafts survive
        self._weights, self._seen_at = np.zeros(1), np.zeros(1)
        self._step = 0
        self._traffic_rounds = self._overruns = self._tokens = 0.0

    def forecast(self, ids: Sequence[Hashable]) -> Forecast:
        rows = self._rows_of(ids)
        means, requests = self._means.take(rows, axis=0), len(rows)
        survivals = means[:, : self._block_size]
        admitted = np.sort(survivals, axis=None)[::-1] if self._ragged else survivals.mean(axis=0).repeat(requests)
        gains = np.zeros(len(admitted) + 1)
        admitted.cumsum(out=gains[1:])
        if self._ragged and requests > 1:
            # A large batch also moves its budget to whichever requests have a good round. A lone request cannot,
            # and what a batch lacks of that gain falls as one over its size.
            bins = np.zeros((2, tuning.SURVIVAL_BINS + 1))
            (np.ones(requests) @ means)[self._block_size :].reshape(2, -1).cumsum(axis=1, out=bins[:, 1:])
            gains += (np.interp(np.arange(len(gains)), bins[0], bins[1]) - gains) * (1 - 1 / requests)
        return Forecast(
            requests=requests,
            gains=gains,
            doubt=1 / (self._recent(rows).sum() / requests + 1 / tuning.REQUEST_MEMORY_STEPS),
            overruns_per_token=self._overruns / max(self._tokens, tuning.COST_MEMORY_STEPS),
        )

    def count_step(self, *, tokens: int, overruns: int) -> None:
        self._step += 1
        kept = (1 - 1 / tuning.COST_MEMORY_STEPS) ** tokens
        self._tokens, self._overruns = kept * self._tokens + tokens, kept * self._overruns + overruns

    def learn(self, ids: Sequence[Hashable], survivals: Floats) -> None:
        """`survivals` is [requests, block_size], from one step."""
        blocks = self._as_rows(survivals)
        self._traffic_rounds = self._traffic_rounds * (1 - 1 / tuning.TRAFFIC_MEMORY_ROUNDS) ** len(ids) + len(ids)
        self._means[_TRAFFIC] += (blocks.mean(axis=0) - self._means[_TRAFFIC]) * (len(ids) / self._traffic_rounds)
        if not (rows := self._rows_of(ids)).all():
            self._admit([ids[at] for at in np.flatnonzero(rows == _TRAFFIC)])
            rows = self._rows_of(ids)
        weights, means = self._recent(rows) + 1, self._means.take(rows, axis=0)
        self._means[rows] = means + (blocks - means) / weights[:, None]
        self._weights[rows], self._seen_at[rows] = weights, self._step

    def _rows_of(self, ids: Sequence[Hashable]) -> NDArray[np.intp]:
        return np.fromiter(map(self._rows.get, ids, repeat(_TRAFFIC)), np.intp, len(ids))

    def _recent(self, rows: NDArray[np.intp]) -> Floats:
        return self._weights[rows] * np.exp((self._seen_at[rows] - self._step) / tuning.REQUEST_MEMORY_STEPS)

    def _as_rows(self, survivals: Floats) -> Floats:
        count, bins = len(survivals), tuning.SURVIVAL_BINS
        places = np.minimum(((1 - survivals) * bins).astype(np.intp), bins - 1) + bins * np.arange(count)[:, None]
        sums = (np.bincount(places.ravel(), weights, count * bins) for weights in (None, survivals.ravel()))
        return np.hstack([survivals, *(each.reshape(count, bins) for each in sums)])

    def _admit(self, ids: Sequence[Hashable]) -> None:
        """No one says when a request has ended. So a full table drops those whose rounds no longer count."""
        if len(self._rows) + len(ids) >= len(self._means):
            stale = self._recent(np.arange(len(self._means))) < 1 / tuning.REQUEST_MEMORY_STEPS
            kept = {request: row for request, row in self._rows.items() if not stale[row]}
            rows = [_TRAFFIC, *kept.values(), *repeat(_TRAFFIC, len(kept) + 2 * len(ids))]
            self._means, self._weights, self._seen_at = self._means[rows], self._weights[rows], self._seen_at[rows]
            self._rows = {request: row for row, request in enumerate(kept, 1)}
        for request in ids:
            self._rows[request] = row = len(self._rows) + 1
            self._means[row] = self._means[_TRAFFIC]
            self._weights[row], self._seen_at[row] = tuning.PRIOR_ROUNDS, self._step
