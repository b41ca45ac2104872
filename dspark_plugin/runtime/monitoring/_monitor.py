"""From verified steps to metrics and alarms."""

import logging
from collections import defaultdict, deque
from collections.abc import Callable

import numpy as np

from dspark_plugin.runtime.monitoring._alarms import AlarmLog
from dspark_plugin.runtime.monitoring._counters import count_rounds
from dspark_plugin.runtime.monitoring._metrics import MetricUpdates
from dspark_plugin.runtime.monitoring._scores import Reliability
from dspark_plugin.runtime.monitoring._speed import SpeedUp
from dspark_plugin.scheduler import Cause, Controller, Outcome, Watchdog, survival
from dspark_plugin.scheduler.cost import Graphs, Samples, StepSample, Timing

logger = logging.getLogger(__name__)

_STEPS_PER_REPORT = 16
_STEPS_IN_FLIGHT = 4
_SCORED_ROUNDS_PER_STEP = 32
_SCORED_LABELS = 5000
"""The memory of the calibration's scores."""
_DRIFTED_ECE, _RESTORED_ECE = 0.1, 0.05
"""Beyond what chance gives, these raise and clear the alarm for calibration."""
_TIMED_STEPS_KEPT = 512


class Monitor:
    """With no controller, as where an engine takes only whole blocks, it still counts and watches acceptance.

    Steps are reported a few at a time. A step in which a request ends is reported at once, with all before it, so
    whoever has an answer finds it in the metrics. So is an alarm or an error.
    """

    def __init__(
        self,
        controller: Controller | None,
        slots: int,
        graphs: Graphs | None = None,
        length_limit: tuple[int, str] | None = None,
    ) -> None:
        """`slots` are those of the longest block. `length_limit` is a context, and what to log once one passes it."""
        self.host_seconds = 0.0
        """The planner adds its own time here. Plain decoding would not spend it."""
        self.more_gauges: Callable[[], MetricUpdates] = dict
        self._controller, self._slots = controller, slots
        self._graphs, self._length_limit = graphs or Graphs(), length_limit
        self._watchdog = controller.watchdog if controller else Watchdog()
        self._speed_up = SpeedUp(controller) if controller else None
        self._reliability, self._log = Reliability(_SCORED_LABELS), AlarmLog()
        self._unreported: list[Outcome] = []
        self._unpriced: deque[StepSample] = deque(maxlen=_TIMED_STEPS_KEPT)
        self._step_seconds: deque[float] = deque(maxlen=_TIMED_STEPS_KEPT)
        self._raised = dict.fromkeys(Cause, False)
        self._steps = self._timed_steps = self._nan_rounds = self._prompt_steps = 0
        self._ece = np.nan
        self._drifted = self._falls_back = self._has_logged = False

    def report_promptly(self) -> None:
        """Report each of the next few steps at once, so that none that is now in flight is counted much later."""
        self._prompt_steps = _STEPS_IN_FLIGHT

    def observe(self, outcome: Outcome, errors: int = 0) -> MetricUpdates:
        """Call once the controller has seen the step. `errors` are the planner's since the last. This never raises."""
        report: MetricUpdates = defaultdict(float)
        try:
            self._unpriced += outcome.timed
            if len(outcome.ids):
                self._steps += 1
                self._unreported.append(outcome)
            refreshes = bool(len(outcome.ids)) and self._steps % _STEPS_PER_REPORT == 0
            if refreshes or outcome.ends_a_request or outcome.overruns or self._prompt_steps or errors:
                self._prompt_steps = max(self._prompt_steps - 1, 0)
                self._count_steps(report)
                report |= self.more_gauges()
            if refreshes:
                self._refresh_gauges(report)
            self._watch(outcome, report)
        except Exception:
            errors += 1
            if not self._has_logged:
                logger.exception("DSpark's monitoring failed. Serving is unaffected, but its metrics are incomplete.")
            self._has_logged = True
        if errors:
            report["dspark_controller_errors_total"] += errors
        return dict(report)

    def _count_steps(self, report: MetricUpdates) -> None:
        alike = defaultdict(list)
        for outcome in self._unreported:
            alike[outcome.layout, len(outcome.ids), outcome.overruns].append(outcome)
            report["dspark_steps_total"] += 1
            if outcome.replayed:
                report["dspark_replayed_steps_total"] += 1
            if outcome.dropped_upkeep:
                report["dspark_dormant_steps_total"] += 1
            if outcome.light_pass and self._controller:
                report["dspark_shortlist_steps_total"] += outcome.light_pass.shortlisted
                is_short = outcome.light_pass.slots < self._controller.abilities.block_size
                report["dspark_short_pass_steps_total"] += is_short
        self._unreported = []
        for steps in alike.values():
            joined = Outcome.join(steps)
            count_rounds(joined, self._slots, report)
            if self._length_limit and joined.each_context.max() > self._length_limit[0]:
                logger.warning("%s", self._length_limit[1])
                self._length_limit = None
            if self._speed_up:
                self._speed_up.count(joined, steps=len(steps), requests=len(steps[0].ids) + steps[0].overruns)
            if self._controller and (rounds := joined.drafter_rounds()):
                stride = -(-len(rounds) // (_SCORED_ROUNDS_PER_STEP * len(steps)))
                some = slice(self._steps % stride, None, stride)
                confidences = self._controller.sources.drafter.calibration.confidences(
                    rounds.logits[some], rounds.kinds[some]
                )
                self._reliability.add(survival(confidences), rounds.verify_lens[some], rounds.accepted[some])

    def _refresh_gauges(self, report: MetricUpdates) -> None:
        self._ece, report["dspark_calibration_brier"], by_chance = self._reliability.scores()
        report["dspark_calibration_ece"] = self._ece
        self._drifted = bool(self._ece - by_chance > (_RESTORED_ECE if self._drifted else _DRIFTED_ECE))
        timed = list(self._unpriced)
        self._unpriced.clear()
        if not (self._controller and self._speed_up):
            return
        report.update(self._speed_up.refresh(timed, self.host_seconds))
        # A step in which every request has run past its end is timed too, and is not counted.
        samples = [sample for sample in timed if sample.timing is Timing.DECODE][: self._steps - self._timed_steps]
        if not samples:
            return
        self._timed_steps += len(samples)
        seconds = [sample.seconds for sample in samples]
        self._step_seconds += seconds
        report["dspark_timed_steps_total"], report["dspark_step_seconds_total"] = len(samples), sum(seconds)
        report["dspark_step_p99_seconds"] = sorted(self._step_seconds)[int(0.99 * len(self._step_seconds))]
        tokens, requests, lookups = np.array([(each.tokens, each.requests, each.lookups) for each in samples]).T
        in_tree_graphs = tokens * np.array([each.branched for each in samples]) * bool(self._graphs.widths)
        if (sizes := np.where(in_tree_graphs, tokens, self._graphs.graph_tokens(tokens, requests))).any():
            report["dspark_graph_steps_total"] = int(np.count_nonzero(sizes))
            report["dspark_graph_padding_tokens_total"] = int((sizes - tokens)[sizes > 0].sum())
        if self._controller.prices_steps:
            cost = self._controller.cost
            predicted = (
                self._controller.pace * Samples.of(samples, cost).predicted_by(cost) + lookups * cost.lookup_seconds
            )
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
