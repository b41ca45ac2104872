"""Rounds that have not been learned from yet.

Several steps' rounds cost the host little more than one step's, so they are learned together, as one lesson. They wait
only as long as they would hardly move a mean. For a mean of n rounds, that is the root of n steps. Where steps are
short, the controller lets them wait for a few steps in any case.
"""

import math
from collections import defaultdict

from dspark_plugin.scheduler._outcome import Outcome


class Waiting:
    def __init__(self) -> None:
        self.outcomes: list[Outcome] = []
        self.runs: defaultdict[str, list[int]] = defaultdict(list)
        """By lookup, the state of each round's run when its block was planned."""
        self.layout: tuple[object, ...] = ()
        self.steps_waited = 1
        self._most_steps = math.inf

    def is_due(self, least_steps: int) -> bool:
        return self.steps_waited >= max(self._most_steps, least_steps)

    def set_patience(self, rounds_in_a_mean: float) -> None:
        self._most_steps = math.sqrt(rounds_in_a_mean)
