"""Finding copies on the device, without waiting for it.

Each request's text is cut into pages, so the work follows the sum of their lengths and not the longest.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

LONGEST_MATCH = 16
"""Longer matches count as this long. They are hardly more likely to go on."""
_PAGE = 128
_PAGES_AT_ONCE = 4096  # about 30 MiB of temporaries
_POSITION_BITS = 32


def find_copies(
    history: Tensor, rows: Tensor, lengths: Tensor, bounds: NDArray[np.integer], size: int
) -> tuple[Tensor, Tensor]:
    """[requests, size] tokens that followed the longest earlier match of each text's end, and [requests] its length.

    Request i's text is `history[rows[i], : lengths[i]]`, and nothing else has any bearing on its copy. `bounds` are
    what the host knows that `lengths` do not pass. Of equal matches the latest wins.
    """
    device, rows, last = history.device, rows.long()[:, None], lengths.long()[:, None] - 1
    counts = -(-np.minimum(bounds, history.shape[1]) // _PAGE)
    owners = np.repeat(np.arange(len(counts)), counts)
    tops = (counts.cumsum()[owners] - np.arange(len(owners))) * _PAGE - 1
    pages = torch.from_numpy(np.stack([owners, tops], axis=1))
    pages = pages.pin_memory().to(device, non_blocking=True) if device.type != "cpu" else pages
    back = torch.arange(_PAGE + LONGEST_MATCH, device=device)

    def read(own_rows: Tensor, places: Tensor, before_the_start: int) -> Tensor:
        return history[own_rows, places.clamp(0, history.shape[1] - 1)].masked_fill_(places < 0, before_the_start)

    ends = read(rows, last - back[: LONGEST_MATCH + 1], -1)  # backwards, as all that follows
    ends[:, -1] = -1  # so every comparison meets a difference
    best = torch.zeros_like(last)
    for part in pages.split(_PAGES_AT_ONCE):
        owner, places = part[:, 0], part[:, 1:] - back
        windows = read(rows[owner], places, -2).unfold(1, LONGEST_MATCH + 1, 1)
        matched, places = (windows != ends[owner, None]).view(torch.uint8).argmax(-1), places[:, :_PAGE]
        ranks = torch.add(places, matched, alpha=2**_POSITION_BITS) * (places < last[owner])
        best.scatter_reduce_(0, part[:, :1], ranks.amax(1, keepdim=True), "amax")
    # A copy that reaches the end of the text goes on with itself.
    first = (best % 2**_POSITION_BITS + 1).minimum(last)
    tokens = history[rows, first + back[:size] % (last + 1 - first)]
    return tokens.long(), best[:, 0] >> _POSITION_BITS


def before_a_stop(copies: Tensor, stop_tokens: Tensor) -> Tensor:
    """[requests, size]: 1 for each slot before the first of its request's [requests, any] `stop_tokens`, and then 0.

    What follows that token is the next turn of a chat. The token itself needs no draft, since the target adds one.
    """
    return (copies[:, :, None] != stop_tokens[:, None]).all(2).cumprod(1)
