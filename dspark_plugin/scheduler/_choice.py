"""Choice: which plan gives the most tokens a second. All of it is a pure function of a cost model and a forecast."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from dspark_plugin.scheduler import _tuning as tuning
from dspark_plugin.scheduler._forecast import Floats, Forecast, surplus
from dspark_plugin.scheduler._sources import Expected
from dspark_plugin.scheduler._step import StepShape
from dspark_plugin.scheduler.cost import CostModel


@dataclass(frozen=True, kw_only=True)
class Freedom:
    """The steps that an engine can take."""

    ragged: bool
    """If not, every request of a step verifies the same number of drafts."""
    lengths: Sequence[int] = ()
    """Where only some of those numbers have graphs, those, in order."""
    may_skip: bool = False
    """It can leave the draft pass out."""
    may_rest: bool = False
    """It can leave single requests out of that pass."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Choices:
    """Every budget that a step could have, from none to all. Where the engine may skip, the first is a plain step."""

    shape: StepShape
    budgets: NDArray[np.int64]
    trims: NDArray[np.bool_]
    tokens: Floats
    seconds: Floats
    best: int

    @property
    def best_with_drafts(self) -> int:
        return self.best or 1 + int((self.tokens[1:] / self.seconds[1:]).argmax())

    def are_for(self, shape: StepShape) -> bool:
        sizes = attrgetter("requests", "max_drafts", "prefill_tokens", "undrafted")
        return sizes(shape) == sizes(self.shape)

    def per_block(self, choice: int) -> float:
        return float(self.budgets[choice] / max(self.shape.blocks, 1))

    @property
    def rate(self) -> float:
        return float(self.tokens[self.best] / self.seconds[self.best])


def weigh(shape: StepShape, forecast: Forecast, cost: CostModel, freedom: Freedom) -> Choices:
    """Every budget is priced, so a step in the cost curve cannot stall the search."""
    budgets, whole = _budgets(shape, freedom), min(shape.blocks * forecast.block_size, shape.max_drafts)
    if whole < shape.max_drafts:  # copies may fill the graphs, but take no step past their end
        budgets = budgets[(budgets <= whole) | np.logical_not(cost.as_run(shape.anchors + budgets, shape.requests)[1])]
    # Blocks in flight may be longer than the forecast, as after copying is turned off. Their last slots gain nothing.
    same_batch = shape.blocks == forecast.requests
    gains = forecast.gains.take(budgets, mode="clip") if same_batch else forecast.at(shape.blocks, budgets)
    # Blocks that reach no further than the drafter's are whole at that budget.
    gains[budgets == shape.blocks * forecast.block_size] = shape.blocks * forecast.block_gain
    trims = ((budgets != whole) & (budgets != shape.max_drafts) | (shape.blocks < shape.anchors)) & freedom.ragged
    trims[0] &= not freedom.may_skip
    tokens = (shape.anchors + gains) / (1 + forecast.overruns_per_token * (1 + gains / shape.anchors))

    def priced(other_tokens: int) -> Floats:
        drafts = (shape.blocks - shape.undrafted) / shape.anchors
        size = {"requests": shape.requests, "context_tokens": shape.context_tokens}
        seconds = cost.seconds(tokens=other_tokens + budgets, drafts=drafts, trims=trims, sampled=shape.sampled, **size)
        if freedom.may_skip:
            seconds[0] -= cost.draft_seconds(sampled=shape.sampled, **{name: drafts * n for name, n in size.items()})
        return seconds

    seconds = priced(shape.anchors)
    best = int((rates := tokens / seconds).argmax())
    if shape.prefill_tokens:
        # A prefill takes its time whatever the budget, and in the ratio it would make every draft look cheap.
        # So the time that drafts add to this step is charged at what decoding alone would earn in it.
        earned = tokens - rates[best] * priced(others := shape.anchors + shape.prefill_tokens)
        # Such steps are not timed, so a price that is too low for their size would never be put right. And a larger
        # step makes no token cheaper. So they verify more than decoding would only to fill their padding.
        padded = cost.padded(others + budgets, shape.requests)
        best = int(np.where(padded <= padded[best], earned, -np.inf).argmax())
    return Choices(shape=shape, budgets=budgets, trims=trims, tokens=tokens, seconds=seconds, best=best)


def not_worth_drafting(expected: Expected, forecast: Forecast, cost: CostModel, choices: Choices) -> NDArray[np.bool_]:
    """[requests]: those to whose blocks the drafter adds less than their share of its pass costs.

    A request's rounds fade while it rests. It drafts again once they are too few to be sure of that, which is just so
    often that its trials lose their share of the time.
    """
    shape, best = choices.shape, choices.best_with_drafts
    # At a bend in the cost curve the last slot is dear, but only until a few requests have left.
    mean_price = choices.rate * (choices.seconds[best] - choices.seconds[1]) / max(best - 1, 1)
    price = min(forecast.price(best), max(mean_price, 0))
    share = choices.rate * cost.draft_seconds(**shape.load._asdict())
    added = surplus(expected.drafting, price) - (0 if expected.resting is None else surplus(expected.resting, price))
    lost = (share - added * shape.requests) / choices.tokens[choices.best]  # of a request's part of a step
    return lost * expected.rounds > tuning.TRIAL_SHARE * tuning.REQUEST_MEMORY_STEPS


def _budgets(shape: StepShape, freedom: Freedom) -> NDArray[np.int64]:
    if freedom.ragged or not shape.blocks:
        return np.arange(shape.max_drafts + 1)
    shorter = np.array(freedom.lengths or range(shape.max_drafts // shape.blocks + 1)) * shape.blocks
    return np.append(shorter[shorter < shape.max_drafts], shape.max_drafts)


def largest_batch(floor: float, most: int, shape: StepShape, forecast: Forecast, cost: CostModel, skip: bool) -> int:
    """The most requests like those of `shape` that can each have `floor` tokens a second, and at least one.

    At any one batch size, the budget that is best for all is best for each. So only the size trades one for the other.
    """
    requests, lengths = np.arange(1, most + 1)[:, None], np.arange(shape.max_drafts // shape.blocks + 1)
    seconds = cost.seconds(
        requests=requests,
        tokens=requests * (1 + lengths),
        context_tokens=requests * (shape.context_tokens / shape.requests),
        drafts=lengths >= skip,
        sampled=shape.sampled,
    )
    speeds = ((1 + forecast.at(1, lengths)) / seconds).max(axis=1)
    return max(int(np.count_nonzero(speeds >= floor)), 1)
