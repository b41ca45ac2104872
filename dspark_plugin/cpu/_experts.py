"""The one step of routed experts for which neither engine has a Triton kernel."""

import numpy as np
from torch import Tensor

from dspark_plugin.cpu._graph import kernel


@kernel
def sort_by_expert(
    chosen: Tensor, block_size: int, order: Tensor, owners: Tensor, total: Tensor, local_ids: Tensor | None = None
) -> None:
    """Deal the places of [tokens, top k] `chosen` experts into blocks, each of which belongs to one expert.

    `order` gets those places, and past each expert's last their number. `owners` gets each block's expert, by its
    `local_ids` if the rank holds only some, and `total` the length of all blocks.
    """
    experts, filled = chosen.numpy().ravel(), 0
    order.numpy()[:], owners.numpy()[:] = len(experts), -1
    for expert in np.unique(experts[experts >= 0]):
        if (owner := expert if local_ids is None else int(local_ids[expert])) >= 0:
            places = np.flatnonzero(experts == expert)
            blocks = -(-len(places) // block_size)
            order.numpy()[filled * block_size :][: len(places)], owners.numpy()[filled:][:blocks] = places, owner
            filled += blocks
    total.fill_(filled * block_size)
