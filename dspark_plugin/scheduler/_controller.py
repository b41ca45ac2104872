"""The one mutable object that an adapter calls on each step."""

import enum
import math
from collections.abc import Sequence

import numpy as np

from dspark_plugin.scheduler._options import Options
from dspark_plugin.scheduler.confidence._calibration import Calibration
from dspark_plugin.scheduler.confidence._live import LiveCalibration
from dspark_plugin.scheduler.cost._fit import Floats, Samples, StepSample
from dspark_plugin.scheduler.cost._live import LiveCost
from dspark_plugin.scheduler.cost._model import CostModel
from dspark_plugin.scheduler._allocation import survival
from dspark_plugin.scheduler._budget import Search
from dspark_plugin.scheduler._forecast import Forecast
from dspark_plugin.scheduler._step import Outcome, Plan, StepShape
from dspark_plugin.scheduler._trials import Intent, Trials
from dspark_plugin.scheduler._watchdog import Watchdog

# Drafting stops or resumes only for a gain of this much, so that it does not flap at the break-even point.
_MARGIN = 0.01
_BLOCKS_BEFORE_STOPPING = 12
_STEPS_BETWEEN_LIMITS = 16
# Large batches bring more rounds than there is to learn from, so after a while some of their steps are left out.
_ROUNDS_PER_STEP, _ROUNDS_IN_A_BURST = 64, 20_000
_PLAIN_STEPS_PER_SEARCH = 8
_OVERRUN_MEMORY = 1000  # rounds
_MOST_OVERRUN = 0.08  # so that a burst of cancelled requests cannot keep drafting off
_DRAFT, _PLAIN = Intent(draft=True), Intent(draft=False)


class Drafting(enum.Enum):
    """When an engine runs the drafter, if it can leave that out at all."""

    ALWAYS = enum.auto()
    AT_START = enum.auto()
    AT_END = enum.auto()


