"""Noticing that drafting has gone wrong, and that it has come right again."""

import enum
import math
from collections import deque

import numpy as np

from dspark_plugin.scheduler._step import Outcome
from dspark_plugin.scheduler._trials import Intent

# Page's test on the first slot of each block: a healthy rate of acceptance against a fifth of it. Healthy is this
# rate or, if it is more, this share of the drafter's usual one. With no history, 61 rejections in a row are an alarm.
_HEALTHY, _SHARE_OF_USUAL, _COLLAPSED = 0.15, 0.35, 0.2
_SUSPECT, _CERTAIN, _RECOVERED = 1.5, 8.0, 4.0  # log-likelihood ratios
_USUAL_MEMORY, _USUAL_AFTER = 2000, 100  # labels
# A doubt is settled with probes on every other step, from an allowance that refills by one in this many steps.
_ALLOWANCE, _REFILL_STEPS = 80, 500
# Otherwise probes are an eighth of the fallback's age apart, within these steps. The middle number is the least
# for a drafter that has never worked.
_SOONEST, _UNPROVEN, _LATEST = 8, 100, 200

_CLEAN_ROUNDS = 32
_LATENCY_WINDOW, _SLOW_STEPS, _FAST_PROBES = 300, 4, 4  # four steps in 300 are over one in a hundred


class Cause(enum.StrEnum):
    ACCEPTANCE = "acceptance"
    NAN = "nan"
    LATENCY = "latency"
    CALIBRATION = "calibration"


class _Acceptance:
    def __init__(self) -> None:
        self.collapsed = False
        self.usual = self.recent = 0.0
        self._labels = self._seen = self._passed = 0
        self._evidence = 0.0  # for the state that it is not in

    @property
    def proven(self) -> bool:
        return self._labels >= _USUAL_AFTER and self.usual >= _HEALTHY

    @property
    def in_doubt(self) -> bool:
        """Not for a rate between the two, which would take many probes to settle, and is merely poor."""
        if self.collapsed:
            return self._evidence > _SUSPECT / 3 and self.recent >= self._healthy
        return self._evidence > _SUSPECT and self.recent <= _COLLAPSED * self._healthy

    @property
    def _healthy(self) -> float:
        return max(_HEALTHY, _SHARE_OF_USUAL * self.usual * self.proven)

    def update(self, labels: int, accepted: int) -> None:
        healthy, worse = self._healthy, accepted * math.log(_COLLAPSED)
        worse += (labels - accepted) * math.log((1 - _COLLAPSED * healthy) / (1 - healthy))
        if not self._evidence:
            self._seen = self._passed = 0
        self._seen, self._passed = self._seen + labels, self._passed + accepted
        self.recent = self._passed / self._seen
        self._evidence = max(self._evidence + (-worse if self.collapsed else worse), 0.0)
        if self._evidence > (_RECOVERED if self.collapsed else _CERTAIN):
            self.collapsed, self._evidence = not self.collapsed, 0.0
        if not self.collapsed:
            self._labels = min(self._labels + labels, _USUAL_MEMORY)
            self.usual += min(labels / self._labels, 1) * (accepted / labels - self.usual)


class _Latency:
    """Of steps that draft: a plain step is already as short as the plugin can make one."""

    def __init__(self, limit_seconds: float) -> None:
        self.over = False
        self.fast_probes = self._steps = 0
        self._limit_seconds = limit_seconds
        self._slow: deque[int] = deque(maxlen=_SLOW_STEPS)

    def update(self, seconds: float) -> None:
        self._steps += 1
        if seconds > self._limit_seconds:
            self._slow.append(self._steps)
            self.fast_probes = 0
            self.over |= len(self._slow) == _SLOW_STEPS and self._steps - self._slow[0] < _LATENCY_WINDOW
        elif self.over:
            self.fast_probes += 1
            if self.fast_probes == _FAST_PROBES:
                self.over, self.fast_probes = False, 0
                self._slow.clear()


class Watchdog:
    def __init__(self, block_size: int, max_p99_step_ms: float | None = None) -> None:
        self.acceptance = _Acceptance()
        self.nan_rounds = 0
        self._latency = _Latency(math.inf if max_p99_step_ms is None else max_p99_step_ms / 1000)
        self._first_slots = Intent(draft=True, share=1 / block_size)
        self._mostly_nan = False
        self._clean_rounds = _CLEAN_ROUNDS
        self._age = self._waited = 0
        self._allowance: float = _ALLOWANCE

    @property
    def alarms(self) -> dict[Cause, bool]:
        return {
            Cause.ACCEPTANCE: self.acceptance.collapsed,
            Cause.NAN: self._clean_rounds < _CLEAN_ROUNDS,
            Cause.LATENCY: self._latency.over,
        }

    @property
    def falls_back(self) -> bool:
        """A few requests that overflow get no budget, and are no reason to slow the rest."""
        return self.acceptance.collapsed or self._mostly_nan or self._latency.over

    def observe(self, outcome: Outcome) -> bool:
        """Returns whether the step's blocks are fit to learn from."""
        self._age *= self.falls_back
        for sample in outcome.timed:
            if sample.drafted:
                self._latency.update(sample.seconds)
        if not (blocks := int(np.count_nonzero(outcome.proposed))):
            return True
        labelled = outcome.label_lens > 0
        if outcome.confidence_logits is not None:
            nans = 0
            if math.isnan(outcome.confidence_logits.max()):
                broken = np.isnan(outcome.confidence_logits).any(axis=1) & (outcome.proposed > 0)
                nans, labelled = int(broken.sum()), labelled & ~broken
            self.nan_rounds += nans
            self._mostly_nan = 2 * nans >= blocks
            self._clean_rounds = 0 if nans else self._clean_rounds + blocks
        if labels := int(np.count_nonzero(labelled)):
            self.acceptance.update(labels, int(np.count_nonzero(outcome.accepted[labelled])))
        return not self._mostly_nan

    def probe(self) -> Intent | None:
        """Call on each step that would not draft."""
        self._age += 1
        self._waited += 1
        self._allowance = min(self._allowance + 1 / _REFILL_STEPS, _ALLOWANCE)
        doubt = not self._mostly_nan and (self._latency.fast_probes if self._latency.over else self.acceptance.in_doubt)
        if doubt and self._waited >= 2 and self._allowance >= 1:
            self._allowance -= 1
        else:
            soonest = _UNPROVEN if self.acceptance.collapsed and not self.acceptance.proven else _SOONEST
            if not self.falls_back or self._waited < min(max(self._age // 8, soonest), _LATEST):
                return None
        self._waited = 0
        return Intent(draft=True) if self._latency.over else self._first_slots
