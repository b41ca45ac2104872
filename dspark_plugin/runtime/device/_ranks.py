"""Keeping ranks together: through start-up work that may fail on only one of them, and on one plan in each step."""

import logging
from collections.abc import Callable, Hashable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
from torch.distributed import ProcessGroup

from dspark_plugin.runtime.planning import StepLimits, StepPlan
from dspark_plugin.scheduler import Abilities

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_PATIENCE = timedelta(seconds=120)
"""How long a rank that has failed waits for another."""
_TAG = int.from_bytes(b"DSP", "big")
"""Sets these messages apart from the engine's own on the same group."""


class RankFailure(RuntimeError):
    """The work failed on this rank or another. Every rank is told at the same point."""


def together(work: Callable[[], Result], cpu_group: ProcessGroup) -> Result:
    """Every rank must call this. It returns on all of them, or raises `RankFailure` on all.

    If a rank fails and leaves the others inside a collective of the work, it exits, and the engine then stops.
    """
    try:
        result = work()
    except Exception as error:
        try:
            _failed_elsewhere(cpu_group, failed_here=True)
        except RuntimeError:
            logger.error("This rank failed alone while starting, and cannot rejoin the others.", exc_info=error)
            raise SystemExit(1) from error
        first_line = str(error).strip().partition("\n")[0]
        raise RankFailure(f"{type(error).__name__}: {first_line:.200}") from error
    if _failed_elsewhere(cpu_group, failed_here=False):
        raise RankFailure("an error on another rank, which its own log names")
    return result


def _failed_elsewhere(cpu_group: ProcessGroup, *, failed_here: bool) -> bool:
    """The ranks send each other messages. A collective would be paired with whichever one the others are still in."""
    own = torch.tensor([failed_here], dtype=torch.int32, device="cpu")
    others = {rank: torch.zeros_like(own) for rank in range(cpu_group.size()) if rank != cpu_group.rank()}
    messages = [cpu_group.recv([failed], rank, _TAG) for rank, failed in others.items()]
    messages += [cpu_group.send([own], rank, _TAG) for rank in others]
    for message in messages:
        if failed_here:
            message.wait(_PATIENCE)
        else:
            message.wait()
    return any(others.values())


class PlanRelay:
    """Gives the first rank's plans to ranks that have schedulers of their own, mostly without waiting for them.

    While the batch and its limits stay the same, all ranks carry out the plan that was made a step earlier. That one
    has already arrived. Only the first step of a new batch waits for its own.
    """

    def __init__(self, abilities: Abilities, cpu_group: ProcessGroup) -> None:
        self._abilities, self._group = abilities, cpu_group
        self._last: tuple[object, Any, torch.Tensor, StepPlan | None] | None = None
        """The last step's batch and limits, its broadcast, the message, and on the first rank its plan."""

    def exchange(self, own: StepPlan | None, ids: Sequence[Hashable], limits: StepLimits) -> StepPlan:
        """Every rank must call this in each step, with the same `ids` and `limits`. Only the first has a plan."""
        if own is None:
            message = torch.from_numpy(np.empty(StepPlan.array_size(len(ids), self._abilities), np.float32))
        else:
            message = torch.from_numpy(own.to_array(self._abilities))
        broadcast: Any = torch.distributed.broadcast(message, group=self._group, group_src=0, async_op=True)
        earlier, self._last = self._last, ((ids, limits), broadcast, message, own)
        _, arriving, message, own = earlier if earlier and earlier[0] == (ids, limits) else self._last
        arriving.wait()
        return own or StepPlan.from_array(message.numpy(), ids, self._abilities)

    def drop_earlier_plan(self) -> None:
        """Every rank must call this between the same two steps, as when the options have changed."""
        self._last = None
