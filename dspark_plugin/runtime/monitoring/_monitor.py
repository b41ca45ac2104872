"""From each verified step to its metrics and alarms."""

import logging
import time
from collections import defaultdict, deque

import numpy as np

from dspark_plugin.runtime.monitoring._alarms import AlarmLog
from dspark_plugin.runtime.monitoring._guard import GuardedController
from dspark_plugin.runtime.monitoring._metrics import MetricUpdates
from dspark_plugin.runtime.monitoring._scores import Reliability
from dspark_plugin.runtime.monitoring._speed import SpeedUp
from dspark_plugin.scheduler import Cause, Outcome, Watchdog, survival
from dspark_plugin.scheduler.cost import Graphs, Samples, StepSample, Timing

logger = logging.getLogger(__name__)

_STEPS_PER_REFRESH = 16  # of the gauges that take work
_SCORED_ROUNDS, _SCORED_MEMORY = 32, 5000  # of each step; labels
_DRIFTED, _RESTORED = 0.1, 0.05  # ECE, beyond what chance gives
_TIMES_KEPT = 512  # steps


class Monitor:
    """With no controller, as where an engine takes only whole blocks, it still counts and watches acceptance."""

    def __init__(
        self,
        guard: GuardedController | None,
        slots: int,
        graphs: Graphs | None = None,
        length_limit: tuple[int, str] | None = None,
    ) -> None:
        """`slots` are those of the longest block. `length_limit` is a context, and what to log once one passes it."""
        self._guard, self._graphs, self._length_limit = guard, graphs or Graphs(), length_limit
        self._controller = guard.controller if guard else None
        self._watchdog = guard.controller.watchdog if guard else Watchdog()
        self._reliability, self._log = Reliability(_SCORED_MEMORY), AlarmLog()
        self._positions = np.arange(slots)
        self._raised = dict.fromkeys(Cause, False)
        self._times: deque[float] = deque(maxlen=_TIMES_KEPT)
        self._unpriced: list[StepSample] = []
        self._speed_up = SpeedUp(guard) if guard else None
        self._steps = self._timed_steps = self._nan_rounds = 0
        self._ece = np.nan
        self._drifted = self._falls_back = self._failed = False

    def observe(self, outcome: Outcome) -> MetricUpdates:
        """Hand the step to the controller, and report on it. This never raises."""
        report: MetricUpdates = defaultdict(float)
        started = time.perf_counter()
        try:
            try:
                self._measure(outcome, report)  # first, so that predictions are judged before they learn from it
            finally:
                if self._guard:
                    self._guard.observe(outcome)
            self._watch(outcome, report)
        except Exception:
            report["dspark_controller_errors_total"] += 1
            if not self._failed:
                logger.exception("DSpark's monitoring failed. Serving is unaffected, but its metrics are incomplete.")
            self._failed = True
        if self._guard and (errors := self._guard.take_errors()):
            report["dspark_controller_errors_total"] += errors
        if self._speed_up:
            self._speed_up.observing_seconds += time.perf_counter() - started
        return dict(report)

    def _measure(self, outcome: Outcome, report: MetricUpdates) -> None:
        if self._speed_up:
            self._unpriced += outcome.timed
            self._speed_up.count(outcome)
        if not (rounds := len(outcome.proposed)):
            del self._unpriced[:-_TIMES_KEPT]  # a server may do nothing but prefill
            return
        self._steps += 1
        if self._length_limit and outcome.contexts is not None and outcome.contexts.max() > self._length_limit[0]:
            logger.warning("%s", self._length_limit[1])
            self._length_limit = None
        report["dspark_steps_total"], report["dspark_rounds_total"] = 1, rounds
        if outcome.replayed:
            report["dspark_replayed_steps_total"] = 1
        if plain := rounds - int(np.count_nonzero(outcome.proposed)):
            report["dspark_plain_rounds_total"] = plain
        if plain < rounds:
            self._count_drafts(outcome, report)
        if self._steps % _STEPS_PER_REFRESH == 0:
            self._refresh(report)

    def _count_drafts(self, outcome: Outcome, report: MetricUpdates) -> None:
        gained, useful = outcome.gained, outcome.useful_slots
        reached = np.minimum(outcome.label_lens, gained + 1).clip(gained, useful)
        lengths = np.array([outcome.verify_lens, reached, gained])
        by_position = (lengths[..., None] > self._positions).sum(axis=1).tolist()
        for name, counts in zip(("verified", "reached", "accepted"), by_position, strict=True):
            report.update({f"dspark_position_{name}_total:{at}": count for at, count in enumerate(counts, 1) if count})
        verified, accepted = sum(by_position[0]), sum(by_position[2])
        report.update(
            dspark_proposed_tokens_total=int(outcome.proposed.sum()),
            dspark_budget_tokens_total=int(outcome.budgets.sum()),
            dspark_verified_tokens_total=verified,
            dspark_accepted_tokens_total=accepted,
            dspark_wasted_tokens_total=max(verified - accepted, 0),
        )
        if outcome.copies is not None:
            report["dspark_copied_tokens_total"] = int(outcome.of_copies(outcome.verify_lens).sum())
            report["dspark_copied_accepted_tokens_total"] = int(outcome.of_copies(gained).sum())
        if self._controller and (drafted := outcome.drafted()):
            some = slice(self._steps % (stride := -(-len(drafted.kinds) // _SCORED_ROUNDS)), None, stride)
            confidences = self._controller.calibration.confidences(drafted.logits[some], drafted.kinds[some])
            self._reliability.add(survival(confidences), drafted.verify_lens[some], drafted.accepted[some])

    def _refresh(self, report: MetricUpdates) -> None:
        self._ece, report["dspark_calibration_brier"], by_chance = self._reliability.scores()
        report["dspark_calibration_ece"] = self._ece
        self._drifted = bool(self._ece - by_chance > (_RESTORED if self._drifted else _DRIFTED))
        timed, self._unpriced = self._unpriced, []
        report.update(self._speed_up.refresh(timed) if self._speed_up else {})
        # A step in which every request has run past its end is timed too, and is not counted.
        samples = [sample for sample in timed if sample.timing is Timing.DECODE][: self._steps - self._timed_steps]
        if not (self._controller and samples):
            return
        self._timed_steps += len(samples)
        seconds = [sample.seconds for sample in samples]
        self._times += seconds
        report["dspark_timed_steps_total"], report["dspark_step_seconds_total"] = len(samples), sum(seconds)
        report["dspark_step_p99_seconds"] = sorted(self._times)[int(0.99 * len(self._times))]
        tokens, requests = np.array([(sample.tokens, sample.requests) for sample in samples]).T
        if (sizes := self._graphs.graph_tokens(tokens, requests)).any():
            report["dspark_graph_steps_total"] = int(np.count_nonzero(sizes))
            report["dspark_graph_padding_tokens_total"] = int((sizes - tokens)[sizes > 0].sum())
        if self._controller.prices_steps:
            cost = self._controller.cost
            predicted = self._controller.pace * Samples.of(samples, cost).predicted_by(cost)
            report["dspark_predicted_step_seconds_total"] = float(predicted.sum())
            report["dspark_step_error_seconds_total"] = float(np.abs(predicted - seconds).sum())

    def _watch(self, outcome: Outcome, report: MetricUpdates) -> None:
        watchdog = self._watchdog
        if not self._controller:
            watchdog.observe(outcome)
        if watchdog.nan_rounds > self._nan_rounds:
            report["dspark_nan_rounds_total"] = watchdog.nan_rounds - self._nan_rounds
            self._nan_rounds = watchdog.nan_rounds
        falls_back = bool(self._controller and self._controller.falls_back)
        if falls_back != self._falls_back:
            report["dspark_fallback"], self._falls_back = int(falls_back), falls_back
        alarms = watchdog.alarms
        # A drafter that has failed outright is badly calibrated too, which would point away from the cause.
        alarms[Cause.CALIBRATION] = self._drifted and not (watchdog.acceptance.suspect or alarms[Cause.NAN])
        if alarms == self._raised:
            return
        for cause, raised in alarms.items():
            report[f"dspark_alarm:{cause}"] = int(raised)
            if raised > self._raised[cause]:
                self._log.raised(cause, watchdog, ece=self._ece, falls_back=falls_back)
            elif raised < self._raised[cause]:
                self._log.cleared(cause)
        self._raised = alarms
