"""Simulated time on a host and its device."""

from typing import Any


class Timeline:
    """The host queues work and goes on. The device does it in order, and no sooner than it was queued.

    So an engine that overlaps its steps takes the longer of the two sides' times, and any other takes their sum.
    """

    def __init__(self) -> None:
        self.host_seconds = 0.0
        self._device_free_at = 0.0

    def now(self) -> float:
        return self.host_seconds

    def queue(self, *, host_seconds: float, device_seconds: float) -> None:
        """The device may begin while the host still launches, but cannot end before it."""
        device_ends_at = self.done_at() + device_seconds
        self.host_seconds += host_seconds
        self._device_free_at = max(device_ends_at, self.host_seconds)

    def done_at(self) -> float:
        """When all that has been queued will be done."""
        return max(self._device_free_at, self.host_seconds)

    def wait_until(self, seconds: float) -> None:
        self.host_seconds = max(self.host_seconds, seconds)

    def synchronize(self, *device: object) -> None:
        self.wait_until(self.done_at())

    def event_class(self) -> type:
        """With the interface of `torch.Event`. All streams are taken to be one."""
        timeline = self

        class Event:
            def __init__(self, *args: Any, **kwargs: Any) -> None:
                self.seconds = 0.0

            def record(self, stream: object = None) -> None:
                self.seconds = timeline.done_at()

            def query(self) -> bool:
                return self.seconds <= timeline.host_seconds

            def synchronize(self) -> None:
                timeline.wait_until(self.seconds)

            def wait(self, stream: object = None) -> None:
                return

            def elapsed_time(self, later: "Event") -> float:
                return 1000 * (later.seconds - self.seconds)

        return Event
