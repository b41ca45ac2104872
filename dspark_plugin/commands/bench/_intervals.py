"""Rates and ratios over repeats, with their confidence intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import stdev

from scipy.special import stdtrit

from dspark_plugin.commands.load import Turn

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Estimate:
    """Over all repeats together. A single repeat gives no interval."""

    value: float
    low: float | None
    high: float | None

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}}" + (f" ({self.low:{spec}} to {self.high:{spec}})" if self.high else "")

    def within(self, distance: float, *, of: float) -> bool:
        return (
            self.low is not None and self.high is not None and of - distance <= self.low <= self.high <= of + distance
        )


def rate(turns: Sequence[Turn]) -> float:
    return sum(turn.tokens for turn in turns) / sum(turn.seconds for turn in turns)


def estimate(turns: Sequence[Turn], over: Sequence[Turn] | None = None) -> Estimate:
    """By Student's t on the repeats' logarithms. A ratio is taken within each repeat, whose arms met the same text."""
    whole, each = rate(turns), [rate([turn]) for turn in turns]
    if over is not None:
        whole, each = whole / rate(over), [own / rate([other]) for own, other in zip(each, over, strict=True)]
    if (count := len(each)) < 2:
        return Estimate(whole, None, None)
    margin = math.exp(stdtrit(count - 1, (1 + CONFIDENCE) / 2) * stdev(map(math.log, each)) / math.sqrt(count))
    return Estimate(whole, whole / margin, whole * margin)
