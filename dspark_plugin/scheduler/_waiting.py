"""Rounds that have not been learned from yet.

Several steps' rounds cost the host little more than one's, so they are learned together. They wait only as long as they
would hardly move a mean: for one of n rounds, that is the root of n steps.
"""

import math

from dspark_plugin.scheduler._outcome import Outcome


class Waiting:
    def __init__(self) -> None:
        self.steps: list[Outcome] = []
        self.runs: list[int] = []
        """For each round, how its copying stood when its block was planned."""
        self._waited, self._patience = 1, math.inf

    @property
    def is_due(self) -> bool:
        return self._waited >= self._patience

    def count_step(self) -> None:
        self._waited += bool(self.steps)

    def takes(self, outcome: Outcome) -> bool:
        return not self.steps or outcome.parts == self.steps[0].parts

    def add(self, outcome: Outcome, runs: list[int], rounds: float) -> None:
        """The means that this step will move rest on so many `rounds`."""
        self.steps.append(outcome)
        self.runs += runs
        self._patience = math.sqrt(rounds)
