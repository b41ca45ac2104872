"""The two sources of drafts: what each is learned to be worth, alone and together."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from dspark_plugin.scheduler import _tuning as tuning
from dspark_plugin.scheduler._allocation import survival, within
from dspark_plugin.scheduler._forecast import Floats, as_blocks
from dspark_plugin.scheduler._outcome import Outcome
from dspark_plugin.scheduler._runs import Run, Runs
from dspark_plugin.scheduler._step import Plan, StepShape
from dspark_plugin.scheduler._waiting import Waiting
from dspark_plugin.scheduler._yield import Yields
from dspark_plugin.scheduler.confidence import Calibration, Kind, LiveCalibration, Trace, copy_logits, prefers_copy


class Source:
    def __init__(self, calibration: Calibration, first_block: Floats, states: int = 1) -> None:
        """`first_block` is the survivals that are expected until a block is seen."""
        self.calibration, self.yields = LiveCalibration(calibration), Yields(first_block, states)

    def judge(
        self, ids: Sequence[Hashable], contexts: Sequence[int], rounds: Trace, *, learns: bool, steps: int
    ) -> Floats:
        """The confidences of these rounds, as their requests' labels have moved them."""
        confidences = self.calibration.confidences(rounds.logits, rounds.kinds)
        if learns:
            self.calibration.learn(rounds, confidences, steps)
        return self.yields.shifted(ids, contexts, confidences, rounds if learns else None)


@dataclass(frozen=True, kw_only=True, slots=True)
class Expected:
    """The mean block of each request of a batch."""

    drafting: Floats
    resting: Floats | None
    """Without the draft pass, where that leaves a copy."""
    rounds: Floats
    """[requests]: the recent rounds with a draft pass that this rests on."""

    def without(self, rows: list[bool]) -> "Expected":
        """Those requests will take no draft, and that is certain."""
        kept = ~np.array(rows)[:, None]
        resting = None if self.resting is None else self.resting * kept
        rounds = np.where(rows, tuning.REQUEST_MEMORY_STEPS, self.rounds)
        return Expected(drafting=self.drafting * kept, resting=resting, rounds=rounds)

    @property
    def doubt(self) -> float:
        return float(1 / (self.rounds.sum() / len(self.rounds) + 1 / tuning.REQUEST_MEMORY_STEPS))


