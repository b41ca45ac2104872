"""Keeping ranks together through start-up work that may fail on only one of them."""

import logging
from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar

import torch
from torch.distributed import ProcessGroup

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
