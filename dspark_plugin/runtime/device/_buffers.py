"""What passes between the controller and the device on each step. Buffers are made once, and nothing waits."""

import logging
import re

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

logger = logging.getLogger(__name__)

# Where an engine hands over probabilities, they are kept this far from 0 and 1, so that their logits are finite.
CONFIDENCE_EPS = 1e-6
# The CPU's allocator, CUDA and its libraries report a failed allocation as a plain RuntimeError, in these words.
_NO_MEMORY = re.compile("out of memory|can't allocate memory|alloc_failed", re.IGNORECASE)


class AllocationGuard:
    """Around work that serving can do without. It must hold no collective, which other ranks would wait in."""

    def __init__(self) -> None:
        self._failed = False
        self._logged_causes: set[str] = set()

    def __enter__(self) -> None:
        return

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, MemoryError | RuntimeError):
            return False
        no_memory = isinstance(error, MemoryError | torch.OutOfMemoryError) or _NO_MEMORY.search(str(error))
        cause = "is short of memory" if no_memory else "failed in its work on the device"
        if cause not in self._logged_causes:
            self._logged_causes.add(cause)
            message = "dspark-plugin %s (%s: %.200s). Meanwhile every draft is verified."
            logger.error(message, cause, type(error).__name__, str(error).partition("\n")[0], exc_info=error)
        self._failed = True
        return True

    def take_failure(self) -> bool:
        """Whether anything failed since this was last asked."""
        failed, self._failed = self._failed, False
        return failed


class HostRing:
    """Pinned slots, one for each step that can be in flight."""

    def __init__(self, slots: int, shape: tuple[int, ...], device: torch.device) -> None:
        self._slots = torch.zeros((slots, *shape), dtype=torch.float32, device="cpu", pin_memory=device.type != "cpu")
        self._arrays = self._slots.numpy()
        self._slot = 0

    def next(self, rows: int) -> tuple[Tensor, NDArray[np.float32]]:
        """The same memory, for a copy and for the host to read or write."""
        self._slot = (self._slot + 1) % len(self._arrays)
        return self._slots[self._slot, :rows], self._arrays[self._slot, :rows]


class Calibrator:
    """Applies the controller's calibration on the device, to each request by its kind and with its own shift."""

    def __init__(self, *, slots: int, requests: int, block_size: int, device: torch.device) -> None:
        self._ring = HostRing(slots, (requests, 2, block_size), device)
        self._rows = torch.zeros(requests, 2, block_size, dtype=torch.float32, device=device)

    def __call__(
        self, logits: Tensor, table: NDArray[np.floating], kinds: NDArray[np.integer], shifts: NDArray[np.floating]
    ) -> Tensor:
        """[requests, block_size] confidences. A NaN logit gives 0."""
        pinned, array = self._ring.next(len(kinds))
        array[:] = table[kinds]
        array[:, 1] += shifts[:, None]
        rows = self._rows[: len(kinds)].copy_(pinned, non_blocking=True)
        return torch.addcmul(rows[:, 1], logits, rows[:, 0]).sigmoid_().nan_to_num_(0.0)
