"""What the log says when an alarm goes up, and when it comes down."""

import logging
import math
import time

from dspark_plugin.scheduler import Cause, Watchdog

logger = logging.getLogger(__name__)

_QUIET_SECONDS = 3600


class AlarmLog:
    """One line for each alarm and one for its end. An alarm that comes back within the hour gets no more."""

    def __init__(self) -> None:
        self._logged_at = dict.fromkeys(Cause, -math.inf)
        self._open: set[Cause] = set()

    def raised(self, cause: Cause, watchdog: Watchdog, *, ece: float, falls_back: bool) -> None:
        if time.monotonic() - self._logged_at[cause] < _QUIET_SECONDS:
            return
        self._logged_at[cause] = time.monotonic()
        self._open.add(cause)
        action = " The server decodes plainly until probes show that this has passed." * falls_back
        logger.warning("DSpark alarm (%s): %s Output is still exact.%s", cause, _explain(cause, watchdog, ece), action)

    def cleared(self, cause: Cause) -> None:
        if cause in self._open:
            self._open.remove(cause)
            logger.warning("The DSpark alarm for %s has cleared.", cause)


def _explain(cause: Cause, watchdog: Watchdog, ece: float) -> str:
    acceptance = watchdog.acceptance
    if cause is Cause.NAN:
        return (
            "the drafter gives NaN. The usual cause is overflow in float16, so serve in bfloat16; "
            "otherwise its weights are damaged, which `dspark doctor` finds."
        )
    if cause is Cause.LATENCY:
        return (
            "over 1% of the steps that draft take longer than max_p99_step_ms. "
            "The load or the context has grown: admit fewer requests, or raise the limit."
        )
    if cause is Cause.CALIBRATION:
        return (
            f"the confidence head is off by {ece:.0%} (ECE), so the budget is badly spent. The traffic or its "
            "temperature differs from what it was calibrated on. Policy auto corrects that, unless learn is false; "
            "or run `dspark calibrate`."
        )
    if acceptance.proven:
        return (
            f"acceptance of the first draft has fallen from {acceptance.usual:.0%} to {acceptance.recent:.0%}. "
            "Likely causes: traffic unlike the drafter's training text, new weights in the target, or a drafter's "
            "cache that was not filled after a prefix-cache hit, a preemption or a KV transfer."
        )
    return (
        f"the drafter's first token is accepted {acceptance.recent:.0%} of the time. Likely causes: it was trained "
        "for another target, or its config has the wrong anchor layout or taps. "
        "Run `dspark doctor --target ... --drafter ...`. `dspark train` makes a drafter for this target, and "
        "copies alone need none."
    )
