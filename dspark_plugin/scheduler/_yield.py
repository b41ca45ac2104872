"""Yield: what each request's drafts will be worth, judged from rounds that are already verified."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from dspark_plugin.scheduler import _tuning as tuning
from dspark_plugin.scheduler._allocation import survival
from dspark_plugin.scheduler.confidence import Trace

Floats = NDArray[np.float64]

# The first rows are priors, which stand in for a request that has no row of its own: that of all traffic, and then one
# for each length of context, by its octave.
_TRAFFIC = 0
_PRIORS = np.iinfo(np.int32).bits
_SHIFT = -1  # the column


@dataclass(frozen=True, kw_only=True, slots=True)
class Forecast:
    requests: int
    gains: Floats
    """[requests * block_size + 1]: the drafts that each budget is expected to have accepted."""
    doubt: float
    """One over the recent rounds that a request's forecast rests on."""
    overruns_per_token: float
    """An engine that plans ahead spends a step on each request that has just ended."""
    bins: Floats
    """[requests, 2, bins]: the count and the sum of a block's survivals in each bin, best first."""
    rounds: Floats
    """[requests]: the recent rounds that those rest on."""

    def surplus(self, price: float) -> Floats:
        """[requests]: the tokens that a block gains, if each verified slot costs `price` of one."""
        return np.maximum(self.bins[:, 1] - price * self.bins[:, 0], 0).sum(axis=1)

    def at(self, blocks: NDArray[np.integer] | int, budgets: NDArray[np.integer]) -> Floats:
        """The gains of another number of requests like these."""
        scale = np.maximum(blocks, 1) / self.requests
        return scale * np.interp(budgets / scale, np.arange(len(self.gains)), self.gains)


