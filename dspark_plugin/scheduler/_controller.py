"""The one mutable object that an adapter calls on each step. It joins cost, yield, choice and exploration."""

import enum
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from dspark_plugin.scheduler import _tuning as tuning
from dspark_plugin.scheduler._choice import Choices, Freedom, largest_batch, not_worth_drafting, weigh
from dspark_plugin.scheduler._exploration import Exploration
from dspark_plugin.scheduler._options import Options
from dspark_plugin.scheduler._step import Outcome, Plan, StepShape
from dspark_plugin.scheduler._watchdog import Watchdog
from dspark_plugin.scheduler._yield import Floats, Forecast, Yields
from dspark_plugin.scheduler.confidence import Calibration, LiveCalibration
from dspark_plugin.scheduler.cost import CostModel, LiveCost


class Drafting(enum.Enum):
    """When an engine runs the drafter, if it can leave that out at all."""

    ALWAYS = enum.auto()
    AT_START = enum.auto()
    AT_END = enum.auto()


@dataclass(frozen=True, slots=True)
class _Outlook:
    """The steps to come, if all requests draft but the `resting`."""

    forecast: Forecast
    choices: Choices
    resting: frozenset[Hashable] = frozenset()


class Controller:
    """Chooses which requests draft in each step, and its verify budget.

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
    ) -> None:
        """`cost` may be None under `fixed` and `plain`. With a `LiveCost`, the calibration is learned too."""
        self.calibration, self.watchdog = LiveCalibration(calibration), Watchdog(options.max_p99_step_ms)
        self.live_cost = cost if isinstance(cost, LiveCost) else None
        self.drafts = True
        """Whether drafting is thought to pay. Trials go against it now and then."""
        self._cost, self._options, self._block_size = cost, options, len(calibration.scale)
        self._drafts_ahead = drafting is Drafting.AT_END
        may_skip = drafting is not Drafting.ALWAYS and options.policy == "auto"
        self._freedom = Freedom(
            ragged=ragged, lengths=lengths, may_skip=may_skip, may_rest=may_rest and may_skip and ragged
        )
        self._yields, self._exploration = Yields(self._block_size, ragged=ragged), Exploration()
        self._next_trial: float | None = None
        self._drafted: Forecast | None = None
        self._max_requests: int | None = None
        self._all: _Outlook
        self._fewer: _Outlook | None = None
        self._steps = 0
        self._forecast_at = self._learned_at = -math.inf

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
        if self._options.policy in ("plain", "fixed"):
            draft = self._options.policy == "fixed"
            return self._plan(shape, self._options.budget_fraction * draft, draft=draft)
        self._steps += 1
        # Whether to draft is judged on the steps to come, in which every request decodes and holds a block.
        ahead, may_skip = shape.ahead(self._block_size), self._freedom.may_skip
        if afresh := self._is_due(ahead.ids, self._forecast_at):
            self._look_ahead(ahead)
        elif self._all.choices.requests != ahead.requests:
            self._all = replace(self._all, choices=weigh(ahead, self._all.forecast, self.cost, self._freedom))
        outlook, choice, trial, pays = self._choose(ahead, explores=afresh)
        self.drafts, draft = pays or not may_skip, choice > 0 or not may_skip
        resting = outlook.resting.intersection(ahead.ids) if outlook.resting else outlook.resting
        if len(resting) == ahead.requests:  # all who were worth it have ended
            draft, resting = False, frozenset()

        share, forecast = outlook.choices.share(choice) if trial and draft else None, outlook.forecast
        if self._drafts_ahead:  # this step verifies what the last one chose to draft
            share, self._next_trial = self._next_trial, share
            forecast, self._drafted = self._drafted or forecast, forecast
        else:
            shape = shape.without_blocks(len(resting))
        if share is None and shape.max_drafts and shape.ids and (draft or self._drafts_ahead):
            choices = outlook.choices
            weighed = choices.requests, choices.budgets[-1], 0
            if (shape.requests, shape.max_drafts, shape.prefill_tokens) != weighed or (may_skip and not choices.best):
                choices = weigh(shape, forecast, self.cost, replace(self._freedom, may_skip=False))
            share = choices.share(choices.best)
        return self._plan(shape, share or 0.0, draft=draft, resting=resting)

    def shifts(self, ids: Sequence[Hashable], contexts: Sequence[int]) -> Floats:
        """The log-odds to add to each request's calibrated confidences, from its own earlier rounds."""
        return self._yields.shifts(ids, contexts)

    def _look_ahead(self, shape: StepShape) -> None:
        contexts, self._forecast_at = shape.each_context, self._steps
        forecast = self._yields.forecast(shape.ids, contexts)
        self._all, self._fewer = _Outlook(forecast, weigh(shape, forecast, self.cost, self._freedom)), None
        self._limit_requests(shape)
        if not self._freedom.may_rest or shape.requests == 1 or self.falls_back:
            return
        rests = not_worth_drafting(shape, forecast, self.cost, self._all.choices)
        if 0 < (count := int(rests.sum())) < shape.requests:
            forecast = self._yields.forecast(shape.ids, contexts, only=~rests)
            choices = weigh(shape.without_blocks(count), forecast, self.cost, self._freedom)
            choices = replace(choices, best=choices.best_with_drafts)
            self._fewer = _Outlook(forecast, choices, frozenset(compress(shape.ids, rests)))

    def _is_due(self, ids: Sequence[Hashable], last: float) -> bool:
        """A large batch changes slowly, so its requests are looked at one by one only every few steps."""
        return len(ids) <= tuning.ROUNDS_PER_STEP * max(self._steps - last, 1)

    def _choose(self, shape: StepShape, *, explores: bool) -> tuple[_Outlook, int, bool, bool]:
        """The outlook and the choice to go by, whether that is a trial, and whether drafting pays."""
        choices, fewer = self._all.choices, self._fewer
        tokens, seconds, usual = choices.tokens, choices.seconds, 0 if self.falls_back else choices.best
        count = len(tokens)
        if fewer and not self.falls_back:  # its best is one more choice
            best = fewer.choices.best
            tokens, seconds = (
                np.append(tokens, fewer.choices.tokens[best]),
                np.append(seconds, fewer.choices.seconds[best]),
            )
            usual = count if fewer.choices.rate > choices.rate else usual
        choice = self._explore(shape, tokens, seconds, usual) if explores else usual
        if fewer and choice == count:
            return fewer, fewer.choices.best, False, usual > 0
        return self._all, choice, choice != usual, usual > 0

    def _explore(self, shape: StepShape, tokens: Floats, seconds: Floats, usual: int) -> int:
        choices, freedom, probe = self._all.choices, self._freedom, None
        load = shape.requests, shape.context_tokens
        if self.watchdog.acceptance.never_worked:
            self._exploration.write_off()
        if self.falls_back:  # a probe must be able to show the fault
            latency = self.watchdog.latency
            probe = choices.best_with_drafts if latency.over else int(choices.budgets.searchsorted(shape.blocks))
            if not latency.over or seconds[probe] * self.pace > latency.limit_seconds:
                tokens = np.ones_like(tokens)  # what it would gain is no gain

        def doubts() -> Floats:
            found, count = np.zeros(len(tokens)), len(choices.budgets)
            if self.live_cost and probe is None:
                sizes = shape.anchors + choices.budgets
                found[:count] = self.live_cost.doubts(
                    *load, sizes, first_is_plain=freedom.may_skip, trims=freedom.ragged
                )
                if len(found) > count:
                    found[count] = 1 / (1 + self.live_cost.times_known(*load)[1])
            if usual == 0 and freedom.may_skip:  # plain steps tell nothing of the text
                first = int(choices.budgets.searchsorted(shape.blocks))  # with less, some requests get no label
                found[probe or slice(first, count)] += self._all.forecast.doubt * self.watchdog.suspicion
            return found

        def spare() -> int:
            live = self.live_cost if usual and freedom.may_skip else None
            return 0 if live and live.times_known(*load)[0] < tuning.PLAIN_SAMPLES else usual

        return self._exploration.choose(self._steps, tokens, seconds, usual, doubts, spare)

    def _limit_requests(self, shape: StepShape) -> None:
        if (floor := self._options.min_user_tokens_per_s) is not None:
            floor *= self.pace
            most = max(2 * shape.requests, self._max_requests or 0)  # costs far beyond the batch are a guess
            self._max_requests = largest_batch(
                floor, most, shape, self._all.forecast, self.cost, self._freedom.may_skip
            )

    def _plan(self, shape: StepShape, share: float, *, draft: bool, resting: frozenset[Hashable] = frozenset()) -> Plan:
        # With one length for the batch, the budget moves by a draft for each request.
        stride = 1 if self._freedom.ragged else max(shape.blocks, 1)
        strides = math.floor(share * math.ceil(shape.max_drafts / stride) + 1 / 2)
        return Plan(
            budget=min(strides * stride, shape.max_drafts),
            length=None if self._freedom.ragged else strides,
            cap_only=self._options.policy == "cap-accept",
            draft=draft,
            resting=resting,
            max_requests=self._max_requests,
        )

    def observe(self, outcome: Outcome) -> None:
        """Take in a verified step. It may arrive some steps late."""
        self.watchdog.observe(outcome)
        if self.live_cost:
            for sample in outcome.timed:
                self.live_cost.add(sample)
        self._yields.count_step(tokens=len(outcome.ids) + int(outcome.accepted.sum()), overruns=outcome.overruns)
        wanted = self._options.policy != "fixed" and self._is_due(outcome.ids, self._learned_at)
        if not wanted or (rounds := outcome.drafted()) is None:
            return
        self._learned_at = self._steps
        confidences = self.calibration.confidences(rounds.logits, rounds.kinds)
        if self.live_cost:
            self.calibration.learn(rounds, confidences)
        drafted = np.flatnonzero(outcome.proposed).tolist()
        contexts = [0] * len(drafted) if outcome.contexts is None else outcome.contexts[drafted].tolist()
        self._yields.learn(
            [outcome.ids[at] for at in drafted], contexts, confidences, rounds if self.live_cost else None
        )
