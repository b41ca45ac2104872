"""When the drafter has lost for so long that its upkeep is no longer worth paying for.

A request that is admitted while the drafter is dormant never gets its drafts, and keeps to a part of the prefix cache
of its own. So falling dormant and waking each cost one more prefill of every prefix that is in use.
"""

from dspark_plugin.scheduler import _tuning as tuning
from dspark_plugin.scheduler._step import StepShape


class Dormancy:
    def __init__(self) -> None:
        self._is_dormant, self._steps_between_probes = False, tuning.STEPS_TO_FALL_DORMANT
        self._wanted_steps = 0
        # These count from when the drafter last paid, fell dormant or was tried.
        self._steps = self._tokens = self._hit_tokens = self._longest_hit = 0

    @property
    def admits_dormant(self) -> bool:
        """While the drafter is dormant, a request is still admitted awake now and then, so that it can be tried."""
        would_prefill_again = self._longest_hit > tuning.TRIAL_SHARE * self._tokens
        return self._is_dormant and (self._steps < self._steps_between_probes or would_prefill_again)

    def count_step(self, shape: StepShape, *, drafter_would_pay: bool) -> None:
        self._wanted_steps = (self._wanted_steps + 1) * drafter_would_pay
        if self._wanted_steps >= tuning.STEPS_TO_WAKE:
            self._is_dormant, self._steps_between_probes = False, tuning.STEPS_TO_FALL_DORMANT
            return self._start_counting()
        if self._is_dormant and len(shape.dormant) < shape.anchors:  # a probe is running
            if self._steps >= self._steps_between_probes:
                self._steps_between_probes = min(2 * self._steps_between_probes, tuning.MAX_STEPS_BETWEEN_PROBES)
            return self._start_counting()
        self._steps += 1
        self._tokens += shape.anchors + shape.joined_tokens - shape.joined_cached_tokens
        self._hit_tokens += shape.joined_cached_tokens
        self._longest_hit = max(self._longest_hit, shape.joined_cached_tokens)
        if not self._is_dormant and self._steps >= tuning.STEPS_TO_FALL_DORMANT:
            # The upkeep that was wasted must first have cost as much as the prefixes that would be lost.
            self._is_dormant = tuning.UPKEEP_SHARE * self._tokens >= min(self._hit_tokens, tuning.CACHED_TOKENS_IN_USE)
            if self._is_dormant:
                self._start_counting()
        return None

    def _start_counting(self) -> None:
        self._steps = self._tokens = self._hit_tokens = self._longest_hit = 0