class Sources:
    """A copy is judged in every round, verified or not. The drafter is judged by what it adds to that.

    So the two are compared on the same text, however seldom the drafter runs.
    """

    def __init__(self, calibration: Calibration, copy_size: int) -> None:
        self._width = max(block_size := len(calibration.scale), copy_size)
        self.drafter = Source(calibration, (np.arange(self._width) < block_size).astype(float))
        copies = Source(calibration.for_copies(self._width), np.zeros(self._width), len(Run))
        self.copies, self.runs = copies if copy_size else None, Runs()
        self._overruns = self._tokens = 0.0
        self._waiting = Waiting()
        self.lessons = 0
        """How often rounds have been learned from."""

    @property
    def overruns_per_token(self) -> float:
        return self._overruns / max(self._tokens, tuning.COST_MEMORY_STEPS)

    def calibration_of(self, kind: Kind) -> Calibration:
        """It reads only what is replaced whole, so another thread may call it."""
        copies = self.copies and self.copies.calibration.of(kind)
        return self.drafter.calibration.of(kind).model_copy(update={"copies": copies})

    def set_calibration(self, kind: Kind, calibration: Calibration) -> None:
        self.drafter.calibration.set(kind, calibration)
        if self.copies:
            self.copies.calibration.set(kind, calibration.for_copies(self._width))

    def shifts(self, ids: Sequence[Hashable], contexts: Sequence[int]) -> Floats:
        """[requests, 2]: the log-odds to add to the drafter's calibrated confidences, and to a copy's."""
        drafter = self.drafter.yields.shifts(ids, contexts)
        return np.column_stack([drafter, self.copies.yields.shifts(ids, contexts) if self.copies else drafter])

    def blocks(
        self,
        shape: StepShape,
        plan: Plan,
        logits: NDArray[np.floating],
        matched: NDArray[np.integer],
        kinds: NDArray[np.integer] | None = None,
        copy_lengths: NDArray[np.integer] | None = None,
    ) -> tuple[NDArray[np.bool_], Floats]:
        """Which requests take their copy, and [requests, reach] confidences: what an engine works out on its device."""
        assert self.copies is not None
        shifts, reach = self.shifts(shape.ids, shape.each_context), max(plan.reach, logits.shape[1])
        drafts = self.drafter.calibration.confidences(logits, kinds, shifts[:, 0])
        copies = self.copies.calibration.confidences(copy_logits(matched, self._width), kinds, shifts[:, 1])[:, :reach]
        rested = [not plan.draft or request in plan.resting for request in shape.ids]
        copied = prefers_copy(copies, drafts, plan.price) | rested
        copies = within(copies, copy_lengths)
        return copied, np.where(copied[:, None], copies, np.pad(drafts, ((0, 0), (0, reach - drafts.shape[1]))))

    def expect(self, ids: Sequence[Hashable], contexts: Sequence[int], *, copies: bool) -> Expected:
        drafting, rounds = self.drafter.yields.expect(ids, contexts), self.drafter.yields.rounds(ids, contexts)
        if not (copies and self.copies):
            return Expected(drafting=drafting, resting=None, rounds=rounds)
        resting = self.copies.yields.expect(ids, contexts, np.array(self.runs.now(ids)))
        drafting = np.maximum(drafting + resting, 0)
        np.minimum(drafting[:, : self._width], 1, out=drafting[:, : self._width])
        return Expected(drafting=drafting, resting=resting, rounds=rounds)

    def count_step(self, outcome: Outcome) -> None:
        for source in filter(None, (self.drafter, self.copies)):
            source.yields.count_step()
        self.runs.count_step()
        tokens = outcome.delivered
        kept = (1 - 1 / tuning.COST_MEMORY_STEPS) ** tokens
        self._tokens, self._overruns = kept * self._tokens + tokens, kept * self._overruns + outcome.overruns
        self._waiting.count_step()

    def learn(self, outcome: Outcome, price: float, *, learns: bool) -> bool:
        """Now or within a few steps. Returns whether the step had anything to learn from."""
        copies = self.copies if outcome.copies and outcome.copies.looked.any() else None
        drafted = outcome.confidence_logits is not None and bool(outcome.has_drafts.any())
        if drafted or copies:
            if not self._waiting.takes(outcome):
                self._learn_waiting(price, learns=learns)
            own, runs = (outcome.ids, _contexts(outcome).tolist()), self.runs.as_planned(outcome.ids)
            rounds = [copies.yields.rounds(*own, runs).sum()] if copies else []
            rounds += [self.drafter.yields.rounds(*own).sum()] if drafted else []
            self._waiting.add(outcome, runs, min(rounds) / len(runs))
        if copies:
            self.runs.hear(outcome)
        if self._waiting.is_due:
            self._learn_waiting(price, learns=learns)
        return drafted or bool(copies)

    def _learn_waiting(self, price: float, *, learns: bool) -> None:
        waiting, self._waiting = self._waiting, Waiting()
        outcome, steps, runs = Outcome.join(waiting.steps), len(waiting.steps), np.array(waiting.runs)
        self.lessons += 1
        contexts = _contexts(outcome)

        def of(rows: NDArray[np.bool_]) -> tuple[list[Hashable], list[int]]:
            return list(compress(outcome.ids, rows)), contexts[rows].tolist()

        # A slot past the end of a copy or of the answer gains nothing, however sure its source is.
        copies = copy_survivals = None
        if self.copies and outcome.copies and (rounds := outcome.copied(self._width)):
            copies, own = np.zeros((len(contexts), self._width)), of(looked := outcome.copies.looked)
            copies[looked] = self.copies.judge(*own, rounds, learns=learns, steps=steps)
            copy_survivals = within(within(survival(copies), outcome.copies.lengths), outcome.useful_slots)
            # Short steps meet one long copy again and again, where a step that verified it would meet it once.
            chances = copy_survivals[looked]
            worth = (1 + outcome.gained[looked]) / (1 + chances.sum(axis=1))
            self.copies.yields.add(*own, as_blocks(chances), runs[looked], worth)
        if not (rounds := outcome.drafted()):
            return
        own = of(drafted := outcome.has_drafts)
        drafts = self.drafter.judge(*own, rounds, learns=learns, steps=steps)
        survivals = np.zeros((len(contexts), self._width))
        survivals[drafted, : drafts.shape[1]] = survival(drafts)
        survivals = within(survivals, outcome.useful_slots)[drafted]
        if copies is None or copy_survivals is None:
            self.drafter.yields.add(*own, as_blocks(survivals))
        else:
            alone = copy_survivals[drafted]
            together = np.where(prefers_copy(copies[drafted], drafts, price)[:, None], alone, survivals)
            self.drafter.yields.add(*own, as_blocks(together) - as_blocks(alone))


def _contexts(outcome: Outcome) -> NDArray[np.integer]:
    return np.zeros(len(outcome.ids), np.intp) if outcome.contexts is None else outcome.contexts
