"""Telling the user that a long read is under way."""

import sys
import time
from pathlib import Path

_FIRST_SECONDS, _EVERY_SECONDS = 3.0, 10.0


class ReadProgress:
    """Prints a line on standard error now and then. A short read prints nothing."""

    def __init__(self, path: Path) -> None:
        self.bytes_read = 0
        self._path, self._due = path, time.monotonic() + _FIRST_SECONDS

    def add(self, size: int) -> None:
        self.bytes_read += size
        if time.monotonic() >= self._due:
            print(f"Reading {self._path}: {self.bytes_read / 2**20:,.0f} MiB so far", file=sys.stderr, flush=True)
            self._due = time.monotonic() + _EVERY_SECONDS
