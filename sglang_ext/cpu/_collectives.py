"""The two collectives of data-parallel attention, which SGLang registers for GPUs alone."""

import torch
from sglang.srt.distributed import parallel_state
from torch import Tensor


def register_collectives() -> None:
    torch.library.impl("sglang::reg_all_gather_into_tensor", "CPU")(_gather)
    torch.library.impl("sglang::reg_reduce_scatter_tensor", "CPU")(_scatter)


def _gather(gathered: Tensor, own: Tensor, group_name: str) -> None:
    torch.distributed.all_gather_into_tensor(gathered, own, group=parallel_state._groups[group_name]().device_group)


def _scatter(own: Tensor, parts: Tensor, group_name: str) -> None:
    group, total = parallel_state._groups[group_name](), parts.clone()
    torch.distributed.all_reduce(total, group=group.device_group)
    own.copy_(total.chunk(group.world_size)[group.rank_in_group].view_as(own))
