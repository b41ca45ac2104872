"""Learning from the rounds of a few steps at once."""

from collections.abc import Hashable, Sequence
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from dspark_plugin.scheduler._allocation import survival, within
from dspark_plugin.scheduler._forecast import Floats, as_blocks
from dspark_plugin.scheduler._outcome import Outcome
from dspark_plugin.scheduler.confidence import DRAFTER, choose_sources, lookup_logits
from dspark_plugin.scheduler.sources._depths import Depths
from dspark_plugin.scheduler.sources._source import DrafterSource, LookupSource
from dspark_plugin.scheduler.sources._waiting import Waiting


class Lesson:
    """The rounds of a few steps. It teaches the sources in their order, and keeps the best block of those so far."""

    def __init__(self, waiting: Waiting, slots: int, slot_price: float, *, calibrates: bool) -> None:
        self._outcome, self._steps = Outcome.join(waiting.outcomes), len(waiting.outcomes)
        self._runs = {name: np.array(runs) for name, runs in waiting.runs.items()}
        self._contexts, self._slot_price, self._calibrates = self._outcome.each_context, slot_price, calibrates
        self._nothing = np.zeros((len(self._contexts), slots))
        self._drafts, self._drafted = self._nothing, np.zeros(len(self._contexts), bool)
        self._confidences: dict[int, Floats] = {}
        """By the number of each lookup that has been taught: [rounds, slots]."""
        self._survivals = {DRAFTER: self._nothing}
        """The same for their survivals. A slot past the end of a proposal or of the answer has none."""
        self._joined: dict[int, tuple[NDArray[np.bool_], Floats]] = {}
        """By the number of a lookup: the rounds in which it took over from the drafter, and those blocks' survivals."""
        self._of_lookups = self._nothing
        """The survivals of each round's block, had only those lookups run."""

    def teach_lookup(self, number: int, lookup: LookupSource) -> None:
        outcome = self._outcome
        if (proposals := outcome.lookups.get(lookup.name)) is None or not (rows := proposals.searched).any():
            return
        requests, rounds = self._requests(rows), outcome.lookup_rounds(lookup.name, self._nothing.shape[1])
        confidences = self._confidences[number] = self._nothing.copy()
        confidences[rows] = lookup.judge(*requests, rounds, calibrates=self._calibrates, steps=self._steps)
        survivals = self._survivals[number] = within(
            within(survival(confidences), proposals.lengths), outcome.useful_slots
        )
        before, self._of_lookups = self._of_lookups, self._best(self._confidences) if number else survivals
        added = as_blocks(self._of_lookups[rows]) - (as_blocks(before[rows]) if number else 0)
        # Short steps meet one long copy again and again, where a step that verified it would meet it once. So a round
        # counts for the share of its proposal that the request really got through.
        weights = (1 + outcome.gained[rows]) / (1 + survivals[rows].sum(axis=1))
        lookup.yields.add(*requests, added, self._runs[lookup.name][rows], weights)

    def teach_drafter(self, drafter: DrafterSource, lookups: Sequence[LookupSource], depths: Depths | None) -> None:
        if (rounds := self._outcome.drafter_rounds()) is None:
            return
        rows = self._drafted = self._outcome.has_drafts
        requests, block_size = self._requests(rows), rounds.logits.shape[1]
        confidences = self._nothing.copy()
        confidences[rows, :block_size] = drafter.judge(
            *requests, rounds, calibrates=self._calibrates, steps=self._steps
        )
        if depths is not None:
            filled = self._outcome.drafter_slots
            filled = np.full(len(rounds), block_size) if filled is None else filled[rows]
            confidences[rows, :block_size] = depths.completed(confidences[rows, :block_size], filled)
        self._drafts = confidences[:, :block_size]
        self._survivals[DRAFTER] = within(survival(confidences), self._outcome.useful_slots)
        for number in self._confidences:
            self._join(number, lookups[number], confidences)
        together = self._best(self._confidences)
        if depths is not None:
            depths.add(together[rows], (together[:, 0] == self._survivals[DRAFTER][:, 0])[rows])
        added = as_blocks(together[rows]) - (as_blocks(self._of_lookups[rows]) if self._confidences else 0)
        for number, lookup in enumerate(lookups):
            if number in self._confidences:
                others = self._best({other: each for other, each in self._confidences.items() if other != number})
                lookup.compare(self._runs[lookup.name][rows], (self._surplus(together) - self._surplus(others))[rows])
            else:  # a forecast adds this lookup's mean block to the drafter's, whether or not the lookup runs
                added -= lookup.yields.expect(*requests, np.array(lookup.runs.now(requests[0])))
        drafter.yields.add(*requests, added)

    def _join(self, number: int, lookup: LookupSource, drafts: Floats) -> None:
        """`drafts` are the drafter's confidences. Yields are those of whole passes, so a short one's end is no join."""
        outcome, slots, block_size = self._outcome, drafts.shape[1], self._drafts.shape[1]
        proposals = outcome.lookups[lookup.name]
        at, matched = np.atleast_1d(proposals.joined_at, proposals.joined_match)
        rows = (at > 0) & (matched > 0) & ((at != outcome.drafter_slots) | (at == block_size))
        if not rows.any():
            return
        shifts = lookup.yields.shifts(outcome.ids, self._contexts.tolist())
        own = lookup.calibration.confidences(lookup_logits(matched, slots), outcome.each_kind, shifts)
        own_slots = np.arange(slots) - at[:, None]
        confidences = np.where(own_slots < 0, drafts, np.take_along_axis(own, own_slots, axis=1))
        survivals = within(within(survival(confidences), at + proposals.joined_lengths), outcome.useful_slots)
        self._joined[number] = rows, survivals

    def _best(self, lookups: dict[int, Floats]) -> Floats:
        """The survivals of each round's block, from those lookups and from the drafter once it has been taught."""
        best = self._survivals[DRAFTER]
        if lookups:
            chosen = choose_sources(self._drafts, self._drafted, lookups, self._slot_price)[:, None]
            for number in lookups.keys() & self._joined:
                rows, survivals = self._joined[number]
                best = np.where(rows[:, None], survivals, best)
            for number in lookups:
                best = np.where(chosen == number, self._survivals[number], best)
        return best

    def _surplus(self, survivals: Floats) -> Floats:
        return np.maximum(survivals - self._slot_price, 0).sum(axis=1)

    def _requests(self, rows: NDArray[np.bool_]) -> tuple[list[Hashable], list[int]]:
        """The ids and the contexts of those rounds."""
        return list(compress(self._outcome.ids, rows)), self._contexts[rows].tolist()
