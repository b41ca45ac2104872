"""Simulated traffic whose requests differ: each is easy or hard throughout, and is followed by another as it ends."""

from collections.abc import Sequence
from functools import cache
from itertools import compress, count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dspark_plugin.commands.plan import Scene, SimulatedServer, Workload, synthetic
from dspark_plugin.scheduler import Abilities, Options, Outcome, Plan, Sources, StepShape, survival
from dspark_plugin.scheduler.confidence import Calibration

_ANSWER_TOKENS = 40, 200


@cache
def easy_and_hard(easy: float, hard: float) -> Workload:
    """The first half of its blocks has the first accepted length, and the second half the second."""
    parts = synthetic(easy), synthetic(hard, seed=1)
    return Workload(
        *(np.concatenate([getattr(part, name) for part in parts]) for name in ("logits", "chances", "kinds"))
    )


class MixedServer(SimulatedServer):
    """Request n is of the same text and length under any controller."""

    def __init__(self, scene: Scene, *, seed: int = 0) -> None:
        super().__init__(scene, Options(), seed=seed)
        self._arrivals, self._blocks, self._next_id = np.random.default_rng(seed), np.random.default_rng(seed), count()
        self._ids = [0] * scene.concurrency
        self.is_hard, self._left, self._contexts, self.accepted = np.zeros((4, scene.concurrency), np.intp)

    def batch(self, requests: int) -> tuple[Sequence[int], NDArray[np.intp], list[int]]:
        self._left -= 1 + self.accepted
        self._contexts += 1 + self.accepted
        for user in np.flatnonzero(self._left <= 0):
            self._ids[user], self.is_hard[user] = next(self._next_id), self._arrivals.integers(2)
            self._left[user] = self._arrivals.integers(*_ANSWER_TOKENS)
            self._contexts[user] = self._arrivals.integers(self.scene.context // 2, self.scene.context * 3 // 2)
        half = len(self.scene.workload.logits) // 2
        return [*self._ids], self.is_hard * half + self._blocks.integers(half, size=requests), self._contexts.tolist()


class Oracle:
    """In a controller's place. It knows the true costs, and which requests are hard."""

    def __init__(self, server: MixedServer) -> None:
        block_size = server.scene.workload.block_size
        self._server, self._best = server, cache(self._search)
        self.sources = Sources(Calibration.identity(block_size), Abilities(block_size=block_size, ragged=True))

    def plan(self, shape: StepShape) -> Plan:
        budget, resting = self._best(int(self._server.is_hard.sum()))
        hard = frozenset(compress(shape.ids, self._server.is_hard * resting))
        return Plan(budget=budget, draft=budget > 0, resting=hard)

    def observe(self, outcome: Outcome) -> None:
        return

    def _search(self, hard: int) -> tuple[int, bool]:
        """The best budget, and whether the hard requests stay out of the draft pass."""
        scene, users = self._server.scene, self._server.scene.concurrency
        half, draws = len(scene.workload.logits) // 2, max(4000 // users, 20)
        rows = (np.arange(users) < hard) * half + np.random.default_rng(0).integers(half, size=(draws, users))
        found = [(float(users / scene.seconds(users, 0, drafted=False)), 0, False)]
        for resting in {0, hard} - {users}:
            blocks = survival(scene.workload.chances[rows[:, resting:]])
            gains = np.cumsum([0, *np.sort(blocks.reshape(draws, -1))[:, ::-1].mean(axis=0)])
            rates = (users + gains) / scene.seconds(users, np.arange(len(gains)), drafted=1 - resting / users)
            found.append((rates.max(), int(rates.argmax()), resting > 0))
        return max(found)[1:]


def under_the_oracle(scene: Scene, seed: int = 0) -> MixedServer:
    server: Any = MixedServer(scene, seed=seed)
    server.controller = Oracle(server)
    return server
