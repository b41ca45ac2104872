"""Candidates: the ways in which the steps to come could get their blocks, each with all of its budgets priced."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Self

import numpy as np
from numpy.typing import NDArray

from dspark_plugin.scheduler import _tuning as tuning
from dspark_plugin.scheduler._abilities import Abilities, DraftPass, TreeSize
from dspark_plugin.scheduler._forecast import Floats, Forecast, surplus
from dspark_plugin.scheduler._pricing import PricedBudgets, price_budgets, price_plain_step, price_trees
from dspark_plugin.scheduler._step import StepShape
from dspark_plugin.scheduler.cost import CostModel
from dspark_plugin.scheduler.sources import Expected, LookupSource, Sources


@dataclass(frozen=True, kw_only=True, slots=True, eq=False)
class Candidate:
    """Which sources run, and for which requests. With no source, it is a plain step."""

    drafts: bool
    """The drafter runs, for all but the `resting`."""
    light_pass: DraftPass | None = None
    resting: frozenset[Hashable] = frozenset()
    lookups: tuple[str, ...] = ()
    tree: TreeSize | None = None
    forecast: Forecast
    priced: PricedBudgets

    @property
    def is_plain(self) -> bool:
        return not (self.drafts or self.lookups)

    def has_sources_of(self, other: Self) -> bool:
        own = self.drafts, self.forecast.slot_share, self.resting, self.lookups
        return own == (other.drafts, other.forecast.slot_share, other.resting, other.lookups)

    def draft_length(self, budget: int, *, is_trial: bool) -> int:
        """The slots to offer each request. A wide step costs more, so it needs a use for those past a block.

        A trial is wide only if its budget needs that, since a wide graph would change the size that it is to time.
        """
        shape, block_size = self.priced.shape, self.forecast.block_size
        if budget < block_size * shape.blocks and shape.blocks > 1 and not is_trial:
            goes_past = self.forecast.past_the_block > self.forecast.slot_price(budget)
        else:
            goes_past = budget > block_size * shape.blocks
        return shape.max_drafts // shape.blocks if goes_past else block_size

    def for_another_batch(self, shape: StepShape, cost: CostModel, abilities: Abilities) -> Self:
        """With the same forecast, for a batch of another size. `shape` is a steady step of that batch."""
        if self.is_plain:
            return replace(self, priced=price_plain_step(shape, self.forecast, cost))
        own = self.priced.shape
        max_drafts = shape.blocks * (own.max_drafts // own.blocks)
        shape = replace(shape, max_drafts=max_drafts, undrafted=0 if self.drafts else shape.blocks)
        seconds = len(self.lookups) * cost.lookup_seconds
        return replace(self, priced=price_budgets(shape, self.forecast, cost, abilities, lookup_seconds=seconds))


class CandidateLister:
    """Lists the candidates for one steady step, in which every request holds as long a block as it may."""

    def __init__(
        self,
        shape: StepShape,
        sources: Sources,
        expected: Expected,
        cost: CostModel,
        abilities: Abilities,
        *,
        shortlisted: bool,
    ) -> None:
        self._whole_pass = DraftPass(abilities.block_size, shortlisted)
        self._shape, self._sources, self._expected = shape, sources, expected
        self._cost, self._abilities = cost, abilities

    def with_drafter(self, lookups: Sequence[LookupSource]) -> Candidate:
        """The drafter runs for every request, beside those of the lookups that add more than they cost."""
        candidate = self._priced(self._shape, self._expected.with_drafter, lookups, drafts=True)
        priced, ids = candidate.priced, self._shape.ids
        rate = priced.tokens[priced.best] / priced.seconds[priced.best]
        paying = [
            each for each in lookups if each.added_tokens(ids) > rate * each.seconds(self._cost, self._shape.load)
        ]
        if len(paying) == len(lookups):
            return candidate
        # The forecast still holds what the others add, which is less than the price of a search.
        shape = self._shape if paying else self._shape.steady(self._abilities.block_size)
        return self._priced(shape, self._expected.with_drafter, paying, drafts=True)

    def with_short_passes(self, full: Candidate, lookups: Sequence[LookupSource]) -> list[Candidate]:
        """The same sources as the full candidate's, with each smaller number of slots that the drafter can fill."""
        depths, own_lookups = self._sources.depths, [each for each in lookups if each.name in full.lookups]
        slots_cost = self._abilities.drafts_stepwise or self._shape.requests >= tuning.FEWEST_REQUESTS_FOR_SHORT_PASSES
        if depths is None or not slots_cost:
            return []
        return [
            self._priced(
                full.priced.shape,
                self._expected.with_drafter * depths.kept_by(each.slots),
                own_lookups,
                drafts=True,
                draft_pass=each,
            )
            for each in self._abilities.light_passes
            if each.shortlisted == self._whole_pass.shortlisted and each.slots < self._whole_pass.slots
        ]

    def with_trees(self, full: Candidate, lookups: Sequence[LookupSource]) -> list[Candidate]:
        """One for each size that the batch can take. Every lookup runs, since a tree has room for a weak copy too."""
        if (gains := self._sources.trees) is None:
            return []
        shape, names = self._shape, tuple([each.name for each in lookups])
        seconds = sum([each.seconds(self._cost, shape.load) for each in lookups])
        return [
            replace(
                full,
                lookups=names,
                tree=size,
                priced=price_trees(
                    shape, full.forecast, self._cost, size, surplus=gains.surplus(size.nodes), lookup_seconds=seconds
                ),
            )
            for size in self._abilities.trees
            if size.tokens(shape.anchors)
        ]

    def plain(self, forecast: Forecast) -> Candidate:
        return Candidate(drafts=False, forecast=forecast, priced=price_plain_step(self._shape, forecast, self._cost))

    def without_drafter(self, lookups: Sequence[LookupSource]) -> list[Candidate]:
        """The first lookup alone, then the first two, and so on."""
        shape = replace(self._shape, undrafted=self._shape.blocks)
        return [
            self._priced(shape, blocks, lookups[:count], drafts=False)
            for count, blocks in enumerate(self._expected.with_lookups, 1)
        ]

    def with_resting(self, full: Candidate, plain: Candidate, lookups: Sequence[LookupSource]) -> list[Candidate]:
        """The drafter runs only for the requests that it is worth, if there are both kinds."""
        rests = self._not_worth_drafting(full, plain)
        if not 0 < (count := int(rests.sum())) < len(rests):
            return []
        if lookups:
            blocks = np.where(rests[:, None], self._expected.with_lookups[-1], self._expected.with_drafter)
            shape = replace(self._shape, undrafted=count)
        else:
            blocks, shape = self._expected.with_drafter[~rests], self._shape.without_blocks(count)
        candidate = self._priced(shape, blocks, lookups, drafts=True)
        return [replace(candidate, resting=frozenset(compress(self._shape.ids, rests)))]

    def lookups_would_pay_alone(self, lookups: Sequence[LookupSource], full: Candidate, plain: Candidate) -> bool:
        """Whether, in plain steps, their good rounds are expected to gain more than searching costs."""
        priced = full.priced
        rate = plain.priced.tokens[0] / plain.priced.seconds[0]
        slot_price = rate * (priced.seconds[-1] - priced.seconds[0]) / priced.budgets[-1]
        seconds = sum(each.seconds(self._cost, self._shape.load) for each in lookups)
        return bool(surplus(self._expected.with_lookups[-1], slot_price).sum() > rate * seconds)

    def _priced(
        self,
        shape: StepShape,
        blocks: Floats,
        lookups: Sequence[LookupSource],
        *,
        drafts: bool,
        draft_pass: DraftPass | None = None,
    ) -> Candidate:
        draft_pass = draft_pass or self._whole_pass
        forecast = Forecast.of(
            blocks,
            self._abilities.block_size,
            correction=self._sources.realised.correction(drafts=drafts),
            slot_share=draft_pass.slots / self._abilities.block_size,
            ragged=self._abilities.ragged,
            slots=shape.max_drafts // shape.blocks,
            overruns_per_token=self._sources.overruns_per_token,
        )
        seconds = sum([each.seconds(self._cost, shape.load) for each in lookups])
        priced = price_budgets(shape, forecast, self._cost, self._abilities, lookup_seconds=seconds)
        return Candidate(
            drafts=drafts,
            light_pass=draft_pass if drafts and draft_pass in self._abilities.light_passes else None,
            lookups=tuple([each.name for each in lookups]),
            forecast=forecast,
            priced=priced,
        )

    def _not_worth_drafting(self, full: Candidate, plain: Candidate) -> NDArray[np.bool_]:
        """[requests]: those to whose blocks the drafter adds less than their share of its pass costs.

        A request's rounds fade while it rests. It drafts again once they are too few to be sure of the loss.
        """
        expected, priced, best = self._expected, full.priced, full.priced.best_with_drafts
        steps = (priced.tokens[best], priced.seconds[best]), (plain.priced.tokens[0], plain.priced.seconds[0])
        tokens, seconds = max(steps, key=lambda step: step[0] / step[1])
        # At a bend in the cost curve the last slot is dear, but only until a few requests have left. So a slot is
        # priced at no more than the mean of those that are verified.
        budget = int(priced.budgets[best])
        mean_price = tokens / seconds * (priced.seconds[best] - priced.seconds[1]) / max(budget - 1, 1)
        slot_price = min(full.forecast.slot_price(budget), max(mean_price, 0))
        added_tokens = surplus(expected.with_drafter, slot_price)
        if expected.with_lookups:
            added_tokens -= surplus(expected.with_lookups[-1], slot_price)
        pass_in_tokens = tokens / seconds * self._sources.drafter.seconds(self._cost, self._shape.load)
        lost_share = (pass_in_tokens - added_tokens * self._shape.requests) / tokens  # of a request's part of a step
        return lost_share * expected.drafter_rounds > tuning.RESTING_LOSS_STEPS
