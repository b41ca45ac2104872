"""Keeping ranks together through start-up work that may fail on only one of them."""

import logging
from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar

import torch
from torch.distributed import ReduceOp
from vllm.distributed.parallel_state import get_world_group
from vllm.distributed.utils import all_reduce_int

logger = logging.getLogger("vllm.dspark_plugin")

Result = TypeVar("Result")

_PATIENCE = timedelta(seconds=120)


class RankFailure(RuntimeError):
    """The work failed on this rank or another. Every rank is told at the same point."""


def agreed(value: int, op: ReduceOp.RedOpType) -> int:
    return all_reduce_int(get_world_group().cpu_group, value, op)


def together(work: Callable[[], Result]) -> Result:
    """Every rank must call this. It returns on all of them, or raises `RankFailure` on all."""
    try:
        result = work()
    except Exception as error:
        _any_failed(error)
        first_line = str(error).strip().partition("\n")[0]
        raise RankFailure(f"{type(error).__name__}: {first_line:.200}") from error
    if _any_failed(None):
        raise RankFailure("an error on another rank, which its own log names")
    return result


def _any_failed(error: Exception | None) -> bool:
    world, failures = get_world_group(), torch.tensor(int(error is not None), device="cpu")
    if world.world_size > 1:
        reduction = torch.distributed.all_reduce(failures, group=world.cpu_group, async_op=True)
        try:
            reduction.wait(*[_PATIENCE] * (error is not None))
        except RuntimeError:
            if error is None:
                raise
            # The others wait for this rank inside a collective. Only its exit ends that, and vLLM then stops.
            logger.error("This rank failed alone while starting, and cannot rejoin the others.", exc_info=error)
            raise SystemExit(1) from error
    return bool(failures)
