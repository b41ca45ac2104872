"""Copies between the host and the device that wait for neither, and the guard around work on the device."""

import logging
import re
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

logger = logging.getLogger(__name__)

# The CPU's allocator, CUDA and its libraries report a failed allocation as a plain RuntimeError, in these words.
_NO_MEMORY = re.compile("out of memory|can't allocate memory|alloc_failed", re.IGNORECASE)


class DeviceGuard:
    """Logs and swallows an error in work that serving can do without. No collective may be inside: ranks would wait."""

    def __init__(self) -> None:
        self.has_failed = False
        self._logged_causes: set[str] = set()

    def __enter__(self) -> None:
        return

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        no_memory = isinstance(error, MemoryError | torch.OutOfMemoryError) or _NO_MEMORY.search(str(error))
        cause = "is short of memory" if no_memory else "failed in its work on the device"
        if cause not in self._logged_causes:
            self._logged_causes.add(cause)
            message = "dspark-plugin %s (%s: %.200s). Meanwhile every draft is verified."
            logger.error(message, cause, type(error).__name__, str(error).partition("\n")[0], exc_info=error)
        self.has_failed = True
        return True

    def take_failure(self) -> bool:
        """Whether anything failed since this was last asked."""
        failed, self.has_failed = self.has_failed, False
        return failed


class HostRing:
    """Pinned memory for what the device sends in each step, with a slot for each step that can be in flight."""

    def __init__(self, slots: int, largest: Tensor) -> None:
        pinned = largest.device.type != "cpu"
        self._slots = torch.zeros((slots, *largest.shape), dtype=largest.dtype, device="cpu", pin_memory=pinned)
        self._arrays = self._slots.numpy()
        self._slot = 0

    def send(self, tensor: Tensor) -> NDArray[Any]:
        """Start a copy on the current stream. The array is valid once the host has waited for any later work of it."""
        self._slot = (self._slot + 1) % len(self._arrays)
        self._slots[self._slot, : len(tensor)].copy_(tensor, non_blocking=True)
        return self._arrays[self._slot, : len(tensor)]


class Mirror:
    """A host array's copy on the device, which is sent again only if the array has changed."""

    def __init__(self, largest: Tensor) -> None:
        self.tensor, self._memory = largest, largest.view(-1)
        self._sent: NDArray[Any] | None = None

    def update(self, array: NDArray[Any]) -> None:
        """The `tensor` takes the array's shape, and keeps its address. The array must not be changed afterwards."""
        if array is not self._sent and (self._sent is None or not np.array_equal(array, self._sent)):
            self.tensor = copy_to_device(self._memory[: array.size].view(array.shape), array)
        self._sent = array

    def forget(self) -> None:
        self._sent = None


def copy_to_device(buffer: Tensor, array: NDArray[Any]) -> Tensor:
    """Torch does not reuse the pinned memory until the copy has run, so the host need not wait for it."""
    source = torch.from_numpy(np.require(array, requirements=["C", "W"]))
    return buffer.copy_(source if buffer.device.type == "cpu" else source.pin_memory(), non_blocking=True)
