"""Noticing that drafting has gone wrong, and that it has come right again."""

import enum
import math
from collections import deque

import numpy as np

from dspark_plugin.scheduler import _tuning as tuning
from dspark_plugin.scheduler._change import ChangeTest
from dspark_plugin.scheduler._outcome import Outcome
from dspark_plugin.scheduler.cost import Timing

_PERCENT = 100


class Cause(enum.StrEnum):
    ACCEPTANCE = "acceptance"
    NAN = "nan"
    LATENCY = "latency"
    CALIBRATION = "calibration"


class _Acceptance:
    """Tests whether first drafts are accepted at the lowest rate that is healthy, or have collapsed from there."""

    def __init__(self) -> None:
        self.collapsed = False
        self.usual = self.recent = 0.0
        self.change = ChangeTest(upwards=False)
        self._labels = self._accepted = 0
        self._all_labels = self._all_accepted = 0

    @property
    def never_worked(self) -> bool:
        """It has done poorly from the start, and the alarm may yet go up."""
        poor = self._all_accepted < tuning.POOR_ACCEPTANCE * self._all_labels
        return poor and self._all_labels < tuning.USUAL_ACCEPTANCE_LABELS and not self.collapsed

    @property
    def proven(self) -> bool:
        return self.usual >= tuning.POOR_ACCEPTANCE

    @property
    def suspect(self) -> bool:
        return self.collapsed or self.never_worked or self.change.evidence > tuning.SURE / 2

    def update(self, labels: int, accepted: int) -> None:
        if not self.change.evidence:
            self._labels = self._accepted = 0
        self._labels, self._accepted = self._labels + labels, self._accepted + accepted
        self.recent = self._accepted / self._labels
        self._all_labels, self._all_accepted = self._all_labels + labels, self._all_accepted + accepted
        healthy = max(tuning.POOR_ACCEPTANCE, tuning.SHARE_OF_USUAL * self.usual)
        rate = healthy / (healthy + (1 - healthy) * math.exp(tuning.CHANGE_LOG_ODDS * self.collapsed))
        if self.change.add(accepted, [rate], times=labels):
            self.collapsed = not self.collapsed
            self.change = ChangeTest(upwards=self.collapsed)
        if not self.collapsed:
            self.usual -= math.expm1(-labels / tuning.USUAL_ACCEPTANCE_LABELS) * (accepted / labels - self.usual)


class _Latency:
    """Counts slow steps among those that draft. A plain step is already as short as the plugin can make one."""

    def __init__(self, limit_seconds: float) -> None:
        self.over = False
        self.fast_probes = self._steps = 0
        self.limit_seconds = limit_seconds
        self._slow: deque[int] = deque(maxlen=tuning.SLOW_STEPS)

    def update(self, seconds: float) -> None:
        self._steps += 1
        if seconds > self.limit_seconds:
            self._slow.append(self._steps)
            self.fast_probes = 0
            since = len(self._slow) - 1
            self.over |= since == tuning.SLOW_STEPS - 1 and self._steps - self._slow[0] < _PERCENT * since
        elif self.over:
            self.fast_probes += 1
            if self.fast_probes == tuning.SLOW_STEPS:
                self.over, self.fast_probes = False, 0
                self._slow.clear()


class Watchdog:
    def __init__(self) -> None:
        self.latency = _Latency(math.inf)
        self.nan_rounds = 0
        self.forget_drafter()

    def forget_drafter(self) -> None:
        self.acceptance = _Acceptance()
        self._mostly_nan = False
        self._clean_steps = tuning.CLEAN_STEPS

    def limit_steps(self, max_p99_step_ms: float | None) -> None:
        """A new limit is judged afresh."""
        if (seconds := math.inf if max_p99_step_ms is None else max_p99_step_ms / 1000) != self.latency.limit_seconds:
            self.latency = _Latency(seconds)

    @property
    def alarms(self) -> dict[Cause, bool]:
        return {
            Cause.ACCEPTANCE: self.acceptance.collapsed,
            Cause.NAN: self._clean_steps < tuning.CLEAN_STEPS,
            Cause.LATENCY: self.latency.over,
        }

    @property
    def falls_back(self) -> bool:
        """Whether the drafter should stop. NaN counts only in most of a batch, since such a block gets no budget."""
        return self.acceptance.collapsed or self._mostly_nan or self.latency.over

    @property
    def suspicion(self) -> float:
        """The odds, from 1 up, that an alarm is about to go up or come down."""
        # A drafter that never worked starts out suspect, since drafting soon stops and brings no more evidence.
        beforehand = tuning.SURE / 2 * self.acceptance.never_worked
        return math.exp(beforehand + self.acceptance.change.evidence + self.latency.fast_probes)

    def observe(self, outcome: Outcome) -> None:
        for sample in outcome.timed if self.latency.limit_seconds < math.inf else ():
            if not sample.is_plain and sample.timing is Timing.DECODE:
                self.latency.update(sample.seconds)
        if not (blocks := int(np.count_nonzero(outcome.has_drafts))):
            return
        label_lens, accepted = outcome.drafter_labels()
        if outcome.confidence_logits is not None:
            nans = 0
            if math.isnan(outcome.confidence_logits.max()):
                broken = np.isnan(outcome.confidence_logits).any(axis=1) & outcome.has_drafts
                nans, label_lens, accepted = int(broken.sum()), label_lens[~broken], accepted[~broken]
            self.nan_rounds += nans
            self._mostly_nan = 2 * nans >= blocks
            self._clean_steps = 0 if nans else self._clean_steps + 1
        if labels := int(np.count_nonzero(label_lens)):
            self.acceptance.update(labels, int(np.count_nonzero(accepted)))
