"""A server that can be paused, with a clock that stands while it is."""

import os
import signal
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

import numpy as np

from dspark_plugin.support.servers import EngineServer

_PAUSED_SECONDS = "paused-seconds"
# Each of the server's processes runs this as it starts, so that no one in it takes a pause for a slow step.
_SITECUSTOMIZE = f"""
import mmap, os, time
with open(os.path.join(os.path.dirname(__file__), "{_PAUSED_SECONDS}"), "rb") as file:
    paused = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)).cast("d")
time.perf_counter = lambda now=time.perf_counter: now() - paused[0]
"""


def with_paused_clock(env: Mapping[str, str], folder: Path) -> dict[str, str]:
    """The environment for a `PausableServer` of this folder."""
    np.zeros(1).tofile(folder / _PAUSED_SECONDS)
    (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE)
    return {**env, "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), env.get("PYTHONPATH")]))}


class PausableServer(EngineServer):
    def __init__(self, server: EngineServer, folder: Path) -> None:
        super().__init__(server.url, server.pid, server.log_path)
        self.cache_home = folder
        self._paused_seconds = np.memmap(folder / _PAUSED_SECONDS, np.float64, "r+")
        self._paused_at: float | None = None

    def now(self) -> float:
        return (self._paused_at or time.perf_counter()) - self._paused_seconds.item()

    def pause(self) -> None:
        self._signal(signal.SIGSTOP)
        self._paused_at = self._paused_at or time.perf_counter()

    def resume(self) -> None:
        if self._paused_at:
            self._paused_seconds[0] += time.perf_counter() - self._paused_at
        self._paused_at = None
        self._signal(signal.SIGCONT)

    @contextmanager
    def awake(self) -> Iterator[Self]:
        self.resume()
        try:
            yield self
        finally:
            self.pause()

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.pid, number)
