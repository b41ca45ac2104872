"""The planner: it turns an engine's batch into a plan, and keeps the controller's errors away from requests."""

import logging
import time
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from itertools import compress
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from dspark_plugin.runtime.monitoring import MetricUpdates, Monitor
from dspark_plugin.runtime.planning._batch import Batch, Block, SharedStep, StepLimits
from dspark_plugin.runtime.planning._offer import Offer, Roster, blocks_of, offer_of, roster_of, slots_to_run
from dspark_plugin.runtime.planning._prefills import SharedPrefills
from dspark_plugin.runtime.planning._shortlist import Shortlist
from dspark_plugin.runtime.planning._step_plan import FIRST_SHIFT, StepPlan
from dspark_plugin.runtime.planning._verified import Verified, outcome_of
from dspark_plugin.scheduler import Abilities, Controller, Drafting, Options, Outcome, Plan, StepShape, untimed_sample
from dspark_plugin.scheduler.confidence import Kind
from dspark_plugin.scheduler.cost import Timing

logger = logging.getLogger(__name__)

Watchers = dict[str, Callable[[Outcome], None]]
_DeviceInputs = tuple[NDArray[np.float32], NDArray[np.float32]]
_NO_LIMITS = StepLimits()
_block_of = attrgetter("block")
_LEAST_SHARE_TO_LEARN = 0.8
"""Ranks that step together take as long as the fullest. One with under this share of its requests learns no costs."""


