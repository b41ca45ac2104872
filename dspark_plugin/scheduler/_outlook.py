"""The ways in which the steps to come could get their blocks, each with all its budgets weighed."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from dspark_plugin.scheduler._choice import Choices, Freedom, not_worth_drafting, weigh
from dspark_plugin.scheduler._forecast import Floats, Forecast
from dspark_plugin.scheduler._sources import Expected
from dspark_plugin.scheduler._step import StepShape
from dspark_plugin.scheduler.cost import CostModel


@dataclass(frozen=True, slots=True)
class Outlook:
    forecast: Forecast
    choices: Choices
    drafts: bool = True
    """The draft pass runs, for all but the `resting`."""
    resting: frozenset[Hashable] = frozenset()

    def price(self, choice: int) -> float:
        return self.forecast.price(self.choices.budgets[choice])

    def reach(self, choice: int) -> int:
        """Blocks are longer than the drafter's only if the budget would go there. They cost an engine even unused."""
        shape, block_size, per_block = self.choices.shape, self.forecast.block_size, self.choices.per_block(choice)
        goes_there = per_block < block_size and shape.blocks > 1 and self.forecast.past_the_block > self.price(choice)
        return shape.max_drafts // shape.blocks if per_block > block_size or goes_there else block_size


def outlooks(
    shape: StepShape, expected: Expected, cost: CostModel, freedom: Freedom, block_size: int, overruns_per_token: float
) -> Iterator[Outlook]:
    """First with the draft pass for all. Then, where the engine can, for only some, and with copies alone."""
    reach = shape.max_drafts // shape.blocks

    def outlook(blocks: Floats, own: StepShape) -> Outlook:
        forecast = Forecast.of(
            blocks, block_size, ragged=freedom.ragged, reach=reach, overruns_per_token=overruns_per_token
        )
        return Outlook(forecast, weigh(own, forecast, cost, freedom))

    def never_plain(made: Outlook) -> Outlook:
        return replace(made, choices=replace(made.choices, best=made.choices.best_with_drafts))

    yield (whole := outlook(expected.drafting, shape))
    if freedom.may_rest and shape.requests > 1:
        rests = not_worth_drafting(expected, whole.forecast, cost, whole.choices)
        if 0 < (count := int(rests.sum())) < shape.requests:
            if expected.resting is None:
                fewer = outlook(expected.drafting[~rests], shape.without_blocks(count))
            else:
                blocks = np.where(rests[:, None], expected.resting, expected.drafting)
                fewer = outlook(blocks, replace(shape, undrafted=count))
            yield replace(never_plain(fewer), resting=frozenset(compress(shape.ids, rests)))
    if freedom.may_skip and expected.resting is not None:
        yield replace(never_plain(outlook(expected.resting, replace(shape, undrafted=shape.blocks))), drafts=False)
