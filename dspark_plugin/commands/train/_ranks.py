"""The processes that torchrun or Accelerate has started, or this one alone."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    rank: int
    size: int
    device: str

    @property
    def first(self) -> bool:
        return self.rank == 0

    def agreed(self, value: T) -> T:
        """The first rank's."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values)
        return values[0]

    def summed(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def meet(self) -> None:
        if self.size > 1:
            dist.barrier()


@contextmanager
def joined(device: str) -> Iterator[Ranks]:
    if (size := int(os.environ.get("WORLD_SIZE", "1"))) == 1:
        yield Ranks(0, 1, device)
        return
    if on_gpu := device.startswith("cuda") or (device == "auto" and torch.cuda.is_available()):
        torch.cuda.set_device(device := f"cuda:{os.environ['LOCAL_RANK']}")
    dist.init_process_group("nccl" if on_gpu else "gloo", timeout=timedelta(hours=2))  # a rank may answer for long
    try:
        yield Ranks(dist.get_rank(), size, device)
    finally:
        dist.destroy_process_group()
