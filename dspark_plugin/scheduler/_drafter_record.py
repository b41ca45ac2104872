"""How often a drafter's tokens have been right, and whether one drafter is worse than another beyond chance."""

import math
from collections.abc import Collection, Hashable

import numpy as np

from dspark_plugin.scheduler import _tuning as tuning
from dspark_plugin.scheduler._outcome import Outcome


class DrafterRecord:
    """It counts drafts that followed only right ones, so the share that was right hardly depends on the budget."""

    def __init__(self, leave_out: Collection[Hashable] = ()) -> None:
        self._leave_out = frozenset(leave_out)
        self._by_request: dict[Hashable, tuple[int, int]] = {}
        """Right drafts, and judged ones. The request that drafted last is last."""
        self.running: Collection[Hashable] = ()

    def observe(self, outcome: Outcome) -> None:
        self.running = outcome.ids or self.running
        known, right = (each[: tuning.ROUNDS_PER_STEP].tolist() for each in outcome.drafter_labels())
        for request, own_known, own_right in zip(outcome.ids, known, right, strict=False):
            if own_known and request not in self._leave_out:
                was_right, judged = self._by_request.pop(request, (0, 0))
                self._by_request[request] = was_right + own_right, judged + min(own_right + 1, own_known)
        while len(self._by_request) > tuning.REQUESTS_ON_RECORD:
            del self._by_request[next(iter(self._by_request))]

    @property
    def is_full(self) -> bool:
        return len(self._by_request) >= tuning.REQUESTS_ON_RECORD

    def rate(self) -> tuple[float, float] | None:
        """The share that was right and its standard error, once there is enough to tell.

        The drafts of one request are alike, so the error is taken over requests.
        """
        right, judged = np.array([*self._by_request.values()], float).reshape(-1, 2).T
        if len(judged) < tuning.FEWEST_REQUESTS_TO_JUDGE or judged.sum() < tuning.FEWEST_DRAFTS_TO_JUDGE:
            return None
        rate = right.sum() / judged.sum()
        variance = max(len(judged) * np.var(right - rate * judged, ddof=1), rate * (1 - rate) * judged.sum())
        return float(rate), math.sqrt(variance) / float(judged.sum())

    def is_worse_than(self, earlier: tuple[float, float] | None) -> bool:
        """With no earlier rate, only a drafter that hardly works is."""
        if (own := self.rate()) is None:
            return False
        before, its_error = earlier or (tuning.POOR_ACCEPTANCE, 0.0)
        return before - own[0] > tuning.ERRORS_TO_GO_BACK * math.hypot(own[1], its_error)
