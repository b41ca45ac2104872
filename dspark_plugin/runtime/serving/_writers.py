"""Writing a server's files, on a thread of their own so that no step waits for a disk."""

import abc
import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import compress
from pathlib import Path

import numpy as np

from dspark_plugin.runtime.serving import _recording
from dspark_plugin.runtime.serving._graphs import TREE_NODES
from dspark_plugin.scheduler import Outcome
from dspark_plugin.scheduler.confidence import ACCEPTED, COPY, COPY_SIZE, CopyLabel, TreeLabel, copy_line, plain_line
from dspark_plugin.scheduler.cost import Profile, save_profile
from dspark_plugin.support import remove_stale_parts

logger = logging.getLogger(__name__)

PAUSE_SECONDS = 1.0
"""A write follows this soon after the last step."""
_MOST_WAITING = 4096  # steps


class BackgroundWriter(abc.ABC):
    """Writes when steps pause, and every so often while they do not. An idle server has no thread."""

    def __init__(self, path: Path, *, every_seconds: float) -> None:
        self.path = path.expanduser()
        self._every_seconds = every_seconds
        self._steps = 0
        self._lock = threading.Lock()
        self._running = self._failing = False

    def __call__(self, outcome: Outcome) -> None:
        with self._lock:
            self._steps += 1
            if not self._running:
                with suppress(RuntimeError):  # no thread to be had; the next step tries again
                    # No daemon, so that a server which stops still writes its last steps.
                    threading.Thread(target=self._run, name="dspark-writer", daemon=False).start()
                    self._running = True

    def _run(self) -> None:
        while True:
            due, seen = time.monotonic() + self._every_seconds, None
            while seen != self._steps and time.monotonic() < due:
                seen = self._steps
                time.sleep(PAUSE_SECONDS / 2)
            written = self._steps
            try:
                self.write()
                self._failing = False
            except Exception as error:  # this thread must end in order, whatever it was
                if not self._failing:
                    logger.warning(
                        "Cannot write %s (%s). Serving goes on, and it will be tried again.", self.path, error
                    )
                self._failing = True
            with self._lock:
                if written == self._steps:
                    self._running = False
                    return

    @abc.abstractmethod
    def write(self) -> None: ...


class ProfileWriter(BackgroundWriter):
    def __init__(self, path: Path, learned: Callable[[], Profile | None]) -> None:
        super().__init__(path, every_seconds=60)
        self._learned = learned
        remove_stale_parts(self.path)

    def write(self) -> None:
        if (profile := self._learned()) is not None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            save_profile(self.path, profile)


class TraceWriter(BackgroundWriter):
    def __init__(self, path: Path, block_size: int) -> None:
        super().__init__(path, every_seconds=PAUSE_SECONDS)
        self._block_size = block_size
        self._waiting: deque[tuple[int, Outcome]] = deque()
        self._told_of_overflow = self._told_of_limit = False

    def __call__(self, outcome: Outcome) -> None:
        if not len(outcome.proposed):
            return
        if len(self._waiting) < _MOST_WAITING:
            self._waiting.append((self._steps, outcome))
        elif not self._told_of_overflow:
            self._told_of_overflow = True
            logger.warning(
                "%d steps wait to be written to %s. Until they are, it misses rounds.", _MOST_WAITING, self.path
            )
        super().__call__(outcome)

    def write(self) -> None:
        """Steps leave the queue only once they are in the file."""
        steps = self._waiting.copy()
        lines = "".join(_lines(*step) for step in steps).encode()
        if _recording.append(self.path, self._block_size, lines) and not self._told_of_limit:
            self._told_of_limit = True
            limit = _recording.MAX_BYTES // 2**20
            logger.warning("%s has reached %d MiB. Each time it does, its older half is dropped.", self.path, limit)
        for _ in steps:
            self._waiting.popleft()
        self._told_of_overflow = False


def _lines(step: int, outcome: Outcome) -> str:
    """Of the lookups, a trace holds only the copy."""
    contexts, drafted, plain, lines = outcome.contexts, outcome.has_drafts, outcome.proposed == 0, ""
    each_context = [None] * len(plain) if contexts is None else contexts.tolist()
    copies: list[CopyLabel | None] = [None] * len(plain)
    if (proposals := outcome.lookups.get(COPY)) is not None:
        columns = proposals.matched, *outcome.lookup_labels(COPY), proposals.lengths
        for row in np.flatnonzero(proposals.searched):
            matched, known, right, length = (int(column[row]) for column in columns)
            copies[row] = (matched, known, right, length) if matched and length < COPY_SIZE else (matched, known, right)
    useful: list[int | None] = [None] * len(plain)
    if (slots := outcome.useful_slots) is not None:  # it is written only where a block could reach the answer's end
        for row in np.flatnonzero(slots < np.maximum(outcome.proposed, COPY_SIZE)):
            useful[row] = int(slots[row])
    if rounds := outcome.drafter_rounds():
        lines = rounds.lines(
            step,
            list(compress(each_context, drafted)),
            list(compress(copies, drafted)),
            list(compress(useful, drafted)),
            _trees(outcome) if outcome.tree_nodes else None,
        )
    # A step that verifies copies has a line even for a request with none, or the trace would flatter them.
    if proposals is not None and not plain.all():
        for row in np.flatnonzero(~drafted & proposals.searched):
            lines += copy_line(step, each_context[row], outcome.each_kind[row], copies[row] or (0, 0, 0), useful[row])
        plain &= ~proposals.searched
    if plain.any():
        lines += plain_line(step, int(plain.sum()), None if contexts is None else round(contexts[plain].mean()))
    return lines


def _trees(outcome: Outcome) -> list[TreeLabel]:
    """A tree's first nodes are a smaller tree, so a round also shows what that would have accepted."""
    assert outcome.tree_notes is not None
    sizes = [nodes for nodes in TREE_NODES if nodes < outcome.tree_nodes] + [outcome.tree_nodes]
    accepted = (outcome.tree_notes[..., ACCEPTED] > 0).cumsum(axis=1)[:, np.subtract(sizes, 1)]
    gained = np.minimum(accepted, outcome.really_gained[:, None]).tolist()
    return [
        {"chain": chain, "accepted": dict(zip(sizes, own, strict=True))}
        for chain, own in zip(outcome.gained.tolist(), gained, strict=True)
    ]
