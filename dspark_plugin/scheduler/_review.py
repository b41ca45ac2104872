"""Pricing the candidates again, which the controller does only when there is news. Most steps have none."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dspark_plugin.scheduler import _tuning as tuning
from dspark_plugin.scheduler._abilities import Abilities
from dspark_plugin.scheduler._candidates import CandidateLister
from dspark_plugin.scheduler._menu import Menu
from dspark_plugin.scheduler._step import StepShape
from dspark_plugin.scheduler._watchdog import Watchdog
from dspark_plugin.scheduler.cost import CostModel, LiveCost
from dspark_plugin.scheduler.sources import LookupSource, Sources


@dataclass(frozen=True, kw_only=True, slots=True)
class Review:
    """What was concluded about the steps to come, and the state of the batch from which it was concluded."""

    menu: Menu
    slot_price: float
    drafter_doubt: float
    needs_a_probe: bool
    """The drafter is dormant, and its steps have never been timed at this load."""
    draft_share: float
    """Of the time of a step with a whole draft pass."""
    steps_between_searches: int
    """For the lookups that the chosen candidate leaves out."""
    quiet_steps: int
    """For so many steps, what is learned is only noted."""
    ids: Sequence[Hashable]
    tokens_from_lookups: float

    @classmethod
    def of(
        cls,
        shape: StepShape,
        sources: Sources,
        lookups: Sequence[LookupSource],
        cost: CostModel,
        abilities: Abilities,
        *,
        live_cost: LiveCost | None,
        alarmed: Watchdog | None,
        shortlisted: bool,
    ) -> Self:
        """`lookups` are those that may run. `alarmed` is the watchdog, if it keeps the drafter from running.

        `cost` must be that of a drafter whose passes are `shortlisted`, if they are.
        """
        draft_length = max(abilities.block_size, shape.max_lookup_slots if lookups else 0)
        steady = shape.steady(draft_length)
        expected = sources.expect(steady.ids, steady.each_context, shape.declining)
        if not lookups:
            expected = replace(expected, with_lookups=[])
        # If all are dormant, the drafter is still priced for them all, to see whether it should wake.
        all_dormant = bool(shape.dormant) and len(shape.dormant) == shape.anchors
        drafter_doubt = 0.0 if all_dormant else expected.drafter_doubt
        if shape.dormant and not all_dormant:
            is_dormant = np.array([request in shape.dormant for request in steady.ids])
            expected, drafter_doubt = expected.without_drafter_for(is_dormant), expected.drafter_doubt_of(~is_dormant)
        lister = CandidateLister(steady, sources, expected, cost, abilities, shortlisted=shortlisted)
        if abilities.has_drafter:
            full = lister.with_drafter(lookups)
        else:
            full, drafter_doubt = lister.without_drafter(lookups)[-1], 0.0
        menu, steps_between_searches = None, tuning.STEPS_BETWEEN_IDLE_SEARCHES
        if abilities.may_skip_drafter:
            plain, others = lister.plain(full.forecast), [] if alarmed else lister.with_short_passes(full, lookups)
            if shape.may_branch and not alarmed:
                others += lister.with_trees(full, lookups)
            if abilities.may_rest and abilities.ragged and steady.requests > 1 and not alarmed:
                others += lister.with_resting(full, plain, lookups)
            if abilities.has_drafter and not (alarmed and alarmed.latency.over):
                others += lister.without_drafter(lookups)
            plain_error = live_cost.plain_noise(steady.load) if live_cost else 0.0
            menu = Menu(full, plain, others, plain_error=plain_error, rules_out_drafter=bool(alarmed) or all_dormant)
            if lookups and menu.best.candidate is plain and lister.lookups_would_pay_alone(lookups, full, plain):
                steps_between_searches = tuning.STEPS_BETWEEN_SEARCHES
        menu = menu or Menu(full)
        quiet_steps = round(tuning.SECONDS_BETWEEN_REVIEWS / menu.seconds[menu.best_row])
        return cls(
            menu=menu,
            quiet_steps=min(quiet_steps, tuning.MAX_STEPS_BETWEEN_REVIEWS),
            slot_price=full.forecast.slot_price(full.priced.budgets[full.priced.best_with_drafts]),
            drafter_doubt=drafter_doubt,
            needs_a_probe=bool(
                all_dormant and live_cost and not alarmed and not live_cost.has_timed_drafts(steady.load)
            ),
            draft_share=sources.drafter.seconds(cost, steady.load) / full.priced.seconds[full.priced.best],
            steps_between_searches=steps_between_searches,
            ids=shape.ids,
            tokens_from_lookups=_added_tokens(lookups, shape.ids),
        )

    def fits(self, ids: Sequence[Hashable], lookups: Sequence[LookupSource]) -> bool:
        """Whether the batch has changed by less than its own noise, which for n requests is the root of n.

        A run of copies that starts or ends is such a change too, on text where that makes a difference.
        """
        newcomers = 0 if ids == self.ids else len({*ids}.difference(self.ids))
        moved = abs(_added_tokens(lookups, ids) - self.tokens_from_lookups) / self.menu.tokens[self.menu.best_row]
        return newcomers**2 < max(len(ids), 1) and moved < tuning.NEWS_SHARE_OF_TOKENS

    def for_another_batch(self, shape: StepShape, cost: CostModel, abilities: Abilities) -> Self:
        """A large batch gains or loses a request in most steps. Its budgets follow, with the same forecasts."""
        menu, steady = self.menu, shape.steady(abilities.block_size)
        full, plain = (each and each.for_another_batch(steady, cost, abilities) for each in (menu.full, menu.plain))
        assert full is not None
        # Candidates are close, so they must be priced for the very same batch. Only resting names its requests.
        others = [
            each.for_another_batch(steady, cost, abilities) if not each.resting else each
            for each in menu.others
            if not each.tree
        ]
        menu = Menu(full, plain, others, plain_error=menu.plain_error, rules_out_drafter=menu.rules_out_drafter)
        return replace(self, menu=menu)


def _added_tokens(lookups: Sequence[LookupSource], ids: Sequence[Hashable]) -> float:
    return sum([lookup.added_tokens(ids) for lookup in lookups])
