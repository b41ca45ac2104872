"""The tokens and the seconds of each budget. All of it is a pure function of a cost model and a forecast."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dspark_plugin.scheduler._abilities import Abilities, TreeSize
from dspark_plugin.scheduler._forecast import Floats, Forecast
from dspark_plugin.scheduler._step import StepShape
from dspark_plugin.scheduler.cost import CostModel


@dataclass(frozen=True, kw_only=True, slots=True)
class PricedBudgets:
    """Every budget that a step could have, in ascending order from 0. The arrays have an entry for each."""

    shape: StepShape
    budgets: NDArray[np.int64]
    trims: NDArray[np.bool_]
    """The step's requests would verify different numbers of drafts."""
    tokens: Floats
    seconds: Floats
    best: int
    """The index of the budget that gives the most tokens a second."""

    @property
    def best_with_drafts(self) -> int:
        """The same among the budgets over 0."""
        return self.best or 1 + int((self.tokens[1:] / self.seconds[1:]).argmax())


def price_budgets(
    shape: StepShape, forecast: Forecast, cost: CostModel, abilities: Abilities, *, lookup_seconds: float = 0.0
) -> PricedBudgets:
    """Every budget is priced, so a jump in the cost curve cannot stall the search for the best."""
    anchors, budgets = shape.anchors, _possible_budgets(shape, abilities)
    whole_blocks = min(shape.blocks * forecast.block_size, shape.max_drafts)
    if whole_blocks < shape.max_drafts:  # long copies may fill the graphs, but must not take a step past the largest
        is_eager = cost.as_run(anchors + budgets, shape.requests)[1]
        may_be_wide = np.logical_not(is_eager) & _fills_a_wide_graph(budgets, shape, abilities)
        budgets = budgets[(budgets <= whole_blocks) | may_be_wide]
    # Blocks in flight may be longer than the forecast, as after copying is turned off. Their last slots gain nothing.
    same_batch = shape.blocks == forecast.requests
    gains = forecast.gains.take(budgets, mode="clip") if same_batch else forecast.at(shape.blocks, budgets)
    # At this budget every request verifies just the drafter's number of slots, so none are ranked.
    gains[budgets == shape.blocks * forecast.block_size] = shape.blocks * forecast.block_gain
    is_uneven = (budgets != whole_blocks) & (budgets != shape.max_drafts) | (shape.blocks < anchors)
    trims = is_uneven & abilities.ragged
    tokens = forecast.less_overruns(anchors + gains, anchors)

    paid_drafts = np.maximum(budgets - shape.spare_tokens, 0) if shape.spare_tokens else budgets

    def seconds_beside(other_tokens: int) -> Floats:
        return (lookup_seconds + shape.seconds_between_steps) + cost.seconds(
            requests=shape.requests,
            tokens=other_tokens + paid_drafts,
            context_tokens=shape.context_tokens,
            drafts=(shape.blocks - shape.undrafted) / anchors,
            trims=trims,
            sampled=shape.sampled,
            slot_share=forecast.slot_share,
        )

    seconds = seconds_beside(anchors)
    rates = tokens / seconds
    best = int(rates.argmax())
    if shape.prefill_tokens:
        # A prefill takes its time whatever the budget, and in the ratio it would make every draft look cheap.
        # So the time that drafts add to this step is charged at the rate that decoding alone would earn.
        other_tokens = anchors + shape.prefill_tokens
        earned = tokens - rates[best] * seconds_beside(other_tokens)
        # Such a step may verify more than decoding alone would only to fill its padding. It is not timed, so a price
        # that is too low for its size would never be put right.
        padded = cost.padded(other_tokens + budgets, shape.requests)
        best = int(np.where(padded <= padded[best], earned, -np.inf).argmax())
    return PricedBudgets(shape=shape, budgets=budgets, trims=trims, tokens=tokens, seconds=seconds, best=best)


def price_plain_step(shape: StepShape, forecast: Forecast, cost: CostModel) -> PricedBudgets:
    """It has one budget, of 0, and no source runs in it."""
    anchors = np.array([shape.anchors])
    seconds = shape.seconds_between_steps + cost.seconds(
        requests=shape.requests, tokens=anchors, context_tokens=shape.context_tokens, drafts=0, sampled=shape.sampled
    )
    tokens = forecast.less_overruns(anchors, shape.anchors)
    return PricedBudgets(shape=shape, budgets=0 * anchors, trims=anchors < 0, tokens=tokens, seconds=seconds, best=0)


def price_trees(
    shape: StepShape, forecast: Forecast, cost: CostModel, size: TreeSize, *, surplus: float, lookup_seconds: float
) -> PricedBudgets:
    """A step with trees has one budget over 0. `surplus` is what a tree adds to a round of the forecast's chains."""
    anchors = shape.anchors
    tokens = forecast.less_overruns(
        anchors * (1 + np.array([0, forecast.gains[-1] / forecast.requests + surplus])), anchors
    )
    seconds = cost.seconds_as_run(anchors, shape.context_tokens, 1, False, size.tokens(anchors), False, shape.sampled)
    seconds = seconds + cost.tree_seconds + lookup_seconds + shape.seconds_between_steps
    budgets = np.array([0, anchors * size.nodes])
    return PricedBudgets(
        shape=shape, budgets=budgets, trims=budgets < 0, tokens=tokens, seconds=np.full(2, seconds), best=1
    )


def _possible_budgets(shape: StepShape, abilities: Abilities) -> NDArray[np.int64]:
    if abilities.ragged or not shape.blocks:
        return np.arange(shape.max_drafts + 1)
    budgets = np.array(abilities.lengths or range(shape.max_drafts // shape.blocks + 1)) * shape.blocks
    return np.append(budgets[budgets < shape.max_drafts], shape.max_drafts)


def _fills_a_wide_graph(budgets: NDArray[np.int64], shape: StepShape, abilities: Abilities) -> NDArray[np.bool_]:
    """Wide steps have few graphs, and the planner raises a budget to fill its graph. So no other budget ever runs."""
    buckets, tokens = abilities.wide_buckets, shape.anchors + budgets
    if not (abilities.ragged and buckets) or shape.prefill_tokens:
        return np.ones(len(budgets), bool)
    return np.isin(tokens, buckets) | (tokens > buckets[-1]) | (budgets == shape.max_drafts)


def largest_batch(
    min_user_tokens_per_s: float, most: int, shape: StepShape, forecast: Forecast, cost: CostModel, *, may_skip: bool
) -> int:
    """The most requests like those of `shape`, from 1 to `most`, that can each have that many tokens a second.

    At any one batch size, the budget that is best for all is best for each. So only the size trades one for the other.
    """
    requests = np.arange(1, most + 1)[:, None]
    lengths = np.arange(shape.max_drafts // shape.blocks + 1)
    seconds = cost.seconds(
        requests=requests,
        tokens=requests * (1 + lengths),
        context_tokens=requests * (shape.context_tokens / shape.requests),
        drafts=(lengths > 0) | (not may_skip),
        sampled=shape.sampled,
    )
    speeds = ((1 + forecast.at(1, lengths)) / seconds).max(axis=1)
    return max(int(np.count_nonzero(speeds >= min_user_tokens_per_s)), 1)
