"""Progress for a long command whose single steps may be slow."""

import threading
import time
from typing import Self

from dspark_plugin.support.reports._tables import progress

_MOST_SILENT_SECONDS, _LOOK_SECONDS = 10, 1.0


class Heartbeat:
    """Call it with a line of progress. While it is open, a long silence brings a line that says what is going on."""

    def __init__(self, *, is_silent: bool = False) -> None:
        self.doing = "starting"
        self._is_silent, self._closed = is_silent, threading.Event()
        self._started = self._said_at = time.monotonic()

    def __call__(self, line: str, *, doing: str | None = None) -> None:
        self.doing, self._said_at = doing or self.doing, time.monotonic()
        if not self._is_silent:
            progress(line)

    def __enter__(self) -> Self:
        threading.Thread(target=self._beat, name="dspark-heartbeat", daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        self._closed.set()

    def _beat(self) -> None:
        while not self._closed.wait(_LOOK_SECONDS):
            if (now := time.monotonic()) - self._said_at >= _MOST_SILENT_SECONDS:
                self(f"Still {self.doing}, after {now - self._started:.0f} s")