class Yields:
    """A row for each request: the mean of its recent blocks, which starts as that of traffic with as long a context.

    A block is its survival at each position, and then the count and the sum of those survivals in each bin, best first.
    A row ends in the request's shift: the log-odds that its own labels add to the calibrated confidences.
    """

    def __init__(self, block_size: int, *, ragged: bool) -> None:
        self._block_size, self._ragged = block_size, ragged
        self._rows: dict[Hashable, int] = {}
        # Until a block is seen, all drafts survive.
        self._means = self._as_rows(np.ones((_PRIORS, block_size)), np.zeros(_PRIORS))
        self._weights, self._seen_at = np.zeros((2, _PRIORS))
        self._precisions, self._prior_rounds = np.zeros((2, _PRIORS))
        self._step = 0
        self._overruns = self._tokens = 0.0
        # The sums of a regression: of each block's gain on its request's mean so far, both less that of all traffic.
        self._lasted = self._differed = 1.0

    def forecast(
        self, ids: Sequence[Hashable], contexts: Sequence[int], only: NDArray[np.bool_] | None = None
    ) -> Forecast:
        """Requests are told apart only as far as their differences have lasted. The rest of those is luck."""
        rows = self._rows_of(ids, contexts)
        means = self._means.take(rows, axis=0)
        if len(rows) > 1 and (lasting := max(self._lasted, 0) / self._differed) < 1:
            means += (1 - lasting) * (means.sum(axis=0) / len(rows) - means)
        if only is not None:
            rows, means = rows[only], means[only]
        requests, rounds = len(rows), self._recent(rows)
        survivals, bins = means[:, : self._block_size], means[:, self._block_size : _SHIFT].reshape(requests, 2, -1)
        admitted = np.sort(survivals, axis=None)[::-1] if self._ragged else survivals.mean(axis=0).repeat(requests)
        gains = np.zeros(len(admitted) + 1)
        admitted.cumsum(out=gains[1:])
        if self._ragged and requests > 1:
            # A large batch also moves its budget to whichever requests have a good round. A lone request cannot,
            # and what a batch lacks of that gain falls as one over its size.
            pooled = np.zeros((2, tuning.SURVIVAL_BINS + 1))
            bins.sum(axis=0).cumsum(axis=1, out=pooled[:, 1:])
            gains += (np.interp(np.arange(len(gains)), pooled[0], pooled[1]) - gains) * (1 - 1 / requests)
        return Forecast(
            requests=requests,
            gains=gains,
            doubt=1 / (rounds.sum() / requests + 1 / tuning.REQUEST_MEMORY_STEPS),
            overruns_per_token=self._overruns / max(self._tokens, tuning.COST_MEMORY_STEPS),
            bins=bins,
            rounds=rounds,
        )

    def shifts(self, ids: Sequence[Hashable], contexts: Sequence[int]) -> Floats:
        return self._means[self._rows_of(ids, contexts), _SHIFT]

    def count_step(self, *, tokens: int, overruns: int) -> None:
        self._step += 1
        kept = (1 - 1 / tuning.COST_MEMORY_STEPS) ** tokens
        self._tokens, self._overruns = kept * self._tokens + tokens, kept * self._overruns + overruns

    def learn(
        self, ids: Sequence[Hashable], contexts: Sequence[int], confidences: Floats, labels: Trace | None
    ) -> None:
        """`confidences` is [requests, block_size], from one step and before any shift. Shifts follow the `labels`."""
        if new := [at for at, request in enumerate(ids) if request not in self._rows]:
            self._admit([ids[at] for at in new], [contexts[at] for at in new])
        rows = self._rows_of(ids, contexts)
        shifts = self._means[rows, _SHIFT]
        if labels is not None:
            shifts = self._learned_shifts(rows, confidences, labels)
        blocks, octaves = self._as_rows(survival(_shifted(confidences, shifts)), shifts), _octaves(contexts)
        self._learn_lasting(rows, blocks)
        self._learn_prior(_TRAFFIC, blocks)
        for octave in {*octaves.tolist()}:
            self._learn_prior(octave, blocks[octaves == octave])
        if new:
            self._means[rows[new]] = self._means[octaves[new]]
        weights, means = self._recent(rows) + 1, self._means.take(rows, axis=0)
        self._means[rows] = means + (blocks - means) / weights[:, None]
        self._means[rows, _SHIFT], self._weights[rows], self._seen_at[rows] = shifts, weights, self._step

    def _learn_lasting(self, rows: NDArray[np.intp], blocks: Floats) -> None:
        gains = self._means[:, : self._block_size]
        usual = gains[_TRAFFIC].sum()
        before, now = gains[rows].sum(axis=1) - usual, blocks[:, : self._block_size].sum(axis=1) - usual
        kept = (1 - 1 / tuning.TRAFFIC_MEMORY_ROUNDS) ** len(rows)
        self._lasted = kept * self._lasted + (1 - kept) + float(before @ now)
        self._differed = kept * self._differed + (1 - kept) + float(before @ before)

    def _learn_prior(self, row: int, blocks: Floats) -> None:
        if not (rounds := self._prior_rounds[row]) and row != _TRAFFIC:
            self._means[row], rounds = self._means[_TRAFFIC], tuning.PRIOR_ROUNDS
        self._prior_rounds[row] = rounds = rounds * (1 - 1 / tuning.TRAFFIC_MEMORY_ROUNDS) ** len(blocks) + len(blocks)
        self._means[row] += (blocks.sum(axis=0) - len(blocks) * self._means[row]) / rounds

    def _learned_shifts(self, rows: NDArray[np.intp], confidences: Floats, labels: Trace) -> Floats:
        """One Newton step, from a shift that has faded with the labels that it rests on.

        A slot has a label only if it was verified and all before it were accepted.
        """
        kept, prior = (
            np.exp((self._seen_at[rows] - self._step) / tuning.REQUEST_MEMORY_STEPS),
            tuning.PRIOR_SHIFT_LABELS,
        )
        told = kept * self._precisions[rows]
        shifts = self._means[rows, _SHIFT] * (told + kept * prior) / (told + prior)
        labelled = np.arange(self._block_size) < np.minimum(labels.verify_lens, labels.accepted + 1)[:, None]
        chances = _shifted(confidences, shifts) * labelled
        self._precisions[rows] = told = told + (chances * (1 - chances)).sum(axis=1)
        return shifts + np.clip((labels.accepted - chances.sum(axis=1)) / (told + prior), -1, 1)

    def _rows_of(self, ids: Sequence[Hashable], contexts: Sequence[int]) -> NDArray[np.intp]:
        rows = np.fromiter(map(self._rows.get, ids, repeat(_TRAFFIC)), np.intp, len(ids))
        if not rows.all():
            unknown = np.flatnonzero(rows == _TRAFFIC)
            octaves = _octaves([contexts[at] for at in unknown])
            rows[unknown] = np.where(self._prior_rounds[octaves], octaves, _TRAFFIC)
        return rows

    def _recent(self, rows: NDArray[np.intp]) -> Floats:
        return self._weights[rows] * np.exp((self._seen_at[rows] - self._step) / tuning.REQUEST_MEMORY_STEPS)

    def _as_rows(self, survivals: Floats, shifts: Floats) -> Floats:
        count, bins = len(survivals), tuning.SURVIVAL_BINS
        places = np.minimum(((1 - survivals) * bins).astype(np.intp), bins - 1) + bins * np.arange(count)[:, None]
        sums = (np.bincount(places.ravel(), weights, count * bins) for weights in (None, survivals.ravel()))
        return np.hstack([survivals, *(each.reshape(count, bins) for each in sums), shifts[:, None]])

    def _admit(self, ids: Sequence[Hashable], contexts: Sequence[int]) -> None:
        """No one says when a request has ended. So a full table drops those whose rounds no longer count."""
        if _PRIORS + len(self._rows) + len(ids) > len(self._means):
            stale = self._recent(np.arange(len(self._means))) < 1 / tuning.REQUEST_MEMORY_STEPS
            kept = {request: row for request, row in self._rows.items() if not stale[row]}
            order = [*range(_PRIORS), *kept.values(), *repeat(_TRAFFIC, len(kept) + 2 * len(ids))]
            self._means, self._weights, self._seen_at = self._means[order], self._weights[order], self._seen_at[order]
            self._precisions = self._precisions[order]
            self._rows = {request: row for row, request in enumerate(kept, _PRIORS)}
        rows = _PRIORS + len(self._rows) + np.arange(len(ids))
        self._means[rows] = self._means[self._rows_of(ids, contexts)]
        self._weights[rows], self._seen_at[rows], self._precisions[rows] = tuning.PRIOR_ROUNDS, self._step, 0
        self._rows.update(zip(ids, rows.tolist(), strict=True))


def _octaves(contexts: Sequence[int]) -> NDArray[np.intp]:
    return np.frexp(np.add(contexts, 1))[1].astype(np.intp)


def _shifted(confidences: Floats, shifts: Floats) -> Floats:
    odds = confidences * np.exp(np.clip(shifts, -tuning.LOGIT_LIMIT, tuning.LOGIT_LIMIT))[:, None]
    return odds / (odds + 1 - confidences)
