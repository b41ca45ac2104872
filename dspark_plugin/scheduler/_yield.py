"""Yield: what each request's drafts from one source will be worth, judged from rounds that are already verified."""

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
_PRIORS = np.iinfo(np.int32).bits
_SHIFT = -1  # the column


class Yields:
    """A row for each request: the mean of its recent blocks, which starts as that of traffic with as long a context.

    A row ends in the request's shift: the log-odds that its own labels add to the calibrated confidences.
    """

    def __init__(self, first_block: Floats) -> None:
        self._slots = len(first_block)
        self._rows: dict[Hashable, int] = {}
        self._means = np.tile(np.append(as_blocks(first_block[None]), 0), (_PRIORS, 1))
        self._weights, self._seen_at = np.zeros((2, _PRIORS))
        self._precisions, self._prior_rounds = np.zeros((2, _PRIORS))
        self._step, self._new = 0, list[int]()
        # The sums of a regression: of each block's gain on its request's mean so far, both less that of all traffic.
        self._lasted = self._differed = 1.0

    def expect(self, ids: Sequence[Hashable], contexts: Sequence[int]) -> tuple[Floats, Floats]:
        """Each request's mean block, and the recent rounds that it rests on.

        Requests are told apart only as far as their differences have lasted. The rest of those is luck.
        """
        rows = self._rows_of(ids, contexts)
        means = self._means.take(rows, axis=0)
        if len(rows) > 1 and (lasting := max(self._lasted, 0) / self._differed) < 1:
            means += (1 - lasting) * (means.sum(axis=0) / len(rows) - means)
        return means[:, :_SHIFT], self._recent(rows)

    def shifts(self, ids: Sequence[Hashable], contexts: Sequence[int]) -> Floats:
        return self._means[self._rows_of(ids, contexts), _SHIFT]

    def count_step(self) -> None:
        self._step += 1

    def shifted(
        self, ids: Sequence[Hashable], contexts: Sequence[int], confidences: Floats, labels: Trace | None
    ) -> Floats:
        """One step's confidences with each request's shift, which follows the `labels`. `add` must come next."""
        self._new = [at for at, request in enumerate(ids) if request not in self._rows]
        if self._new:
            self._admit([ids[at] for at in self._new], [contexts[at] for at in self._new])
        rows = self._rows_of(ids, contexts)
        if labels is not None:
            self._means[rows, _SHIFT] = self._learned_shifts(rows, confidences, labels)
        return _shifted(confidences, self._means[rows, _SHIFT])

    def add(self, ids: Sequence[Hashable], contexts: Sequence[int], blocks: Floats) -> None:
        rows, octaves = self._rows_of(ids, contexts), _octaves(contexts)
        blocks = np.column_stack([blocks, shifts := self._means[rows, _SHIFT]])
        self._learn_lasting(rows, blocks)
        self._learn_prior(_TRAFFIC, blocks)
        for octave in {*octaves.tolist()}:
            self._learn_prior(octave, blocks[octaves == octave])
        if self._new:
            self._means[rows[self._new]] = self._means[octaves[self._new]]
        weights, means = self._recent(rows) + 1, self._means.take(rows, axis=0)
        self._means[rows] = means + (blocks - means) / weights[:, None]
        self._means[rows, _SHIFT], self._weights[rows], self._seen_at[rows] = shifts, weights, self._step

    def _learn_lasting(self, rows: NDArray[np.intp], blocks: Floats) -> None:
        gains = self._means[:, : self._slots]
        usual = gains[_TRAFFIC].sum()
        before, now = gains[rows].sum(axis=1) - usual, blocks[:, : self._slots].sum(axis=1) - usual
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
        labelled = np.arange(confidences.shape[1]) < np.minimum(labels.verify_lens, labels.accepted + 1)[:, None]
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
