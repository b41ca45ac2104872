"""The controller: it learns what steps cost and what drafts are worth, and chooses each step by that."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from dspark_plugin.scheduler import _tuning as tuning
from dspark_plugin.scheduler._abilities import Abilities, Drafting
from dspark_plugin.scheduler._candidates import Candidate
from dspark_plugin.scheduler._dormancy import Dormancy
from dspark_plugin.scheduler._exploration import Exploration
from dspark_plugin.scheduler._menu import Choice
from dspark_plugin.scheduler._options import Options
from dspark_plugin.scheduler._outcome import Outcome
from dspark_plugin.scheduler._padding import SparePadding
from dspark_plugin.scheduler._pricing import largest_batch, price_budgets
from dspark_plugin.scheduler._review import Review
from dspark_plugin.scheduler._step import ExpectedGain, Plan, StepShape
from dspark_plugin.scheduler._watchdog import Watchdog
from dspark_plugin.scheduler.confidence import Calibration
from dspark_plugin.scheduler.cost import CostModel, LiveCost
from dspark_plugin.scheduler.sources import Sources

_NEVER = -math.inf


class Controller:
    """Chooses which sources draft in each step and for which requests, and the step's budget.

    `plan` takes no confidences and `observe` only verified rounds, so no budget can depend on the
    block that it cuts. That is why the output keeps the target's distribution.
    """

    def __init__(
        self, *, options: Options, calibration: Calibration, cost: CostModel | LiveCost | None, abilities: Abilities
    ) -> None:
        """`cost` may be None under `fixed` and `plain`. With a `LiveCost`, the calibration is learned too."""
        self.abilities = abilities
        self.sources = Sources(calibration, abilities)
        self.watchdog = Watchdog()
        self.live_cost = cost if isinstance(cost, LiveCost) else None
        self._cost = cost
        self._exploration = Exploration(self.watchdog)
        self._dormancy, self._is_shortlisted = Dormancy(), False
        self._padding = SparePadding()
        self._steps = 0
        self._learned_at = self._searched_at = _NEVER
        self._review: Review | None = None
        self._drafter_is_new = False
        self.steer(options)

    def steer(self, options: Options) -> None:
        """Follow these options from the next plan on. All that has been learned is kept."""
        self.options = options
        is_auto = options.policy == "auto"
        self._allowed = self.abilities
        if self._drafter_is_new or not is_auto:
            self._allowed = replace(self.abilities, drafting=Drafting.ALWAYS)
        if not is_auto or options.trace:  # a trace must hold the confidences of whole blocks
            whole = [each for each in self._allowed.light_passes if each.slots == self.abilities.block_size and is_auto]
            self._allowed = replace(self._allowed, light_passes=tuple(whole))
        if not (is_auto and options.tree):
            self._allowed = replace(self._allowed, trees=())
        self._may_shortlist = self._allowed.has_shortlist
        self._may_be_dormant = is_auto and all(
            (self.abilities.may_drop_upkeep, self.abilities.may_rest, self.abilities.ragged)
        )
        self._lookups = list(self.sources.lookups.values()) if options.copies else []
        self._has_no_source = options.policy == "plain" or not (self.abilities.has_drafter or self._lookups)
        self.watchdog.limit_steps(options.max_p99_step_ms if is_auto else None)
        self._max_requests: int | None = None
        self._checked_at = self._reviewed_at = _NEVER
        self._reviewed_batch: tuple[object, ...] = ()
        self._reviewed_news: tuple[object, ...] = ()
        self._in_flight: tuple[Choice, bool] | None = None
        """In an engine that drafts at a step's end: what made the blocks that are held, and whether as a trial."""
        self._last_plan: tuple[object, Plan] = None, Plan(budget=0)
        """With all that it was made from."""

    def follow_swap(self, *, is_new: bool) -> None:
        """Call with `is_new` when the drafter's weights change, and without it once they have shown how they do.

        Nothing that the last drafter did counts against a new one. It runs whatever its price, since a stopped one
        would give no evidence to judge it by.
        """
        if is_new:
            self.sources.forget_drafter()
            self.watchdog.forget_drafter()
            self._dormancy = Dormancy()
        self._drafter_is_new = is_new
        self.steer(self.options)

    @property
    def prices_steps(self) -> bool:
        return self._cost is not None

    @property
    def cost(self) -> CostModel:
        assert self._cost is not None
        return self._cost.model if isinstance(self._cost, LiveCost) else self._cost

    @property
    def pace(self) -> float:
        """How much slower than `cost` the machine is just now."""
        return self.live_cost.pace if self.live_cost else 1.0

    @property
    def drafts(self) -> bool:
        """Whether the draft pass is thought to pay. Trials go against that now and then."""
        return self.abilities.has_drafter and (self._review is None or self._review.menu.best.candidate.drafts)

    @property
    def falls_back(self) -> bool:
        """Whether an alarm keeps the drafter from running."""
        return self.watchdog.falls_back and self._allowed.may_skip_drafter

    def plan(self, shape: StepShape) -> Plan:
        if self._has_no_source or (shape.declining and len(shape.declining) == shape.requests):
            return self._finished(Plan(budget=0, draft=not self.abilities.may_skip_drafter), 0.0, shape)
        if self.options.policy == "fixed":
            share = self.options.budget_fraction
            return self._finished(
                Plan(budget=0), self._with_graph(share, shape) if self.options.control else share, shape
            )
        self._steps += 1
        self._padding.count_step(shape, self.cost.buckets if self.abilities.ragged else ())
        review, trial = self._current_review(shape), None
        if self._may_be_dormant:
            self._dormancy.count_step(shape, drafter_would_pay=review.menu.drafter_would_pay and not self.falls_back)
        admits_dormant = self._may_be_dormant and self._dormancy.admits_dormant and not review.needs_a_probe
        if self._checked_at == self._steps and self._exploration.is_due(self._steps, review.menu):
            trial = self._trial(review, shape)
        choice = trial or review.menu.best
        scores_lookups = self._scores_idle_lookups(choice, review)
        next_blocks = verified_blocks = choice, trial is not None
        if self.abilities.drafting is Drafting.AT_END:
            verified_blocks, self._in_flight = self._held_blocks(review.menu.best), next_blocks
        basis = next_blocks, verified_blocks, scores_lookups, shape.sizes, shape.ids, review.menu, admits_dormant
        if basis != self._last_plan[0]:
            if choice.candidate.tree:
                plan = self._with_trees(choice.candidate, shape, review.slot_price)
            else:
                blocks = self._blocks(choice, shape, review, scores_lookups=scores_lookups)
                plan = self._with_budget(blocks, shape, *verified_blocks)
            self._last_plan = basis, replace(plan, admits_dormant=True) if admits_dormant else plan
        return self._last_plan[1]

    def observe(self, outcome: Outcome) -> None:
        """Take in a verified step. It may arrive some steps late."""
        self.watchdog.observe(outcome)
        if self.live_cost:
            for sample in outcome.timed:
                self.live_cost.add(sample)
        self.sources.count_step(outcome)
        if self.options.policy == "fixed":
            return
        # While the drafter is out of use, each of its few trials is studied at once, whatever the size of the batch.
        is_rare = not self.drafts and outcome.has_drafts.any()
        if is_rare or self._may_study(outcome.ids, self._learned_at):
            calibrates = self.live_cost is not None and self.options.policy == "auto"
            slot_price = self._review.slot_price if self._review else 0.0
            steps = self._review.quiet_steps if self._review and not is_rare else 1
            if self.sources.learn(outcome, slot_price, calibrates=calibrates, least_wait_steps=steps):
                self._learned_at = self._steps

    def _held_blocks(self, best: Choice) -> tuple[Choice, bool]:
        """The last step made them. They get the latest budget for their sources, but a trial keeps its own."""
        made_by, was_trial = self._in_flight or (best, False)
        if was_trial or not best.candidate.has_sources_of(made_by.candidate):
            return made_by, was_trial
        return best, False

    def _may_study(self, ids: Sequence[Hashable], last_step: float) -> bool:
        """A large batch changes slowly, so its requests are looked at one by one only every few steps."""
        return len(ids) <= tuning.ROUNDS_PER_STEP * max(self._steps - last_step, 1)

    def _current_review(self, shape: StepShape) -> Review:
        """A change in the batch ends the last review at once. News about text and costs waits out its quiet steps."""
        review, requests, cost = self._review, len(shape.ids) or 1, self.cost
        self._is_shortlisted = self._may_shortlist and review is not None and self._shortlist_pays(shape, review)
        settings = shape.max_lookup_slots, shape.may_branch, self.falls_back, self._is_shortlisted
        if review is None or self._may_study(shape.ids, self._checked_at) or settings != self._reviewed_batch[:4]:
            self._checked_at = self._steps
            batch, age = (*settings, requests, shape.declining, len(shape.dormant)), self._steps - self._reviewed_at
            news = self.sources.lessons, cost, shape.context_tokens.bit_length()
            if (
                review is None
                or batch != self._reviewed_batch
                or age >= tuning.MAX_STEPS_BETWEEN_REVIEWS
                or (age >= review.quiet_steps and news != self._reviewed_news)
                or not review.fits(shape.ids, self._lookups)
            ):
                self._reviewed_at, self._reviewed_batch, self._reviewed_news = self._steps, batch, news
                return self._review_afresh(shape)
        if review.menu.full.priced.shape.requests != requests:
            review = self._review = review.for_another_batch(
                self._padding.given_to(shape), self._cost_as_drafted, self._allowed
            )
        return review

    def _shortlist_pays(self, shape: StepShape, review: Review) -> bool:
        saving = self.cost.shortlist_saving
        saved_share = review.draft_share * (saving / (1 - saving) if self._is_shortlisted else saving)
        return bool(shape.shortlist_loss < min(saved_share, tuning.MAX_SHORTLIST_LOSS))

    @property
    def _cost_as_drafted(self) -> CostModel:
        return self.cost.shortlisted if self._is_shortlisted else self.cost

    def _review_afresh(self, shape: StepShape) -> Review:
        alarmed = self.watchdog if self.falls_back else None
        self._review = Review.of(
            self._padding.given_to(shape),
            self.sources,
            self._lookups,
            self._cost_as_drafted,
            self._allowed,
            live_cost=self.live_cost,
            alarmed=alarmed,
            shortlisted=self._is_shortlisted,
        )
        if (floor := self.options.min_user_tokens_per_s) is not None:
            full, may_skip = self._review.menu.full, self._allowed.may_skip_drafter
            most = max(2 * full.priced.shape.requests, self._max_requests or 0)  # costs far beyond that are a guess
            self._max_requests = largest_batch(
                floor * self.pace, most, full.priced.shape, full.forecast, self.cost, may_skip=may_skip
            )
        return self._review

    def _trial(self, review: Review, shape: StepShape) -> Choice | None:
        tree_doubt = self.sources.trees.doubt if self.sources.trees else 0.0
        return self._exploration.trial(
            self._steps,
            review.menu,
            shape,
            drafter_doubt=review.drafter_doubt,
            tree_doubt=tree_doubt,
            live_cost=self.live_cost,
        )

    def _scores_idle_lookups(self, choice: Choice, review: Review) -> bool:
        """A lookup that the choice leaves out still runs now and then, since the text may have begun to suit it."""
        has_idle = len(choice.candidate.lookups) < len(self._lookups)
        is_due = self._checked_at == self._steps and self._steps - self._searched_at >= review.steps_between_searches
        if is_due or not has_idle:
            self._searched_at = self._steps
        return has_idle and is_due

    def _blocks(self, choice: Choice, shape: StepShape, review: Review, *, scores_lookups: bool) -> Plan:
        """How the next blocks are made. The plan has no budget yet."""
        candidate = choice.candidate
        resting = candidate.resting.intersection(shape.ids) | shape.dormant
        draft = candidate.drafts and len(resting) < (len(shape.ids) or 1)  # all that were worth it may have ended
        blocks = (
            Plan(budget=0, light_pass=candidate.light_pass, resting=resting) if draft else Plan(budget=0, draft=False)
        )
        if candidate.lookups:
            slots = candidate.draft_length(choice.budget, is_trial=choice is not review.menu.best)
        elif scores_lookups:
            slots = self.abilities.block_size if draft else 0
        else:
            return blocks
        lookups = tuple([each.name for each in self._lookups]) if scores_lookups else candidate.lookups
        return replace(blocks, lookups=lookups, lookup_slots=slots, slot_price=review.slot_price)

    def _with_trees(self, candidate: Candidate, shape: StepShape, slot_price: float) -> Plan:
        """The chains that the trees are compared with are as long as any that this step could have verified."""
        blocks = Plan(budget=0, tree=candidate.tree, light_pass=candidate.light_pass)
        if candidate.lookups:
            slots = max(shape.max_lookup_slots, self.abilities.block_size)
            blocks = replace(blocks, lookups=candidate.lookups, lookup_slots=slots, slot_price=slot_price)
        return self._finished(blocks, 1.0, shape.with_blocks_of(blocks))

    def _with_budget(self, blocks: Plan, shape: StepShape, choice: Choice, is_trial: bool) -> Plan:
        """`choice` is what made the blocks that this step verifies."""
        holds_blocks = self.abilities.drafting is Drafting.AT_END
        if not holds_blocks:
            shape = shape.with_blocks_of(blocks)
        priced, share = choice.candidate.priced, 0.0
        if shape.max_drafts and shape.ids and (holds_blocks or blocks.draft or blocks.lookup_slots):
            budget = choice.budget
            # A trial keeps its own number of drafts for each block. Otherwise the step is priced as it really is.
            if choice.candidate.is_plain or (not is_trial and priced.shape.sizes != shape.sizes):
                priced = price_budgets(shape, choice.candidate.forecast, self._cost_as_drafted, self._allowed)
                budget = int(priced.budgets[priced.best])
            share = budget / priced.shape.blocks * shape.blocks / shape.max_drafts if budget else 0.0
            if (
                budget
                and not choice.candidate.is_plain
                and self.sources.lessons >= tuning.LESSONS_BEFORE_A_FORECAST_COUNTS
            ):
                forecast = choice.candidate.forecast
                gain = float(forecast.at(priced.shape.blocks, np.array(budget))) / forecast.correction
                blocks = replace(blocks, forecast=ExpectedGain(choice.candidate.drafts, gain / priced.shape.anchors))
        if not (share or blocks.draft or holds_blocks):
            blocks = replace(blocks, lookup_slots=0)
        return self._finished(blocks, share, shape)

    def _with_graph(self, share: float, shape: StepShape) -> float:
        """Where only some verify lengths have graphs, the share of the nearest one that verifies a draft."""
        shares = (min(length * shape.blocks / max(shape.max_drafts, 1), 1) for length in self.abilities.lengths)
        return min(filter(None, shares), key=lambda own: abs(own - share), default=share)

    def _finished(self, blocks: Plan, share: float, shape: StepShape) -> Plan:
        if self._max_requests or self.options.policy == "cap-accept":
            blocks = replace(blocks, cap_only=self.options.policy == "cap-accept", max_requests=self._max_requests)
        return blocks.verifying(share, shape, ragged=self.abilities.ragged)
