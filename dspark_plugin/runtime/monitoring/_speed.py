"""How much longer recent traffic would have taken with no drafts."""

import math

import numpy as np

from dspark_plugin.runtime.monitoring._metrics import MetricUpdates
from dspark_plugin.scheduler import Controller, Outcome
from dspark_plugin.scheduler.confidence import Kind
from dspark_plugin.scheduler.cost import Load, Samples, StepSample, Timing

_MEMORY_SECONDS = 30.0  # of a busy engine


class SpeedUp:
    """All of an engine's busy time is counted: prefill, the drafter's upkeep, and steps past a request's end.

    Against it stand the same prefills, and a share of a plain step for each token that came out.
    """

    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._steps: list[tuple[int, float, float, int]] = []  # a `Load`, and the tokens that came out
        self._plain = self._busy = 0.0

    def count(self, outcome: Outcome) -> None:
        if (rounds := len(outcome.ids)) and outcome.contexts is not None:
            requests = rounds + outcome.overruns
            context = int(outcome.contexts.sum()) * requests / rounds
            sampled = 0 if outcome.kinds is None else outcome.kinds.tolist().count(Kind.SAMPLED) / rounds
            self._steps.append((requests, context, sampled, outcome.delivered))

    def refresh(self, timed: list[StepSample]) -> MetricUpdates:
        """`timed` are the steps since the last call. With no plain step timed at this load, nothing is known."""
        steps, self._steps, live = self._steps, [], self._controller.live_cost
        if not (steps and timed):
            return {}
        requests, contexts, sampled, tokens = np.array(steps).T
        load = Load(requests.mean(), contexts.mean(), sampled.mean())
        if live is None or live.times_known(load)[0] <= 1:
            self._plain = self._busy = 0.0
            return {"dspark_estimated_speedup": math.nan}
        plain_steps = live.model.seconds(
            requests=requests, tokens=requests, context_tokens=contexts, drafts=False, sampled=sampled
        )
        plain_steps *= live.pace * live.plain_error(load)
        plain, busy = float(plain_steps @ (tokens / requests)), sum(sample.seconds for sample in timed)
        for sample in timed:
            if sample.timing is Timing.PREFILL:
                decoding = Samples.of([sample], live.model).predicted_by(live.model).item() if sample.requests else 0.0
                plain += max(sample.seconds - live.pace * decoding, 0.0)
        kept = math.exp(-busy / _MEMORY_SECONDS)
        self._plain, self._busy = kept * self._plain + plain, kept * self._busy + busy
        return {
            "dspark_busy_seconds_total": busy,
            "dspark_estimated_plain_seconds_total": plain,
            "dspark_estimated_speedup": self._plain / self._busy,
        }
