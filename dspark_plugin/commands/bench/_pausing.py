"""A server that can be frozen, with a clock of its own."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from dspark_plugin.support.servers._process import Server


class Player:
    """Its clock stands while the server is frozen, and so does the one by which the plugin in it times steps."""

    def __init__(self, server: Server, frozen_seconds: Path) -> None:
        self.server, self.model = server, server.model()
        self._frozen_seconds = np.memmap(frozen_seconds, np.float64, "r+")
        self._frozen_at: float | None = None

    def now(self) -> float:
        return (self._frozen_at or time.perf_counter()) - self._frozen_seconds.item()

    def freeze(self) -> None:
        self._signal(signal.SIGSTOP)
        self._frozen_at = self._frozen_at or time.perf_counter()

    def thaw(self) -> None:
        if self._frozen_at:
            self._frozen_seconds[0] += time.perf_counter() - self._frozen_at
        self._frozen_at = None
        self._signal(signal.SIGCONT)

    @contextmanager
    def awake(self) -> Iterator[Server]:
        self.thaw()
        try:
            yield self.server
        finally:
            self.freeze()

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.server.pid, number)