class Planner:
    """Call `plan` before each step, and `observe` once its tokens have reached their requests.

    Neither raises for an error in the controller. The step then verifies every draft, as the stock engine would, and
    the error is counted. With no controller at all, every step does, and the planner only counts.
    """

    def __init__(
        self,
        abilities: Abilities,
        controller: Controller | None,
        monitor: Monitor | None = None,
        watchers: Watchers | None = None,
    ) -> None:
        """`watchers` are shown each outcome after the controller."""
        self.abilities, self.controller, self.monitor = abilities, controller, monitor
        self.watchers = watchers or {}
        self.errors = self._reported_errors = 0
        self.shortlist = Shortlist(abilities.vocab_size) if controller and abilities.has_shortlist else None
        self._last_roster: Roster | None = None
        self._prefills = SharedPrefills()
        self._has_logged = False
        self._missed_an_outcome = self._last_step_prefilled = False
        self._inputs: tuple[object, _DeviceInputs] | None = None
        """With all that they were made from."""

    def plan(self, batch: Batch, limits: StepLimits = _NO_LIMITS) -> StepPlan:
        started, block_size = time.perf_counter(), self.abilities.block_size
        roster = roster_of(batch.requests, batch.new_tokens)
        takes_drafts = self.controller is None or self.controller.options.policy != "plain"
        offer = None
        if batch.held_slots is not None:  # the blocks to verify were made at the end of each request's last step
            offer = offer_of(roster, batch.held_slots, tuple(map(_block_of, batch.requests)), block_size, takes_drafts)
        shape = self._shape(roster, offer, batch, limits)
        wanted = self._guarded_plan(shape)
        plan = self._within(limits, wanted or Plan(budget=shape.max_drafts), shape, offer)
        wish = None
        if limits.shared:
            wish = SharedStep(shape.anchors, block_size if plan.length is None else plan.length, plan.draft)
            wanted = plan = self._following(limits.shared, plan, shape)
        if roster.all_dormant and plan.draft:
            plan = _without_dormant(plan, roster)
        blocks = blocks_of(roster, plan)
        if offer is None:
            held_slots = (max(plan.lookup_slots, block_size),) * len(blocks)
            offer = offer_of(roster, held_slots, blocks, block_size, takes_drafts)
            drafter_blocks = (shape.requests - len(plan.resting)) * plan.draft
            shape = shape.with_blocks_of(plan) if plan.lookup_slots else shape
        else:
            drafter_blocks = offer.blocks - offer.undrafted
            for request, block in zip(batch.requests, blocks, strict=True):
                request.block = block
        slots, has_placeholders = slots_to_run(offer, *_cuts(plan, block_size, is_fallback=wanted is None))
        step = StepPlan(plan=plan, ids=roster.ids, slots=slots, offer=offer, follows_on=batch.follows_on, wish=wish)
        if self.controller is not None:
            is_dormant = self.controller.options.never_drafts or len(roster.all_dormant) == shape.requests
            step.drops_upkeep = is_dormant and self.abilities.may_drop_upkeep and not plan.draft
            step.shortlist_changes = self.shortlist.changes() if self.shortlist else None
            step.has_notes = bool(offer.blocks or offer.searched)
            if plan.draft or plan.lookups:
                step.scales_and_biases, step.request_inputs = self._device_inputs(roster, blocks, batch)
            if plan.tree and (trees := self.controller.sources.trees):
                step.node_weights = trees.calibration.weights
            # A step is timed from the end of the last. After a prefill, that includes the drafter's work on the prompt.
            as_planned = batch.follows_on and limits.may_pad and not (has_placeholders or self._last_step_prefilled)
            if limits.shared and shape.anchors < _LEAST_SHARE_TO_LEARN * limits.shared.requests:
                as_planned = False
            slots_filled, shortlisted = offer.light_pass or (block_size, False)
            step.sample = untimed_sample(
                shape,
                plan,
                blocks=drafter_blocks,
                as_planned=as_planned,
                slot_share=slots_filled / block_size,
                shortlisted=shortlisted,
            )
            self._last_step_prefilled = step.sample.timing is Timing.PREFILL
        if self.monitor:
            self.monitor.host_seconds += time.perf_counter() - started
        return step

    def observe(self, step: StepPlan, verified: Verified) -> tuple[Outcome, MetricUpdates]:
        """Steps come in the order in which they were planned, but others may have been planned since."""
        started = time.perf_counter()
        outcome = outcome_of(step, verified, self.abilities)
        # A controller that has missed an outcome would go on with what it last knew, so it sits out until the next.
        self._missed_an_outcome = True
        if verified.failed or (step.has_notes and verified.notes is None):  # the worker has logged why
            self.errors += 1
        elif self.controller is not None:
            try:
                self.controller.observe(outcome)
                self._missed_an_outcome = False
                self._prefills.add_times(outcome.timed)
                if self.shortlist:
                    _teach(self.shortlist, step, verified, outcome)
                for watcher in self.watchers.values():
                    watcher(outcome)
            except Exception:
                self._note_error()
        if self.monitor is None:
            return outcome, {}
        report = self.monitor.observe(outcome, self.errors - self._reported_errors)
        self._reported_errors = self.errors
        self.monitor.host_seconds += time.perf_counter() - started
        return outcome, report

    def steer(self, options: Options) -> bool:
        """Returns whether the controller took the options."""
        assert self.controller is not None
        try:
            self.controller.steer(options)
        except Exception:
            self._note_error()
            return False
        if self.monitor:
            self.monitor.report_promptly()
        return True

    def _shape(self, roster: Roster, offer: Offer | None, batch: Batch, limits: StepLimits) -> StepShape:
        """With no `offer`, the blocks are yet to be made, and every request can have one."""
        requests, joined, joined_tokens, joined_cached_tokens = len(roster.ids), 0, 0, 0
        for request in roster.requests if roster is not self._last_roster else ():
            if request.cached_tokens is not None:
                joined += 1
                joined_tokens += len(request.prompt)
                joined_cached_tokens += request.cached_tokens
                request.cached_tokens = None
        self._last_roster = roster
        self._prefills.count_step(prompts=joined, passes=batch.prefill_passes)
        max_drafts = offer.total_slots if offer else requests * self.abilities.block_size
        return StepShape(
            requests=requests,
            ids=roster.decoding_ids,
            blocks=offer.blocks if offer else requests,
            max_drafts=max_drafts if limits.max_drafts is None else min(max_drafts, limits.max_drafts),
            prefill_tokens=roster.prefill_tokens,
            context_tokens=sum(batch.contexts),
            contexts=list(compress(batch.contexts, roster.decodes)),
            sampled=roster.sampled,
            max_lookup_slots=min(limits.max_lookup_slots, self.abilities.max_lookup_slots),
            may_branch=limits.may_branch and not (roster.declining_ids or roster.all_dormant),
            undrafted=offer.undrafted if offer else 0,
            declining=roster.declining_ids,
            dormant=roster.dormant_ids,
            joined_tokens=joined_tokens,
            joined_cached_tokens=joined_cached_tokens,
            shortlist_loss=self.shortlist.loss if self.shortlist else 1.0,
            seconds_between_steps=self._prefills.seconds_per_step,
        )

    def _guarded_plan(self, shape: StepShape) -> Plan | None:
        if self.controller is None or self._missed_an_outcome:
            return None
        try:
            plan = self.controller.plan(shape)
            if not 0 <= plan.budget <= max(shape.max_drafts, plan.lookup_slots * shape.blocks):
                raise ValueError(f"{plan} does not fit {shape}")
        except Exception:
            self._note_error()
            return None
        return plan

    def _within(self, limits: StepLimits, plan: Plan, shape: StepShape, offer: Offer | None) -> Plan:
        """The nearest plan that the engine can carry out in this step."""
        if plan.tree:
            return plan
        if shape.declining and not limits.may_exclude_requests:
            plan = replace(plan, budget=0, length=plan.length and 0, lookup_slots=0)
        if (min(offer.most_slots, plan.budget) if offer else plan.lookup_slots) > self.abilities.block_size:
            # Wide steps have few graphs, so the budget grows to fill the one that the step takes.
            buckets, anchors = self.abilities.wide_buckets, shape.anchors
            place = bisect_left(buckets, anchors + plan.budget)
            if place < len(buckets) and plan.length is None and not shape.prefill_tokens:
                max_drafts = shape.max_drafts if offer else shape.blocks * plan.lookup_slots
                budget = min(buckets[place] - anchors, max_drafts)
                return plan if budget == plan.budget else replace(plan, budget=budget)
        elif not limits.may_pad and (plan.draft or plan.lookup_slots or not limits.has_plain_graphs):
            return replace(plan, budget=shape.max_drafts, resting=frozenset())
        return plan

    def _following(self, shared: SharedStep, plan: Plan, shape: StepShape) -> Plan:
        """The plan with the length that the ranks have agreed on. It is paid for, so every source may fill it."""
        assert self.controller is not None
        abilities = self.abilities
        # An engine that drafts at a step's end makes its blocks before their length is known.
        needs_blocks = shared.length > 0 or abilities.drafting is Drafting.AT_END
        copies = needs_blocks and self.controller.options.copies and abilities.copy_size > 0
        draft = shared.draft or (needs_blocks and not copies and abilities.has_drafter)
        return Plan(
            budget=min(shared.length * shape.blocks, shape.max_drafts),
            length=shared.length,
            draft=draft,
            lookups=abilities.usable_lookups if copies else plan.lookups,
            lookup_slots=abilities.block_size * copies,
            slot_price=plan.slot_price,
            max_requests=plan.max_requests,
        )

    def _device_inputs(self, roster: Roster, blocks: tuple[Block, ...], batch: Batch) -> _DeviceInputs:
        """The same arrays are returned until something is learned, so a worker has nothing new to copy."""
        assert self.controller is not None
        sources = self.controller.sources
        basis = roster, blocks, sources.lessons
        if self._inputs is None or self._inputs[0] != basis:
            inputs = np.zeros((len(blocks), FIRST_SHIFT + len(sources.all)), np.float32)
            inputs[:, :FIRST_SHIFT].T[:] = roster.kinds, [block.drafted for block in blocks]
            tables = np.zeros((len(sources.all), len(Kind), 2, self.abilities.max_draft_length), np.float32)
            try:
                tables = sources.scales_and_biases()
                inputs[:, FIRST_SHIFT:] = sources.shifts(roster.ids, batch.contexts)
            except Exception:
                self._note_error()
            self._inputs = basis, (tables, inputs)
        return self._inputs[1]

    def _note_error(self) -> None:
        self.errors += 1
        if not self._has_logged:
            self._has_logged = True
            logger.exception(
                "The DSpark controller failed. Output stays exact: a step with no plan verifies every draft. "
                "Further errors are only counted, in dspark_controller_errors_total."
            )


