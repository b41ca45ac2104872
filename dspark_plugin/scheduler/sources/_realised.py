"""Correcting forecasts by the gains that steps really had.

A step is chosen when its forecast is high, so the chosen ones are forecast too high. That holds most for lookups, whose
forecasts swing with each run of copies.
"""

import math

from dspark_plugin.scheduler import _tuning as tuning
from dspark_plugin.scheduler._outcome import Outcome


class RealisedGains:
    """Steps with the drafter and steps with lookups alone each have a correction, which fades while none is taken."""

    def __init__(self) -> None:
        self._realised, self._forecast = [0.0, 0.0], [0.0, 0.0]

    def correction(self, *, drafts: bool) -> float:
        prior, most = tuning.PRIOR_REALISED_TOKENS, tuning.MAX_CORRECTIONS[drafts]
        return min(max((self._realised[drafts] + prior) / (self._forecast[drafts] + prior), 1 / most), most)

    def observe(self, outcome: Outcome) -> None:
        kept = math.exp(-1 / tuning.REALISED_MEMORY_STEPS)
        for sums in (self._realised, self._forecast):
            sums[0], sums[1] = kept * sums[0], kept * sums[1]
        if (forecast := outcome.forecast) is not None:
            self._realised[forecast.drafts] += outcome.delivered - len(outcome.ids)
            self._forecast[forecast.drafts] += forecast.gain_per_round * len(outcome.ids)
