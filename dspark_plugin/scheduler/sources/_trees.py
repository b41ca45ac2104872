"""What a tree of each size adds to the chain that the same round would have had.

A tree's round also shows how far that chain would have got, so the two are compared on the same text. Its nodes come in
the order of their survival, so its first nodes are a smaller tree, and are compared too.
"""

import math

import numpy as np

from dspark_plugin.scheduler import _tuning as tuning
from dspark_plugin.scheduler._outcome import Outcome
from dspark_plugin.scheduler.confidence import ACCEPTED, MOST_NODES, SURVIVAL, NodeCalibration


def guessed_surplus(nodes: int) -> float:
    return tuning.GUESSED_TREE_SURPLUS * math.log2(nodes + 1)


class TreeGains:
    def __init__(self) -> None:
        self.calibration = NodeCalibration()
        self._surplus = np.array([guessed_surplus(nodes) for nodes in range(1, MOST_NODES + 1)])
        """By the number of nodes, from 1."""
        self._rounds = 0.0
        self._waiting: list[Outcome] = []

    def surplus(self, nodes: int) -> float:
        return float(self._surplus[nodes - 1])

    @property
    def doubt(self) -> float:
        return 1 / (1 + self._rounds)

    def observe(self, outcome: Outcome) -> None:
        """Call for every step. Rounds wait for each other, except while few are known."""
        self._rounds *= math.exp(-1 / tuning.TREE_MEMORY_STEPS)
        if outcome.tree_nodes and len(outcome.ids):
            if self._waiting and self._waiting[0].layout != outcome.layout:
                self._learn()
            self._waiting.append(outcome)
            if len(self._waiting) * len(outcome.ids) >= min(self._rounds / 4, tuning.TREE_ROUNDS_PER_LESSON):
                self._learn()

    def _learn(self) -> None:
        outcome, self._waiting = Outcome.join(self._waiting), []
        nodes, verified = outcome.tree_notes, outcome.tree_nodes
        assert nodes is not None
        self.calibration.learn(nodes[:, :verified], outcome.each_kind)
        # A node that was not verified counts for its survival.
        gains = np.concatenate([nodes[:, :verified, ACCEPTED], nodes[:, verified:, SURVIVAL]], axis=1).cumsum(axis=1)
        if (useful_slots := outcome.useful_slots) is not None:
            gains = np.minimum(gains, useful_slots[:, None])
        self._rounds = min(self._rounds + len(gains), max(tuning.TRAFFIC_MEMORY_ROUNDS, len(gains)))
        errors = (gains - outcome.gained[:, None] - self._surplus).sum(axis=0)
        self._surplus = self._surplus + errors / (self._rounds + tuning.PRIOR_TREE_ROUNDS)
