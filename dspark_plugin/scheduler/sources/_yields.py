"""What each request's drafts from one source will be worth, judged from rounds that are already verified."""

from collections.abc import Hashable, Sequence
from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from dspark_plugin.scheduler import _tuning as tuning
from dspark_plugin.scheduler._forecast import Floats, as_blocks
from dspark_plugin.scheduler.confidence import Trace

# The first rows are priors, which stand in for a request that has no row of its own: that of all traffic, and then one
# for each length of context, by its octave.
_TRAFFIC = 0
_PRIORS = 32
_KEPT = 1 - 1 / tuning.TRAFFIC_MEMORY_ROUNDS

Indices = NDArray[np.intp]


class Yields:
    """A row for each request: the mean of its recent blocks, which starts as that of traffic with as long a context.

    Where a request may be in several states, a row has a mean for each. It also has the request's shift: the log-odds
    that its own labels add to the calibrated confidences.
    """

    def __init__(self, first_block: Floats, states: int = 1) -> None:
        self._slots, self._in_state = len(first_block), np.eye(states)
        self._rows: dict[Hashable, int] = {}
        self._means = np.tile(as_blocks(first_block[None]), (_PRIORS, states, 1))
        self._weights, self._prior_rounds = np.zeros((2, _PRIORS, states))
        self._shifts, self._precisions = np.zeros((2, _PRIORS))
        self._seen_at = np.zeros(_PRIORS)
        self.step = 0
        """The number of steps so far. Its owner counts them."""
        self._new: list[int] = []
        """Between `shifted` and `add`: for each request that has just got its row, one of its rounds."""
        # Each block's gain is regressed on its request's mean so far, both less the mean of all traffic. The slope is
        # the share of a difference between requests that lasts.
        self._covariance = self._variance = 1.0

    def expect(self, ids: Sequence[Hashable], contexts: Sequence[int], states: Indices | int = 0) -> Floats:
        """Each request's mean block, moved towards the batch's mean by the share of a difference that is only luck.

        A lone request is moved towards the mean of all traffic.
        """
        means = self._means[self._rows_of(ids, contexts), states]
        if (lasting := max(self._covariance, 0) / self._variance) < 1:
            usual = means.sum(axis=0) / len(means) if len(means) > 1 else self._means[_TRAFFIC, states]
            means += (1 - lasting) * (usual - means)
        return means

    def rounds(self, ids: Sequence[Hashable], contexts: Sequence[int], states: list[int] | int = 0) -> Floats:
        """The recent rounds that each request's mean rests on."""
        rows = self._rows_of(ids, contexts)
        return self._weights[rows, states] * self._faded(rows)

    def shifts(self, ids: Sequence[Hashable], contexts: Sequence[int]) -> Floats:
        return self._shifts[self._rows_of(ids, contexts)]

    def shifted(
        self, ids: Sequence[Hashable], contexts: Sequence[int], confidences: Floats, labels: Trace | None
    ) -> Floats:
        """Confidences with each request's shift, which follows the `labels`. `add` must come next.

        In both, a request may have several rounds.
        """
        self._new = [*{request: at for at, request in enumerate(ids) if request not in self._rows}.values()]
        if self._new:
            self._admit([ids[at] for at in self._new], [contexts[at] for at in self._new])
        rows = self._rows_of(ids, contexts)
        if labels is not None:
            self._shifts[rows] = self._learned_shifts(rows, confidences, labels)
        return _shifted(confidences, self._shifts[rows])

    def add(
        self,
        ids: Sequence[Hashable],
        contexts: Sequence[int],
        blocks: Floats,
        states: Indices | int = 0,
        weight: Floats | float = 1.0,
    ) -> None:
        """Each block counts for `weight` rounds of its request.

        In the traffic's means it also stands for the rounds that its request skipped. Otherwise resting requests would
        hardly count there, and every new request would be expected to be like those that draft well.
        """
        rows, octaves = self._rows_of(ids, contexts), _octaves(contexts)
        states, shifts = states + 0 * rows, self._shifts[rows]
        own = self._in_state[states] * np.reshape(weight, (-1, 1))
        unseen = (self.step - self._seen_at[rows]) / np.bincount(rows)[rows]
        stands_for = own * unseen.clip(1, tuning.MAX_ROUNDS_STOOD_FOR)[:, None]
        self._learn_lasting(self._means[rows, states], blocks)
        self._learn_prior(_TRAFFIC, stands_for, blocks, shifts)
        for octave in {*octaves.tolist()}:
            self._learn_prior(octave, stands_for * (octaves == octave)[:, None], blocks, shifts)
        if self._new:
            self._means[rows[self._new]] = self._means[octaves[self._new]]
        self._weights[rows], self._seen_at[rows] = self._recent(rows), self.step
        _add_rows(self._weights, rows, own)
        moves = (weight / self._weights[rows, states])[:, None] * (blocks - self._means[rows, states])
        _add_rows(self._means, rows * len(self._in_state) + states, moves)

    def _learn_lasting(self, means: Floats, blocks: Floats) -> None:
        gains, rounds = self._means[_TRAFFIC, :, : self._slots].sum(axis=1), self._prior_rounds[_TRAFFIC]
        usual = gains @ rounds / total if (total := rounds.sum()) else gains[0]
        before = means[:, : self._slots].sum(axis=1) - usual
        now = blocks[:, : self._slots].sum(axis=1) - usual
        kept = _KEPT ** len(blocks)
        self._covariance = kept * self._covariance + (1 - kept) + float(before @ now)
        self._variance = kept * self._variance + (1 - kept) + float(before @ before)

    def _learn_prior(self, row: int, weights: Floats, blocks: Floats, shifts: Floats) -> None:
        """`weights` are [blocks, states]."""
        means, rounds, counts = self._means[row], self._prior_rounds[row], weights.sum(axis=0)
        if row != _TRAFFIC and not rounds[0]:
            means[:], self._shifts[row], rounds[:] = self._means[_TRAFFIC], self._shifts[_TRAFFIC], tuning.PRIOR_ROUNDS
        rounds[:] = rounds * _KEPT**counts + counts
        means += (weights.T @ blocks - counts[:, None] * means) / np.where(rounds, rounds, 1)[:, None]
        self._shifts[row] += ((shifts - self._shifts[row]) @ weights).sum() / rounds.sum()

    def _learned_shifts(self, rows: Indices, confidences: Floats, labels: Trace) -> Floats:
        """One Newton step, from a shift that has faded with the labels that it rests on.

        A slot has a label only if it was verified and all before it were accepted.
        """
        kept, prior = self._faded(rows), tuning.PRIOR_SHIFT_LABELS
        precision = kept * self._precisions[rows]
        shifts = self._shifts[rows] * (precision + kept * prior) / (precision + prior)
        labelled = np.arange(confidences.shape[1]) < np.minimum(labels.verify_lens, labels.accepted + 1)[:, None]
        chances = _shifted(confidences, shifts) * labelled
        self._precisions[rows] = precision = precision + np.bincount(rows, (chances * (1 - chances)).sum(axis=1))[rows]
        return shifts + (np.bincount(rows, labels.accepted - chances.sum(axis=1))[rows] / (precision + prior)).clip(
            -1, 1
        )

    def _rows_of(self, ids: Sequence[Hashable], contexts: Sequence[int]) -> Indices:
        rows = np.fromiter(map(self._rows.get, ids, repeat(_TRAFFIC)), np.intp, len(ids))
        if not rows.all():
            unknown = np.flatnonzero(rows == _TRAFFIC)
            octaves = _octaves([contexts[at] for at in unknown])
            rows[unknown] = np.where(self._prior_rounds[octaves, 0], octaves, _TRAFFIC)
        return rows

    def _faded(self, rows: Indices) -> Floats:
        return np.exp((self._seen_at[rows] - self.step) / tuning.REQUEST_MEMORY_STEPS)

    def _recent(self, rows: Indices) -> Floats:
        return self._weights[rows] * self._faded(rows)[:, None]

    def _admit(self, ids: Sequence[Hashable], contexts: Sequence[int]) -> None:
        """Give new requests rows. A full table first drops those whose rounds have faded, which have mostly ended."""
        if _PRIORS + len(self._rows) + len(ids) > len(self._means):
            stale = self._recent(np.arange(len(self._means))).max(axis=1) < tuning.FORGOTTEN_BELOW_ROUNDS
            kept = {request: row for request, row in self._rows.items() if not stale[row]}
            order = [*range(_PRIORS), *kept.values(), *repeat(_TRAFFIC, len(kept) + 2 * len(ids))]
            self._means, self._weights, self._seen_at = self._means[order], self._weights[order], self._seen_at[order]
            self._shifts, self._precisions = self._shifts[order], self._precisions[order]
            self._rows = {request: row for row, request in enumerate(kept, _PRIORS)}
        rows, priors = _PRIORS + len(self._rows) + np.arange(len(ids)), self._rows_of(ids, contexts)
        self._means[rows], self._shifts[rows] = self._means[priors], self._shifts[priors]
        self._weights[rows], self._seen_at[rows], self._precisions[rows] = tuning.PRIOR_ROUNDS, self.step, 0
        self._rows.update(zip(ids, rows.tolist(), strict=True))


def _add_rows(table: Floats, rows: Indices, values: Floats) -> None:
    """A row may come more than once. NumPy is quick at that only in one dimension."""
    width = values.shape[1]
    np.add.at(table.reshape(-1), (width * rows[:, None] + np.arange(width)).ravel(), values.ravel())


def _octaves(contexts: Sequence[int]) -> Indices:
    return np.frexp(np.add(contexts, 1))[1].astype(np.intp)


def _shifted(confidences: Floats, shifts: Floats) -> Floats:
    odds = confidences * np.exp(shifts.clip(-tuning.LOGIT_LIMIT, tuning.LOGIT_LIMIT))[:, None]
    return odds / (odds + 1 - confidences)
