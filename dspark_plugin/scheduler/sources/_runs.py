"""Whether each request was in a run of a lookup's right proposals, when the host last heard of it.

Copies come in runs. One run would keep a request's mean high long after it has ended, and every step until then would
verify a long copy for nothing. So yields are kept apart by what was known of the run when their block was planned.
"""

import enum
from collections import deque
from collections.abc import Hashable, Sequence
from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from dspark_plugin.scheduler import _tuning as tuning


class Run(enum.IntEnum):
    BROKEN = 0
    SHORT = 1
    LONG = 2
    """The match has grown longer than the drafter's block."""
    UNHEARD = 3
    """No round has been heard of yet. That is its own state, since an answer often opens with its prompt's words."""


_STATES, _UNHEARD = len(Run), Run.UNHEARD.value


class Runs:
    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        steps = tuning.OUTCOME_LAG_STEPS + 1
        self._by_step: deque[dict[Hashable, int]] = deque(repeat({}, steps), maxlen=steps)
        """What was known after each of the last steps, the latest last."""

    def count_step(self) -> None:
        self._by_step.append(self._by_step[-1])

    def hear(self, ids: Sequence[Hashable], matched: NDArray[np.integer]) -> None:
        """`matched` is the length of each request's match after its round, or 0 if the round broke it."""
        runs = np.minimum(matched, 1) + (matched > self._block_size)
        self._by_step[-1] = dict(zip(ids, runs.tolist(), strict=True))

    def now(self, ids: Sequence[Hashable]) -> list[int]:
        return [*map(self._by_step[-1].get, ids, repeat(_UNHEARD))]

    def as_planned(self, ids: Sequence[Hashable]) -> list[int]:
        """When the blocks that have just been verified were chosen."""
        return [*map(self._by_step[0].get, ids, repeat(_UNHEARD))]

    def requests_by_run(self, ids: Sequence[Hashable]) -> NDArray[np.intp]:
        return np.bincount(self.now(ids) or [_UNHEARD], minlength=_STATES)