def _without_dormant(plan: Plan, roster: Roster) -> Plan:
    """Where the drafter's cache was not written, it may still hold what another request left there."""
    resting = plan.resting | roster.all_dormant
    if len(resting) < len(roster.ids):
        return replace(plan, resting=resting)
    return replace(plan, draft=False, light_pass=None, resting=frozenset())


def _teach(shortlist: Shortlist, step: StepPlan, verified: Verified, outcome: Outcome) -> None:
    offer = step.offer
    assert offer is not None
    requests, rows = offer.roster.requests, offer.roster.rows
    if step.shortlist_changes is not None:
        shortlist.confirmed(step.shortlist_changes)
    for place in verified.last_tokens:
        if verified.last_tokens[place]:
            shortlist.add_answer(requests[rows[verified.ids[place]]].answer)
    if (with_drafts := outcome.has_drafts).any():
        gained, ids = outcome.gained, compress(outcome.ids, with_drafts)
        drafted = None
        if not (offer.light_pass and offer.light_pass.shortlisted):
            drafted = (gained - outcome.looked_up(gained) if outcome.lookups else gained)[with_drafts].tolist()
        shortlist.add_rounds([requests[rows[request]] for request in ids], gained[with_drafts].tolist(), drafted)


def _cuts(plan: Plan, block_size: int, *, is_fallback: bool) -> tuple[int | None, int | None]:
    """The most drafts that the host leaves a request with, and the most placeholders. None leaves it all."""
    if is_fallback or plan.cap_only:
        return None, None
    if plan.length is not None:  # only a batch of one length has a use for placeholders
        return plan.length, plan.length
    # So small a budget cannot reach past a block. The step then needs no wide graph, whatever its requests hold.
    return (block_size if plan.budget <= block_size else None), 0
