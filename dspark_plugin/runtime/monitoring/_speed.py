"""How much longer recent traffic would have taken with no drafts."""

import math
import statistics
from collections import deque

import numpy as np

from dspark_plugin.runtime.monitoring._metrics import MetricUpdates
from dspark_plugin.scheduler import Controller, Outcome
from dspark_plugin.scheduler.confidence import Kind
from dspark_plugin.scheduler.cost import Load, Samples, StepSample, Timing

_MEMORY_SECONDS = 30.0  # of a busy engine
_PLAIN_STEPS_KEPT = 16
_STANDARD_ERRORS = 2  # for 95% confidence
_UNTIMED_ERROR = 0.05
"""A share of the estimate, for what no clock here can see: how the engine's own path for speculation, and a batch with
other members, differ from plain decoding. About that much was left against a plain server on a CPU."""


class SpeedUp:
    """All of an engine's busy time is counted: prefill, the drafter's upkeep, and steps past a request's end.

    Against it stand the same prefills, and a share of a plain step for each token that came out. This server's
    plain steps include the plugin's own work, which plain decoding would not do, so that is taken out of their price.
    """

    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._host_seconds_before = 0.0
        self._own_seconds: deque[float] = deque(maxlen=_PLAIN_STEPS_KEPT)  # of the last plain steps
        self._runs: list[tuple[int, float, float, int, int]] = []
        """For each run of like steps: a `Load`, the tokens that came out, and the number of steps."""
        self._plain = self._busy = self._plain_error = 0.0

    def count(self, outcome: Outcome, *, steps: int, requests: int) -> None:
        """The rounds of so many steps, each of which ran so many requests."""
        if outcome.contexts is not None:
            context_tokens = int(outcome.contexts.sum()) * requests / len(outcome.ids)
            sampled = outcome.each_kind.tolist().count(Kind.SAMPLED) / len(outcome.ids)
            self._runs.append((requests, context_tokens, sampled, outcome.delivered, steps))

    def refresh(self, timed: list[StepSample], host_seconds: float) -> MetricUpdates:
        """`timed` are the steps since the last call, and `host_seconds` the planner's time in all steps so far.

        With no plain step timed at this load, nothing is known.
        """
        runs, self._runs, live = self._runs, [], self._controller.live_cost
        if not (runs and timed):
            return {}
        table = np.array(runs)
        requests, contexts, sampled, tokens, steps = table.T
        self._note_own_work(timed, (host_seconds - self._host_seconds_before) / steps.sum())
        self._host_seconds_before = host_seconds
        load = Load(*(steps @ table[:, :3] / steps.sum()).tolist())
        if live is None or live.times_known(load)[0] <= 1:
            self._plain = self._busy = self._plain_error = 0.0
            return {"dspark_estimated_speedup": math.nan, "dspark_estimated_speedup_error": math.nan}
        plain_steps = live.model.seconds(
            requests=requests, tokens=requests, context_tokens=contexts, drafts=False, sampled=sampled
        )
        plain_steps *= live.pace * live.plain_error(load)
        plain_steps -= np.minimum(statistics.fmean(self._own_seconds or [0]), plain_steps / 2)
        plain, busy = float(plain_steps @ (tokens / requests)), sum(sample.seconds for sample in timed)
        # All steps share one price, so their errors add up and do not cancel.
        plain_error = _STANDARD_ERRORS * live.plain_noise(load) * plain
        for sample in timed:
            if sample.timing is Timing.PREFILL:
                decoding = Samples.of([sample], live.model).predicted_by(live.model).item() if sample.requests else 0.0
                plain += max(sample.seconds - live.pace * decoding, 0.0)
        kept = math.exp(-busy / _MEMORY_SECONDS)
        self._plain, self._busy = kept * self._plain + plain, kept * self._busy + busy
        self._plain_error = kept * self._plain_error + plain_error
        return {
            "dspark_busy_seconds_total": busy,
            "dspark_estimated_plain_seconds_total": plain,
            "dspark_estimated_speedup": self._plain / self._busy,
            "dspark_estimated_speedup_error": (self._plain_error + _UNTIMED_ERROR * self._plain) / self._busy,
        }

    def _note_own_work(self, timed: list[StepSample], planner_seconds: float) -> None:
        """The host's work lengthens a step only while the device waits for it. With overlap, that may be never."""
        plain = [sample for sample in timed if sample.is_plain and sample.timing is Timing.DECODE]
        self._own_seconds += [min(each.worker_seconds + planner_seconds, each.seconds_before_target) for each in plain]