class Controller:
    """Chooses whether each step drafts, and its verify budget.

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
        learns_calibration: bool = False,
        settled: bool = False,
    ) -> None:
        """`cost` may be None under `fixed` and `plain`. Unless `ragged`, every request gets the same length.

        Where only some lengths have graphs, `lengths` lists them in order, and `auto` keeps to those.
        """
        self.calibration = LiveCalibration(calibration)
        self.live_cost = cost if isinstance(cost, LiveCost) else None
        self.drafts = True
        """Whether drafting is thought to pay. Trials go against it now and then."""
        self._cost, self._options, self._ragged, self._lengths = cost, options, ragged, lengths
        self._drafting = drafting if options.policy == "auto" else Drafting.ALWAYS
        self._learns_calibration = learns_calibration
        self._block_size = len(calibration.scale)
        self.watchdog = Watchdog(self._block_size, options.max_p99_step_ms)
        self._forecast = Forecast(self._block_size, ragged=ragged)
        self._trials = Trials(learns_costs=self.live_cost is not None, settled=settled)
        self._next = _DRAFT
        self._news = False
        self._overrun_share = 0.0
        self._rounds_wanted = _ROUNDS_IN_A_BURST
        self._steps = self._anchors = self._lone_context = 0
        self._max_requests: int | None = None

    @property
    def cost(self) -> CostModel:
        assert self._cost is not None
        return self._cost.model if isinstance(self._cost, LiveCost) else self._cost

    @property
    def falls_back(self) -> bool:
        return self._drafting is not Drafting.ALWAYS and self.watchdog.falls_back

    def predict(self, samples: Sequence[StepSample]) -> tuple[Floats, Floats] | None:
        """The seconds that these steps should take just now, and would with no draft. None if there is no model."""
        if self._cost is None:
            return None
        cost, steps, pace = self.cost, Samples.of(samples, self.cost.buckets), getattr(self.live_cost, "pace", 1.0)
        tokens = np.where(steps.drafted, steps.requests, steps.tokens)
        plain = cost.seconds(requests=steps.requests, tokens=tokens, context_tokens=steps.context_tokens, drafts=False)
        return pace * steps.predicted_by(cost), pace * plain

    def plan(self, shape: StepShape) -> Plan:
        if self._options.policy == "plain":
            return self._plan(shape, 0.0, draft=False)
        if self._options.policy == "fixed":
            return self._plan(shape, self._options.budget_fraction, draft=True)
        search, intent, held = None, _DRAFT if self.drafts else _PLAIN, self._next
        if shape.anchors:
            self._notice_turnover(shape)
            if self.falls_back:
                self.drafts, intent = False, _PLAIN
            if self._may_coast(shape) or self.falls_back:
                self._forecast.age()
                self._trials.idle()
            else:
                search = self._search(shape.anchors, shape.context_tokens * shape.anchors // shape.requests)
                intent = self._intend(search)
            if not (self.drafts or intent.draft):
                intent = self.watchdog.probe() or intent
            self._limit_requests(shape)
        if self._drafting is Drafting.AT_START:
            held = intent
        self._next = intent
        share = held.share if held.draft or self._drafting is not Drafting.AT_START else 0.0
        if share is None and shape.max_drafts:
            if search is None or search.shape != shape:
                search = Search(shape, self._forecast, self.cost, ragged=self._ragged, lengths=self._lengths)
            share = search.best_share
        return self._plan(shape, share or 0.0, draft=intent.draft)

    def _notice_turnover(self, shape: StepShape) -> None:
        """A lone request's context grows by a block at most. So one that jumps is another request's."""
        if shape.requests == 1:
            before, self._lone_context = self._lone_context, shape.context_tokens
            if abs(shape.context_tokens - before) > 2 * (self._block_size + 1):
                self._forecast.expect_other_text()
                self._anchors = 0  # no coasting

    def _may_coast(self, shape: StepShape) -> bool:
        """Plain steps must cost next to nothing, so while nothing changes, only one in a few is weighed."""
        self._steps += 1
        same, self._anchors = shape.anchors == self._anchors, shape.anchors
        return same and not (self.drafts or self._news) and self._steps % _PLAIN_STEPS_PER_SEARCH > 0

    def _plan(self, shape: StepShape, share: float, *, draft: bool) -> Plan:
        # Choice i is i drafts in all or, with one length for the batch, i drafts for each request.
        stride = 1 if self._ragged else max(shape.blocks, 1)
        choice = math.floor(share * math.ceil(shape.max_drafts / stride) + 0.5)
        return Plan(
            budget=min(choice * stride, shape.max_drafts),
            length=None if self._ragged else choice,
            cap_only=self._options.policy == "cap-accept",
            draft=draft,
            max_requests=self._max_requests,
        )

    def _search(self, requests: int, context_tokens: int) -> Search:
        shape = StepShape.decoding(requests, self._block_size, context_tokens)
        return Search(shape, self._forecast, self.cost, ragged=self._ragged, lengths=self._lengths)

    def _intend(self, search: Search) -> Intent:
        plain_seconds, may_skip = search.plain_seconds(), self._drafting is not Drafting.ALWAYS
        if may_skip:
            speed_up = (1 - self._overrun_share) * search.rates[search.best] * plain_seconds / search.shape.anchors
            if self.drafts:
                self.drafts = bool(speed_up > 1 - _MARGIN) or self._forecast.evidence < _BLOCKS_BEFORE_STOPPING
            else:
                self.drafts = bool(speed_up > 1 + _MARGIN)
                self._forecast.age()
                if not self.drafts and (second_look := self._second_look(search, plain_seconds)):
                    return second_look
        trial = self._trials.due(search, drafting=self.drafts, plain_seconds=plain_seconds, may_skip=may_skip)
        return trial or (_DRAFT if self.drafts else _PLAIN)

    def _second_look(self, search: Search, plain_seconds: float) -> Intent | None:
        """A probe that went well is followed up at once, until it is clear whether the text has changed."""
        news, self._news, requests = self._news, False, search.shape.anchors
        if not (news and self._forecast.may_be_rising):
            return None
        rates = (requests + self._forecast.gains(requests, search.budgets, recent=True)) / search.seconds
        if rates.max() < (2 * search.rates[search.best] + requests / plain_seconds) / 3:  # not a third of the way
            return None
        return Intent(draft=True, share=search.budgets[rates.argmax()] / search.shape.max_drafts)

    def _limit_requests(self, shape: StepShape) -> None:
        """At any one batch size, the most tokens in all are the most for each user. So a floor limits the batch."""
        if (floor := self._options.min_user_tokens_per_s) is None or self._steps % _STEPS_BETWEEN_LIMITS != 1:
            return
        floor *= self.live_cost.pace if self.live_cost else 1
        # Costs far beyond the present batch are a guess, so the limit grows by at most a half each time.
        fits, too_many = 1, max(shape.requests + shape.requests // 2 + 2, (self._max_requests or 0) + 1)
        while too_many - fits > 1:
            requests = (fits + too_many) // 2
            search = self._search(requests, shape.context_tokens * requests // shape.requests)
            plain_rate = 0 if self._drafting is Drafting.ALWAYS else 1 / search.plain_seconds()
            if max(search.rates[search.best] / requests, plain_rate) >= floor:
                fits = requests
            else:
                too_many = requests
        self._max_requests = fits

    def observe(self, outcome: Outcome) -> None:
        """Take in a verified step. It may arrive some steps late."""
        if self.live_cost is not None:
            for sample in outcome.timed:
                self.live_cost.add(sample)
        self._count_overruns(outcome)
        if not self.watchdog.observe(outcome) or outcome.confidence_logits is None or self._options.policy == "fixed":
            return
        self._rounds_wanted = min(self._rounds_wanted + _ROUNDS_PER_STEP, _ROUNDS_IN_A_BURST)
        if self._rounds_wanted < 0:
            return
        self._rounds_wanted -= len(outcome.proposed)
        if (rounds := outcome.drafted()) is None:
            return
        confidences = self.calibration.confidences(rounds.logits, rounds.kinds)
        if self._learns_calibration and self.calibration.learn(
            rounds.logits, confidences, rounds.kinds, rounds.verify_lens, rounds.accepted
        ):
            confidences = self.calibration.confidences(rounds.logits, rounds.kinds)
        self._forecast.update(survival(confidences))
        self._news = True

    def _count_overruns(self, outcome: Outcome) -> None:
        """Each answer's last block or two are wasted. With short answers, that can outweigh a small gain."""
        rows = len(outcome.proposed) + outcome.overruns
        if rows and (self.drafts or outcome.proposed.any()):
            change = (outcome.overruns - rows * self._overrun_share) / max(rows, _OVERRUN_MEMORY)
            self._overrun_share = min(self._overrun_share + change, _MOST_OVERRUN)
