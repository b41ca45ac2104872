"""Start-up work and values on which all of vLLM's ranks must agree."""

from collections.abc import Callable
from typing import TypeVar

from torch.distributed import ReduceOp
from vllm.distributed.parallel_state import get_world_group
from vllm.distributed.utils import all_reduce_int

from dspark_plugin.runtime import device
from dspark_plugin.runtime.device import RankFailure as RankFailure

Result = TypeVar("Result")


def agreed(value: int, op: ReduceOp.RedOpType) -> int:
    return all_reduce_int(get_world_group().cpu_group, value, op)


def together(work: Callable[[], Result]) -> Result:
    """Every rank must call this. It returns on all of them, or raises `RankFailure` on all."""
    return device.together(work, get_world_group().cpu_group)
