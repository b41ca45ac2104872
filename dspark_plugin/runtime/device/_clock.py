"""Timing steps on the device, without waiting for it."""

import dataclasses
import os
import platform
import re
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from dspark_plugin.scheduler.cost import StepSample, Timing

UPKEEP = StepSample(requests=0, tokens=0, context_tokens=0, drafted=0, seconds=0, timing=Timing.OTHER)
"""For time that went into the drafter's cache."""
_INTERRUPTED, _ASIDE, _TARGET_BEGINS = (dataclasses.replace(UPKEEP) for _ in range(3))  # told apart by identity


def hardware_name(device: torch.device) -> str:
    if device.type != "cpu":
        return torch.get_device_module(device).get_device_name(device)
    described = Path("/proc/cpuinfo").read_text() if os.path.exists("/proc/cpuinfo") else ""
    name = found[1] if (found := re.search(r"model name\s*: (.*)", described)) else platform.machine()
    return f"{name} CPU, {torch.get_num_threads()} threads"


class _HostEvent:
    """A CPU has done its work by the time that it is asked for more."""

    def record(self) -> None:
        self._seconds = time.perf_counter()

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
        events = (_HostEvent() if on_host else torch.Event(device, enable_timing=True) for _ in range(5 * slots + 2))
        self._free: deque[Any] = deque(events)
        self._marks: deque[tuple[Any, StepSample | None, float]] = deque()
        """Each is an event, what it ends, and the plugin's own time on the host since the mark before."""
        self._own_seconds = self._carried = self._carried_own = self._before_target = 0.0

    def mark(self, sample: StepSample | None) -> None:
        """End a step, or one of up to five parts of it. With no sample, the engine was idle."""
        event = self._free.pop() if self._free else self._marks.popleft()[0]
        event.record()
        self._marks.append((event, sample, self._own_seconds))
        self._own_seconds = 0.0

    def begin_plain_pass(self) -> None:
        """Call just before the target's pass of a plain step."""
        self.mark(_TARGET_BEGINS)

    @contextmanager
    def own_work(self) -> Iterator[None]:
        """Around work that plain decoding would not do."""
        started = time.perf_counter()
        yield
        self._own_seconds += time.perf_counter() - started

    @contextmanager
    def upkeep(self) -> Iterator[None]:
        """Time this apart from the step that it interrupts. A wait for the host before it is still that step's."""
        self.mark(_INTERRUPTED)
        yield
        self.mark(_ASIDE)

    def finished(self) -> list[StepSample]:
        timed = []
        while len(self._marks) > 1 and self._marks[1][0].query():
            (start, *_), (end, sample, own_seconds) = self._marks.popleft(), self._marks[0]
            seconds = start.elapsed_time(end) / 1000
            if sample is _INTERRUPTED or sample is _TARGET_BEGINS:
                self._carried, self._carried_own = self._carried + seconds, self._carried_own + own_seconds
                self._before_target = self._carried if sample is _TARGET_BEGINS else 0.0
            elif sample is _ASIDE:
                timed.append(dataclasses.replace(UPKEEP, seconds=seconds))
            else:
                if sample:
                    sample = dataclasses.replace(
                        sample,
                        seconds=self._carried + seconds,
                        seconds_before_target=self._before_target,
                        worker_seconds=self._carried_own,
                    )
                    timed.append(sample)
                self._carried = self._carried_own = self._before_target = 0.0
            self._free.append(start)
        return timed
