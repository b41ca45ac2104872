"""What passes that only prefill add to each decode step.

Most of a prefill's time comes with its request, and no plan changes that. But prompts that arrive during one step share
a pass, so with longer steps the target's weights are read less often. For arrivals at random, the part that comes with
each step is a pass's fixed time, times the chance that the pass is shared.
"""

from collections.abc import Iterable

from dspark_plugin.scheduler import tuning
from dspark_plugin.scheduler.cost import StepSample, Timing


class SharedPrefills:
    def __init__(self) -> None:
        self._shared_per_step = 0.0
        self._shortest_pass_seconds: float | None = None
        """It stands for a pass's fixed time. A cost curve that was fitted at one load cannot tell that."""

    @property
    def seconds_per_step(self) -> float:
        return self._shared_per_step * (self._shortest_pass_seconds or 0.0)

    def count_step(self, *, prompts: int, passes: int) -> None:
        """Both came since the last step. Prompts that arrive during one pass get another, so there may be several."""
        shared = min(passes, max(prompts - passes, 0))
        self._shared_per_step += (shared - self._shared_per_step) / tuning.PREFILL_MEMORY_STEPS

    def add_times(self, timed: Iterable[StepSample]) -> None:
        for sample in timed:
            if sample.timing is not Timing.OTHER and sample.seconds > 0:
                self._shortest_pass_seconds = min(sample.seconds, self._shortest_pass_seconds or sample.seconds)
