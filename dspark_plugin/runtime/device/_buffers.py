"""What passes between the controller and the device on each step. Buffers are made once, and nothing waits."""

import dataclasses
import logging
import os
import platform
import re
import time
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dspark_plugin.runtime._environment import FROZEN_SECONDS
from dspark_plugin.scheduler.cost._fit import StepSample

logger = logging.getLogger(__name__)

# Where an engine hands over probabilities, they are kept this far from 0 and 1, so that their logits are finite.
CONFIDENCE_EPS = 1e-6


def hardware_name(device: torch.device) -> str:
    if device.type != "cpu":
        return torch.get_device_module(device).get_device_name(device)
    described = Path("/proc/cpuinfo").read_text() if os.path.exists("/proc/cpuinfo") else ""
    name = found[1] if (found := re.search(r"model name\s*: (.*)", described)) else platform.machine()
    return f"{name} CPU, {torch.get_num_threads()} threads"


class Shield:
    """Around work that serving can do without. It must hold no collective, which other ranks would wait in."""

    def __init__(self) -> None:
        self._failed = self._logged = False

    def __enter__(self) -> None:
        return

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, MemoryError | RuntimeError):  # torch's failed allocations are the second
            return False
        if not self._logged:
            logger.error("dspark-plugin is short of memory. Meanwhile every draft is verified.", exc_info=error)
        self._failed = self._logged = True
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
    """Applies the controller's calibration on the device, to each request by its kind."""

    def __init__(self, *, slots: int, requests: int, block_size: int, device: torch.device) -> None:
        self._ring = HostRing(slots, (requests, 2, block_size), device)
        self._rows = torch.zeros(requests, 2, block_size, dtype=torch.float32, device=device)

    def __call__(self, logits: Tensor, table: NDArray[np.floating], kinds: NDArray[np.integer]) -> Tensor:
        """[requests, block_size] confidences. A NaN logit gives 0."""
        pinned, array = self._ring.next(len(kinds))
        array[:] = table[kinds]
        rows = self._rows[: len(kinds)].copy_(pinned, non_blocking=True)
        return torch.addcmul(rows[:, 1], logits, rows[:, 0]).sigmoid_().nan_to_num_(0.0)


class _HostEvent:
    """A CPU has done its work by the time that it is asked for more."""

    def __init__(self) -> None:
        path = os.environ.get(FROZEN_SECONDS)
        self._frozen = np.asarray(np.memmap(path, np.float64, "r")) if path else np.zeros(1)

    def record(self) -> None:
        self._seconds = time.perf_counter() - self._frozen.item()

    def query(self) -> bool:
        return True

    def elapsed_time(self, later: "_HostEvent") -> float:
        return 1000 * (later._seconds - self._seconds)


class StepClock:
    """Times each step from the end of the one before it, on the device's own timeline.

    The host's clock cannot: it runs a step ahead of the device, or behind it, by which is the busier.
    """

    def __init__(self, slots: int, device: torch.device) -> None:
        on_host = device.type == "cpu"
        events = (_HostEvent() if on_host else torch.Event(device, enable_timing=True) for _ in range(slots + 2))
        self._free: deque[Any] = deque(events)
        self._marks: deque[tuple[Any, StepSample | None]] = deque()

    def mark(self, sample: StepSample | None) -> None:
        """End a step. With no sample, its time is of no use."""
        event = self._free.pop() if self._free else self._marks.popleft()[0]
        event.record()
        self._marks.append((event, sample))

    def finished(self) -> list[StepSample]:
        timed = []
        while len(self._marks) > 1 and self._marks[1][0].query():
            (start, _), (end, sample) = self._marks.popleft(), self._marks[0]
            if sample is not None:
                timed.append(dataclasses.replace(sample, seconds=start.elapsed_time(end) / 1000))
            self._free.append(start)
        return timed
