"""The steps that the controller may choose from at one load, the best of them, and the doubts about each."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dspark_plugin.scheduler._candidates import Candidate
from dspark_plugin.scheduler._forecast import Floats
from dspark_plugin.scheduler.cost import LiveCost

_PLAIN_ROW = 0


class Choice(NamedTuple):
    candidate: Candidate
    budget: int


class Menu:
    """A row for each choice: the plain step, every budget of the `full` candidate, and the best budget of each other.

    The full candidate is the one in which the drafter runs for every request, or with no drafter, every lookup.
    """

    def __init__(
        self,
        full: Candidate,
        plain: Candidate | None = None,
        others: Sequence[Candidate] = (),
        *,
        plain_error: float = 0.0,
        rules_out_drafter: bool = False,
    ) -> None:
        """`plain_error` is that of a plain step's measured time, as a share of it."""
        self.full, self.plain, self.others = full, plain, others
        self.plain_error, self.rules_out_drafter = plain_error, rules_out_drafter
        self.tokens, self.seconds = full.priced.tokens, full.priced.seconds
        self._full_rows = len(self.tokens)
        self._best_of_others = [other.priced.best_with_drafts for other in others]
        if plain is not None:
            # The plain step takes the row of budget 0, where a draft pass would be wasted. Its time is taken at the low
            # end of its error, so that the drafter runs only if it beats a plain step by more than that error.
            tokens, seconds = [plain.priced.tokens, self.tokens[1:]], [plain.priced.seconds, self.seconds[1:]]
            seconds[0] = seconds[0] / (1 + plain_error)
            for other, best in zip(others, self._best_of_others, strict=True):
                tokens.append(other.priced.tokens[best : best + 1])
                seconds.append(other.priced.seconds[best : best + 1])
            self.tokens, self.seconds = np.concatenate(tokens), np.concatenate(seconds)
        rates = self.tokens / self.seconds
        self.best_row = int(rates.argmax())
        self.drafter_would_pay = self.choice(self.best_row).candidate.drafts
        """Even if it is ruled out."""
        if rules_out_drafter:
            self.best_row = int(np.where(self._rows_with_drafter(), 0, rates).argmax())
        self.best = self.choice(self.best_row)

    def choice(self, row: int) -> Choice:
        if row >= self._full_rows:
            other = self.others[row - self._full_rows]
            return Choice(other, int(other.priced.budgets[self._best_of_others[row - self._full_rows]]))
        if row == _PLAIN_ROW and self.plain is not None:
            return Choice(self.plain, 0)
        return Choice(self.full, int(self.full.priced.budgets[row]))

    @property
    def budgets(self) -> NDArray[np.int64]:
        of_others = (other.priced.budgets[best] for other, best in zip(self.others, self._best_of_others, strict=True))
        return np.append(self.full.priced.budgets, np.fromiter(of_others, np.int64))

    @property
    def plain_row(self) -> int | None:
        return None if self.plain is None else _PLAIN_ROW

    @property
    def rows_that_label_all(self) -> slice:
        """Of the full candidate, those with a budget of at least one draft for each request."""
        return slice(int(self.full.priced.budgets.searchsorted(self.full.priced.shape.blocks)), self._full_rows)

    @property
    def tree_rows(self) -> list[int]:
        return [row for row, other in enumerate(self.others, self._full_rows) if other.tree]

    def tokens_if_drafts_gain_nothing(self) -> Floats:
        return np.where(self._rows_with_drafter(), self.tokens[_PLAIN_ROW], self.tokens)

    def _rows_with_drafter(self) -> NDArray[np.bool_]:
        return np.array([False, *[self.full.drafts] * (self._full_rows - 1), *(other.drafts for other in self.others)])

    def doubts_about_times(self, live_cost: LiveCost) -> Floats:
        """For each row, one over the number of such steps that have been timed at this load."""
        priced, doubts = self.full.priced, np.zeros(len(self.tokens))
        load, anchors = priced.shape.load, priced.shape.anchors
        doubts[: self._full_rows] = live_cost.doubts(
            load, anchors + priced.budgets, priced.trims, drafts=self.full.drafts
        )
        worth = live_cost.sample_worth
        plain_steps, steps_with_resting = (worth * steps for steps in live_cost.times_known(load))
        if self.plain is not None:
            doubts[_PLAIN_ROW] = 1 / max(plain_steps, 1)
        for row, (other, best) in enumerate(zip(self.others, self._best_of_others, strict=True), self._full_rows):
            if other.tree:
                doubts[row] = 1 / (1 + worth * live_cost.trees_known(load, other.tree.nodes))
            elif other.forecast.slot_share < 1:
                doubts[row] = 1 / (1 + worth * live_cost.short_passes_known(load, other.forecast.slot_share))
            elif other.drafts:
                doubts[row] = 1 / (1 + steps_with_resting)
            else:
                tokens, trims = anchors + other.priced.budgets[[best]], other.priced.trims[[best]]
                doubts[row] = live_cost.doubts(load, tokens, trims, drafts=False)[0]
        return doubts
