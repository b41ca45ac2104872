"""The one mutable object that an adapter calls on each step. It joins cost, yield, choice and exploration."""

import enum
import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from dspark_plugin.scheduler import _tuning as tuning
from dspark_plugin.scheduler._choice import Freedom, largest_batch, weigh
from dspark_plugin.scheduler._exploration import Exploration
from dspark_plugin.scheduler._forecast import Floats, Forecast
from dspark_plugin.scheduler._options import Options
from dspark_plugin.scheduler._outcome import Outcome
from dspark_plugin.scheduler._outlook import Outlook, outlooks
from dspark_plugin.scheduler._sources import Sources
from dspark_plugin.scheduler._step import Plan, StepShape
from dspark_plugin.scheduler._watchdog import Watchdog
from dspark_plugin.scheduler.confidence import Calibration, LiveCalibration
from dspark_plugin.scheduler.cost import CostModel, LiveCost


class Drafting(enum.Enum):
    """When an engine runs the drafter, if it can leave that out at all."""

    ALWAYS = enum.auto()
    AT_START = enum.auto()
    AT_END = enum.auto()


class Controller:
    """Chooses which sources draft in each step and for which requests, and its verify budget.

    `plan` takes no confidences and `observe` only verified rounds, so no budget can depend on the
    block that it cuts. That is why the output keeps the target's distribution.
    """

    def __init__(
        self,
        *,
        options: Options,
        calibration: Calibration,
        cost: CostModel | LiveCost | None,
        ragged: bool,
        lengths: Sequence[int] = (),
        drafting: Drafting = Drafting.ALWAYS,
        may_rest: bool = False,
        copy_size: int = 0,
    ) -> None:
        """`cost` may be None under `fixed` and `plain`. With a `LiveCost`, the calibration is learned too.

        An engine that can copy gives the most slots that it takes for one.
        """
        self.sources, self.watchdog = Sources(calibration, copy_size), Watchdog()
        self.live_cost = cost if isinstance(cost, LiveCost) else None
        self.drafts = True
        """Whether the draft pass is thought to pay. Trials go against it now and then."""
        self._cost, self._block_size, self._drafting = cost, len(calibration.scale), drafting
        self._drafts_ahead, self._exploration = drafting is Drafting.AT_END, Exploration()
        may_skip = drafting is not Drafting.ALWAYS
        self._most_freedom = Freedom(
            ragged=ragged, lengths=lengths, may_skip=may_skip, may_rest=may_rest and may_skip and ragged
        )
        self._all: Outlook
        self._others: Sequence[Outlook] = ()
        self._doubt = self._price = self._margin = 0.0
        self._steps = self._reach = 0
        self._learned_at = self._copied_at = -math.inf
        self.steer(options)

    def steer(self, options: Options) -> None:
        """Follow these from the next plan on. All that has been learned is kept."""
        self.options, self._copies = options, options.copies and self.sources.copies is not None
        auto = options.policy == "auto"
        self._freedom = self._most_freedom if auto else replace(self._most_freedom, may_skip=False, may_rest=False)
        self.watchdog.limit_steps(options.max_p99_step_ms if auto else None)
        self._next_trial: float | None = None
        self._drafted: Forecast | None = None
        self._max_requests: int | None = None
        self._looked_at = self._forecast_at = -math.inf
        self._basis: tuple[object, ...] = ()
        self._standing: tuple[set[Hashable], Counter[int]] = set(), Counter()

    @property
    def calibration(self) -> LiveCalibration:
        """The drafter's."""
        return self.sources.drafter.calibration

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
    def falls_back(self) -> bool:
        return self._freedom.may_skip and self.watchdog.falls_back

    def plan(self, shape: StepShape) -> Plan:
        if self.options.policy == "plain" or (shape.declining and len(shape.declining) == shape.requests):
            return self._plan(shape, 0.0, Plan(budget=0, draft=self._drafting is Drafting.ALWAYS))
        if self.options.policy == "fixed":
            share = self.options.budget_fraction
            return self._plan(shape, self._in_a_graph(shape, share) if self.options.control else share, Plan(budget=0))
        self._steps += 1
        # Whether to draft is judged on the steps to come, in which every request decodes and holds a block.
        ahead, may_skip = shape.ahead(max(self._block_size, shape.reach * self._copies)), self._freedom.may_skip
        if afresh := self._is_due(ahead.ids, self._looked_at) or self._reach != ahead.max_drafts // ahead.blocks:
            self._looked_at = self._steps
        if afresh and self._has_news(ahead, shape.declining):
            self._look_ahead(ahead, shape.declining)
        elif self._all.choices.shape.requests != ahead.requests:
            self._all = replace(self._all, choices=weigh(ahead, self._all.forecast, self.cost, self._freedom))
        timed = not shape.mostly_prefills(self._all.choices.budgets[self._all.choices.best])
        outlook, choice, trial = self._choose(ahead, explores=afresh, timed=timed)
        blocks = self._blocks(ahead, outlook, choice, looks=afresh)

        has_blocks, forecast = blocks.draft or blocks.reach, outlook.forecast
        per_block = outlook.choices.per_block(choice) if trial and has_blocks else None
        if self._drafts_ahead:  # this step verifies what the last one chose to draft
            per_block, self._next_trial = self._next_trial, per_block
            forecast, self._drafted = self._drafted or forecast, forecast
        else:
            shape = shape.under(blocks)
        if per_block is None and shape.max_drafts and shape.ids and (has_blocks or self._drafts_ahead):
            choices = outlook.choices
            if not choices.are_for(shape) or (may_skip and not choices.best):
                choices = weigh(shape, forecast, self.cost, replace(self._freedom, may_skip=False))
            per_block = choices.per_block(choices.best)
        if not (per_block or blocks.draft or self._drafts_ahead):
            blocks = replace(blocks, reach=0)
        return self._plan(shape, (per_block or 0) * shape.blocks / max(shape.max_drafts, 1), blocks)

    def _blocks(self, shape: StepShape, outlook: Outlook, choice: int, *, looks: bool) -> Plan:
        """What fills the next blocks. It has no budget yet."""
        resting = outlook.resting.intersection(shape.ids) if outlook.resting else outlook.resting
        plain = choice == 0 and self._freedom.may_skip
        # All who were worth the draft pass may have ended.
        draft = outlook.drafts and not plain and len(resting) < shape.requests
        blocks = Plan(budget=0, draft=draft, resting=resting if draft else frozenset())
        due = looks and self._steps - self._copied_at >= tuning.STEPS_BETWEEN_TRIALS
        if not self._copies or (plain and not due):
            return blocks
        self._copied_at = self._steps
        return replace(blocks, copy=True, reach=0 if plain else outlook.reach(choice), price=self._price)

    def _has_news(self, shape: StepShape, declining: frozenset[Hashable]) -> bool:
        """The last outlooks hold until something is learned, or until what they rest on has changed beyond its noise.

        For a batch of n requests, or a memory of n steps, that takes the root of n.
        """
        batch = shape.requests, shape.max_drafts, shape.context_tokens.bit_length(), declining
        basis = batch, self.sources.lessons, self.falls_back, self.cost
        ids, runs = {*shape.ids}, Counter(self.sources.runs.now(shape.ids))
        changed = max(len(ids - self._standing[0]), (runs - self._standing[1]).total())
        same = basis == self._basis and changed**2 < shape.requests
        if same and (self._steps - self._forecast_at) ** 2 <= tuning.REQUEST_MEMORY_STEPS:
            return False
        self._basis, self._standing = basis, (ids, runs)
        return True

    def _look_ahead(self, shape: StepShape, declining: frozenset[Hashable]) -> None:
        self._forecast_at, self._reach = self._steps, shape.max_drafts // shape.blocks
        expected = self.sources.expect(shape.ids, shape.each_context, copies=self._copies)
        expected = expected.without([request in declining for request in shape.ids]) if declining else expected
        freedom = replace(self._freedom, may_rest=False) if self.falls_back else self._freedom
        self._all, *self._others = outlooks(
            shape, expected, self.cost, freedom, self._block_size, self.sources.overruns_per_token
        )
        self._doubt, self._price = expected.doubt, self._all.price(self._all.choices.best_with_drafts)
        if self.live_cost and self._freedom.may_skip:
            self._margin = self.live_cost.plain_noise(shape.load)
        self._limit_requests(shape)

    def _is_due(self, ids: Sequence[Hashable], last: float) -> bool:
        """A large batch changes slowly, so its requests are looked at one by one only every few steps."""
        return len(ids) <= tuning.ROUNDS_PER_STEP * max(self._steps - last, 1)

    def _choose(self, shape: StepShape, *, explores: bool, timed: bool) -> tuple[Outlook, int, bool]:
        """The outlook and the choice to go by, and whether that is a trial. Each other outlook adds its best choice."""
        choices, falls_back = self._all.choices, self.falls_back
        tokens, seconds, count = choices.tokens, choices.seconds.copy(), len(choices.budgets)
        # The best of many uncertain choices looks better than it is. So a plain step has the benefit of its doubt.
        seconds[0] /= 1 + self._margin
        usual = 0 if falls_back or tokens[0] / seconds[0] > choices.rate else choices.best
        others = [each for each in self._others if not (falls_back and (each.drafts or self.watchdog.latency.over))]
        for other in (each.choices for each in others):
            usual = len(tokens) if other.rate > tokens[usual] / seconds[usual] else usual
            tokens, seconds = np.append(tokens, other.tokens[other.best]), np.append(seconds, other.seconds[other.best])
        self.drafts = others[usual - count].drafts if usual >= count else usual > 0 or not self._freedom.may_skip
        choice = self._explore(shape, others, tokens, seconds, usual, timed) if explores else usual
        if choice >= count:
            return others[choice - count], others[choice - count].choices.best, False
        return self._all, choice, choice != usual

    def _explore(
        self, shape: StepShape, others: list[Outlook], tokens: Floats, seconds: Floats, usual: int, timed: bool
    ) -> int:
        """Unless the trial will be `timed`, it can ask only about the text."""
        choices, freedom, probe, live = self._all.choices, self._freedom, None, self.live_cost if timed else None
        load, count = shape.load, len(choices.budgets)
        first = int(choices.budgets.searchsorted(shape.blocks))  # with less, some requests get no label
        if self.watchdog.acceptance.never_worked:
            self._exploration.write_off()
        if self.falls_back:  # a probe must be able to show the fault
            latency = self.watchdog.latency
            probe = choices.best_with_drafts if latency.over else first
            if not latency.over or seconds[probe] * self.pace > latency.limit_seconds:
                tokens = np.append(np.full(count, tokens[0]), tokens[count:])  # what it would gain is no gain

        def doubts() -> Floats:
            found = np.zeros(len(tokens))
            if live and probe is None:
                found[:count] = live.doubts(load, shape.anchors + choices.budgets, choices.trims, drafts=True)
                plain, partial = live.times_known(load)
                if freedom.may_skip:
                    found[0] = 1 / max(plain, 1)
                for at, other in enumerate(others, count):
                    own, best = other.choices, [other.choices.best]
                    size = shape.anchors + own.budgets[best], own.trims[best]
                    found[at] = 1 / (1 + partial) if other.drafts else live.doubts(load, *size, drafts=False)[0]
            if not self.drafts:  # only the draft pass tells what it would gain
                found[probe or slice(first, count)] += self._doubt * self.watchdog.suspicion
            return found

        def spare() -> tuple[int, float]:
            """The reported speed-up rests on plain steps."""
            plain = live.times_known(load)[0] if live and usual and freedom.may_skip else math.inf
            return 0 if plain < tuning.PLAIN_SAMPLES else usual, tuning.PLAIN_SAMPLES / max(plain, 1)

        return self._exploration.choose(self._steps, tokens, seconds, usual, doubts, spare)

    def _limit_requests(self, shape: StepShape) -> None:
        if (floor := self.options.min_user_tokens_per_s) is not None:
            floor *= self.pace
            most = max(2 * shape.requests, self._max_requests or 0)  # costs far beyond the batch are a guess
            self._max_requests = largest_batch(
                floor, most, shape, self._all.forecast, self.cost, self._freedom.may_skip
            )

    def _in_a_graph(self, shape: StepShape, share: float) -> float:
        """Where only some verify lengths have graphs, the nearest of those that verifies a draft."""
        shares = (min(length * shape.blocks / max(shape.max_drafts, 1), 1) for length in self._freedom.lengths)
        return min(filter(None, shares), key=lambda own: abs(own - share), default=share)

    def _plan(self, shape: StepShape, share: float, blocks: Plan) -> Plan:
        # With one length for the batch, the budget moves by a draft for each request.
        stride = 1 if self._freedom.ragged else max(shape.blocks, 1)
        strides = math.floor(min(share, 1) * math.ceil(shape.max_drafts / stride) + 1 / 2)
        return replace(
            blocks,
            budget=min(strides * stride, shape.max_drafts),
            length=None if self._freedom.ragged else strides,
            cap_only=self.options.policy == "cap-accept",
            max_requests=self._max_requests,
        )

    def observe(self, outcome: Outcome) -> None:
        """Take in a verified step. It may arrive some steps late."""
        self.watchdog.observe(outcome)
        if self.live_cost:
            for sample in outcome.timed:
                self.live_cost.add(sample)
        self.sources.count_step(outcome)
        # Steps that only note copies must not use up the turns of the few that draft.
        wanted = self._is_due(outcome.ids, self._learned_at) or (not self.drafts and outcome.has_drafts.any())
        learns = bool(self.live_cost) and self.options.policy == "auto"
        if self.options.policy != "fixed" and wanted and self.sources.learn(outcome, self._price, learns=learns):
            self._learned_at = self._steps
