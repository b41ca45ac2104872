"""The memory of a captured graph.

As in CUDA's pool, what the captured code lets go of is given out again. So a graph holds about one layer's
activations, and not the whole model's.
"""

import weakref
from collections import defaultdict

import torch
from torch import Tensor

_OUT_OF_RANGE = 2**30


class Pool:
    def __init__(self) -> None:
        self._latest: dict[int, Tensor] = {}
        """By its address, each block as it was last lent."""
        self._free: defaultdict[int, list[torch.UntypedStorage]] = defaultdict(list)

    def lend(self, value: Tensor) -> Tensor:
        """A copy of `value`. Its block is free again once it and all its views are gone."""
        size = value.untyped_storage().nbytes()
        if not size:
            return value
        block = self._free[size].pop() if self._free[size] else torch.UntypedStorage(size)
        block.copy_(value.untyped_storage())
        self._latest[block.data_ptr()] = _laid_over(block, value)
        # The borrower gets a storage of its own over the same bytes, whose end can be seen.
        loan = torch.empty(0, dtype=torch.uint8).set_(block).numpy()
        weakref.finalize(loan, self._free[size].append, block).atexit = False
        return _laid_over(torch.from_numpy(loan).untyped_storage(), value)

    def owns(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() in self._latest

    def hold(self, tensor: Tensor) -> Tensor:
        """The same memory for good, whatever becomes of the Python object. It prolongs no loan."""
        if (latest := self._latest.get(tensor.untyped_storage().data_ptr())) is None:
            return tensor.detach()
        return _laid_over(latest.untyped_storage(), tensor)

    @torch.inference_mode()
    def poison(self) -> None:
        for tensor in self._latest.values():
            poison(tensor)


def poison(tensor: Tensor) -> None:
    """Fill with what no computation survives: NaN, or an index past any table."""
    if tensor.is_floating_point() or tensor.is_complex():
        tensor.fill_(torch.nan)
    else:
        tensor.fill_(True if tensor.dtype == torch.bool else min(torch.iinfo(tensor.dtype).max, _OUT_OF_RANGE))


def _laid_over(storage: torch.UntypedStorage, like: Tensor) -> Tensor:
    return torch.empty(0, dtype=like.dtype).set_(storage, like.storage_offset(), like.shape, like.stride())
