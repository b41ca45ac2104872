"""The one way in which a change is noticed."""

import math
from collections.abc import Iterable

from dspark_plugin.scheduler import _tuning as tuning


class ChangeTest:
    """Page's test: whether labels have become more often true than their chances say, or less often."""

    def __init__(self, *, upwards: bool) -> None:
        self._shift = tuning.CHANGE_LOG_ODDS * (1 if upwards else -1)
        self.evidence = 0.0
        """The log-likelihood ratio of the labels since the likeliest moment for the change."""

    def add(self, true_labels: int, chances: Iterable[float], *, times: int = 1) -> bool:
        """Each chance stands for `times` labels. Returns whether the change is now sure, and if so starts afresh."""
        rise = math.expm1(self._shift)
        expected = times * sum([math.log1p(chance * rise) for chance in chances])
        evidence = max(self.evidence + true_labels * self._shift - expected, 0.0)
        self.evidence = evidence if evidence < tuning.SURE else 0.0
        return evidence >= tuning.SURE
