"""Writing a server's files, on a thread of their own so that no step waits for a disk."""

import abc
import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from dspark_plugin._files import remove_stale_parts
from dspark_plugin.confidence._trace import MAX_RECORDED_BYTES, Trace
from dspark_plugin.cost._profile import Profile, save_profile
from dspark_plugin.scheduler._step import Outcome

logger = logging.getLogger(__name__)

PAUSE_SECONDS = 1.0
"""A write follows this soon after the last step."""


class _Keeper(abc.ABC):
    """Writes when steps pause, and every so often while they do not. An idle server has no thread."""

    def __init__(self, path: Path, *, every_seconds: float) -> None:
        self.path = path.expanduser()
        self._every_seconds = every_seconds
        self._steps = 0
        self._thread: threading.Thread | None = None
        self._stopped = False

    def __call__(self, outcome: Outcome) -> None:
        self._steps += 1
        if not (self._stopped or (self._thread and self._thread.is_alive())):
            self._thread = threading.Thread(target=self._run, name="dspark-keeper", daemon=True)
            with suppress(RuntimeError):  # no thread to be had; the next step tries again
                self._thread.start()

    def _run(self) -> None:
        written = None
        while written != self._steps and not self._stopped:
            due, seen = time.monotonic() + self._every_seconds, None
            while seen != self._steps and time.monotonic() < due:
                seen = self._steps
                time.sleep(PAUSE_SECONDS / 2)
            written = self._steps
            try:
                self.write()
            except (OSError, ValueError) as error:
                self._stopped = True
                logger.warning("Cannot write %s (%s). Serving goes on without it.", self.path, error)

    @abc.abstractmethod
    def write(self) -> None: ...


class ProfileKeeper(_Keeper):
    def __init__(self, path: Path, learned: Callable[[], Profile | None]) -> None:
        super().__init__(path, every_seconds=60)
        self._learned = learned
        remove_stale_parts(self.path)

    def write(self) -> None:
        if (profile := self._learned()) is not None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            save_profile(self.path, profile)


class TraceKeeper(_Keeper):
    def __init__(self, path: Path) -> None:
        super().__init__(path, every_seconds=PAUSE_SECONDS)
        self._waiting: deque[Trace] = deque(maxlen=4096)

    def __call__(self, outcome: Outcome) -> None:
        if not self._stopped and (rounds := outcome.drafted()):
            self._waiting.append(rounds)
            super().__call__(outcome)

    def write(self) -> None:
        # Unbuffered, so that each step is one write, and servers that share the file do not split each other's lines.
        with self.path.open("ab", buffering=0) as file:
            while self._waiting and file.tell() < MAX_RECORDED_BYTES:
                file.write(self._waiting.popleft().lines().encode())
            self._stopped = file.tell() >= MAX_RECORDED_BYTES
