"""How each request's copying stood when the host last heard of it.

Copies come in runs. One run would keep a request's mean high long after it has ended, and every step until then would
verify a long copy for nothing. So yields are kept apart by what was known of the run when their block was planned.
"""

import enum
from collections import deque
from collections.abc import Hashable, Sequence
from itertools import repeat

from dspark_plugin.scheduler import _tuning as tuning
from dspark_plugin.scheduler._outcome import Outcome


class Run(enum.IntEnum):
    BROKEN = 0
    SHORT = 1
    LONG = 2
    """The match has grown longer than the drafter's block."""
    UNHEARD = enum.auto()
    """An answer often opens with words of its prompt."""


class Runs:
    def __init__(self) -> None:
        steps = tuning.STEPS_BETWEEN_TRIALS + 1
        self._known: deque[dict[Hashable, int]] = deque(repeat({}, steps), maxlen=steps)

    def count_step(self) -> None:
        self._known.append(self._known[-1])

    def hear(self, outcome: Outcome) -> None:
        assert outcome.copies is not None
        known, right = outcome.copy_labels()
        matched = (outcome.copies.matched + right) * (known == right)
        runs = (matched > 0).astype(int) + (matched > outcome.copies.block_size)
        self._known[-1] = dict(zip(outcome.ids, runs.tolist(), strict=True))

    def now(self, ids: Sequence[Hashable]) -> list[int]:
        return _looked_up(self._known[-1], ids)

    def as_planned(self, ids: Sequence[Hashable]) -> list[int]:
        """When the blocks that have just been verified were chosen."""
        return _looked_up(self._known[0], ids)


def _looked_up(known: dict[Hashable, int], ids: Sequence[Hashable]) -> list[int]:
    return [*map(known.get, ids, repeat(Run.UNHEARD.value))]
