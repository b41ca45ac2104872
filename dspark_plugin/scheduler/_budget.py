"""The production form: a global search for the budget, over gains that come from earlier rounds."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dspark_plugin.scheduler.cost._model import CostModel
from dspark_plugin.scheduler._forecast import Forecast
from dspark_plugin.scheduler._step import StepShape


def _choices(shape: StepShape, *, ragged: bool, lengths: Sequence[int]) -> NDArray[np.int64]:
    """Numbers of drafts: in all or, with one length for the batch, for each request."""
    if ragged or not shape.blocks:
        return np.arange(shape.max_drafts + 1)
    longest = math.ceil(shape.max_drafts / shape.blocks)
    return np.array([length for length in lengths or range(longest) if length < longest] + [longest])


class Search:
    """The tokens a second that each budget would give. All are tried, so a step in the cost cannot stall it."""

    def __init__(
        self, shape: StepShape, forecast: Forecast, cost: CostModel, *, ragged: bool, lengths: Sequence[int] = ()
    ) -> None:
        self.shape, self._cost = shape, cost
        self._choices = _choices(shape, ragged=ragged, lengths=lengths)
        self.budgets = self._choices if ragged else np.minimum(self._choices * shape.blocks, shape.max_drafts)
        self._trim_seconds = cost.ragged_seconds * ragged
        self._gains = forecast.gains(shape.blocks, self.budgets)
        self.seconds = self._seconds(shape.anchors)
        self.rates = (shape.anchors + self._gains) / self.seconds
        """Leaving any prefill aside."""
        self.best = int(self.rates.argmax())
        if shape.prefill_tokens:
            # A prefill takes its time whatever the budget. In the ratio it would make every draft look cheap, so
            # charge the time that drafts add to this step at what decoding alone would earn in it.
            with_prefill = self._seconds(shape.anchors + shape.prefill_tokens)
            self.best = int((self._gains - self.rates[self.best] * with_prefill).argmax())

    @property
    def best_share(self) -> float:
        """Of the drafts on offer, of which there must be some."""
        return float(self._choices[self.best] / self._choices[-1])

    def _seconds(self, other_tokens: int) -> NDArray[np.float64]:
        seconds = self._cost.seconds(
            requests=self.shape.requests, tokens=other_tokens + self.budgets, context_tokens=self.shape.context_tokens
        )
        seconds[:-1] += self._trim_seconds
        return seconds

    def best_between(self, fewest: float, most: float) -> int | None:
        """The best choice with a budget in this range, if there is one."""
        first, last = self.budgets.searchsorted(fewest), self.budgets.searchsorted(most, side="right")
        return int(first + self.rates[first:last].argmax()) if first < last else None

    def plain_seconds(self) -> float:
        """The same step with no draft pass."""
        shape = self.shape
        return float(
            self._cost.seconds(
                requests=shape.requests, tokens=shape.anchors, context_tokens=shape.context_tokens, drafts=False
            )
        )
