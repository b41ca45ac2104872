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
from typing import Any, NamedTuple

import torch

from dspark_plugin.scheduler.cost import StepSample, Timing

_MARKS_PER_STEP = 5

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


def _timed_event(device: torch.device) -> Any:
    if device.type != "cpu":
        return torch.Event(device, enable_timing=True)
    # Torch's own event for a CPU has no time. The priced clock puts one in its place that has.
    return torch.cpu.Event() if hasattr(torch.cpu.Event, "elapsed_time") else _HostEvent()


class _Stopwatch:
    """Adds up the host's time inside it."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def __enter__(self) -> None:
        self.seconds -= time.perf_counter()

    def __exit__(self, *error: object) -> None:
        self.seconds += time.perf_counter()


class _Mark(NamedTuple):
    event: Any
    ends: StepSample | None
    own_seconds: float
    lookups: int
    lookup_seconds: float
    """The last three are totals since the clock was made."""


class StepClock:
    """Times each step from the end of the one before it, on the device's own timeline.

    The host's clock cannot do that, because the host may be a step ahead of the device or behind it.
    """

    def __init__(self, steps_in_flight: int, device: torch.device) -> None:
        count = _MARKS_PER_STEP * steps_in_flight + 2
        self._free: deque[Any] = deque(_timed_event(device) for _ in range(count))
        self._marks: deque[_Mark] = deque()
        self.own_work = _Stopwatch()
        """Enter it around work that plain decoding would not do. Make no mark inside."""
        self._lookup_work, self._lookups = _Stopwatch(), 0
        # Of the step whose marks are being read.
        self._start = _Mark(None, None, 0.0, 0, 0.0)
        self._seconds = self._seconds_before_target = 0.0

    def mark(self, sample: StepSample | None) -> None:
        """End a step, or a part of one. With no sample, the engine was idle."""
        event = self._free.pop() if self._free else self._marks.popleft().event
        event.record()
        self._marks.append(_Mark(event, sample, self.own_work.seconds, self._lookups, self._lookup_work.seconds))

    def begin_plain_pass(self) -> None:
        """Call just before the target's pass of a plain step."""
        self.mark(_TARGET_BEGINS)

    def looking_up(self, lookups: int) -> _Stopwatch:
        """Enter it, inside `own_work`, around the launches of so many lookups."""
        self._lookups += lookups
        return self._lookup_work

    @contextmanager
    def upkeep(self) -> Iterator[None]:
        """Time this apart from the step that it interrupts. A wait for the host before it is still that step's."""
        self.mark(_INTERRUPTED)
        yield
        self.mark(_ASIDE)

    def finished(self) -> list[StepSample]:
        """The steps that the device has finished since this was last asked."""
        timed = []
        while len(self._marks) > 1 and self._marks[1].event.query():
            start, end = self._marks.popleft(), self._marks[0]
            if self._start.event is None:
                self._start = start
            seconds = start.event.elapsed_time(end.event) / 1000
            self._free.append(start.event)
            if end.ends is _ASIDE:
                timed.append(dataclasses.replace(UPKEEP, seconds=seconds))
                continue
            self._seconds += seconds
            if end.ends is _TARGET_BEGINS:
                self._seconds_before_target = self._seconds
            elif end.ends is not _INTERRUPTED:
                if end.ends is not None:
                    lookup_seconds = end.lookup_seconds - self._start.lookup_seconds
                    sample = dataclasses.replace(
                        end.ends,
                        seconds=self._seconds,
                        seconds_before_target=self._seconds_before_target,
                        worker_seconds=end.own_seconds - self._start.own_seconds - lookup_seconds,
                        lookups=end.lookups - self._start.lookups,
                        lookup_seconds=lookup_seconds,
                    )
                    timed.append(sample)
                self._start, self._seconds, self._seconds_before_target = end, 0.0, 0.0
        return timed
