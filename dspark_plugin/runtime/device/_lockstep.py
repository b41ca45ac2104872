"""One verify length for data-parallel ranks that step together. They share a graph only if their lengths agree."""

from typing import Any

import torch
from torch.distributed import AllreduceOptions, ProcessGroup, ReduceOp

from dspark_plugin.runtime.planning import SharedStep
from dspark_plugin.scheduler import Abilities

_LENGTHS = 2**16


class Lockstep:
    """Each rank's controller plans for its own batch, and all ranks follow the one with the most requests.

    That rank is the one whose plan matters, since the others are padded to its size and wait for it. A wish is carried
    out two steps after it was made, so that no rank waits for the exchange.
    """

    def __init__(self, abilities: Abilities | None, cpu_group: ProcessGroup, *, starts_plain: bool) -> None:
        """Every rank must call this. One that cannot choose a length for its batch gives no `abilities`."""
        self._group = cpu_group
        self._in_flight: tuple[Any, torch.Tensor] | None = None
        self._wish: SharedStep | None = None
        lengths = hash(abilities.lengths) | 1 if abilities else 0
        work, most = self._largest([lengths, -lengths])
        work.wait()
        self._ranks_are_alike = bool(lengths) and most.tolist() == [lengths, -lengths]
        self.step = SharedStep(0, abilities.block_size, draft=abilities.has_drafter) if abilities else None
        """What all ranks do now. If any of them cannot choose, that stays a whole block."""
        if abilities and starts_plain and self._ranks_are_alike:
            self.step = SharedStep(0, 0, draft=not abilities.may_skip_drafter)

    def ask_for(self, wish: SharedStep | None) -> None:
        """That of the step which this rank has just planned. The next `advance` sends it."""
        self._wish = wish

    def advance(self) -> None:
        """Every rank must call this once for each step, whether it has a batch or not."""
        if not self._ranks_are_alike:
            return
        if self._in_flight:
            work, leading = self._in_flight
            work.wait()
            requests, rest = divmod(int(leading), 2 * _LENGTHS * self._group.size())
            if requests:
                self.step = SharedStep(requests, rest // 2 % _LENGTHS, draft=bool(rest % 2))
        # The largest number is that of the fullest rank, and among equals always that of the same one.
        requests, length, draft = self._wish or (0, 0, False)
        standing = requests * self._group.size() + self._group.rank()
        self._in_flight, self._wish = self._largest([(standing * _LENGTHS + length) * 2 + draft]), None

    def _largest(self, own: list[int]) -> tuple[Any, torch.Tensor]:
        """The tensor holds each number's maximum over the ranks, once the work has been waited for."""
        options, numbers = AllreduceOptions(), torch.tensor(own, dtype=torch.int64, device="cpu")
        options.reduceOp = ReduceOp.MAX
        return self._group.allreduce([numbers], options), numbers
