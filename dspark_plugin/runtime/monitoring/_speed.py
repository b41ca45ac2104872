"""How much longer recent traffic would have taken with no drafts."""

import math
import statistics
from collections import deque

import numpy as np

from dspark_plugin.runtime.monitoring._guard import GuardedController
from dspark_plugin.runtime.monitoring._metrics import MetricUpdates
from dspark_plugin.scheduler import Outcome, tuning
from dspark_plugin.scheduler.confidence import Kind
from dspark_plugin.scheduler.cost import Load, Samples, StepSample, Timing

_MEMORY_SECONDS = 30.0  # of a busy engine
_STANDARD_ERRORS = 2  # for 95% confidence
_UNTIMED_ERROR = 0.05
"""A share of the estimate, for what no clock here can see: how the engine's own path for speculation, and a batch with
other members, differ from plain decoding. About that much was left against a plain server on a CPU."""


class SpeedUp:
    """All of an engine's busy time is counted: prefill, the drafter's upkeep, and steps past a request's end.

    Against it stand the same prefills, and a share of a plain step for each token that came out. This server's
    plain steps include the plugin's own work, which plain decoding would not do, so that is taken out of their price.
    """

    def __init__(self, guard: GuardedController) -> None:
        self._guard = guard
        self.observing_seconds = self._controller_seconds_before = 0.0
        """The host's time in observing all steps so far."""
        self._own_seconds: deque[float] = deque(maxlen=tuning.PLAIN_SAMPLES)  # of the last plain steps
        self._steps: list[tuple[int, float, float, int]] = []  # a `Load`, and the tokens that came out
        self._plain = self._busy = self._plain_error = 0.0

    def count(self, outcome: Outcome) -> None:
        if (rounds := len(outcome.ids)) and outcome.contexts is not None:
            requests = rounds + outcome.overruns
            context = int(outcome.contexts.sum()) * requests / rounds
            sampled = 0 if outcome.kinds is None else outcome.kinds.tolist().count(Kind.SAMPLED) / rounds
            self._steps.append((requests, context, sampled, outcome.delivered))

    def refresh(self, timed: list[StepSample]) -> MetricUpdates:
        """`timed` are the steps since the last call. With no plain step timed at this load, nothing is known."""
        steps, self._steps, live = self._steps, [], self._guard.controller.live_cost
        if not (steps and timed):
            return {}
        self._note_own_work(timed, len(steps))
        requests, contexts, sampled, tokens = np.array(steps).T
        load = Load(requests.mean(), contexts.mean(), sampled.mean())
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

    def _note_own_work(self, timed: list[StepSample], steps: int) -> None:
        """The host's work lengthens a step only while the device waits for it. With overlap, that may be never."""
        so_far = self._guard.planning_seconds + self.observing_seconds
        controller, self._controller_seconds_before = (so_far - self._controller_seconds_before) / steps, so_far
        plain = (sample for sample in timed if sample.is_plain and sample.timing is Timing.DECODE)
        self._own_seconds += (min(each.worker_seconds + controller, each.seconds_before_target) for each in plain)
