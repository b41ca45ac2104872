"""Counting what an engine's step would ask of a GPU and of its host."""

import re
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from types import FrameType

from dspark_plugin.cpu._graph import Graph
from dspark_plugin.cpu._launches import Launch, LaunchKind, LaunchWatcher

_OF_THE_PLUGIN = re.compile(r"(dspark_plugin|vllm_ext|sglang_ext)\.(?!cpu\.|priced\.)")


@dataclass(kw_only=True)
class StepCounts:
    """Each counter is by the function that is responsible."""

    outside_graphs: Counter[str] = field(default_factory=Counter)
    inside_graphs: Counter[str] = field(default_factory=Counter)
    copies: Counter[str] = field(default_factory=Counter)
    """Between the host and the device."""
    collectives: Counter[str] = field(default_factory=Counter)
    python_calls: Counter[str] = field(default_factory=Counter)
    """Into the plugin's own code."""
    replays: int = 0
    host_seconds: float = 0.0
    """The thread's own time, less that in replayed graphs."""


class StepCounter(LaunchWatcher):
    """Make it before the engine captures its graphs. It then watches the thread that calls `begin`."""

    def __init__(self) -> None:
        super().__init__()
        self._counts, self._counting, self._watch = StepCounts(), False, ExitStack()

    def begin(self, *, counts: bool) -> None:
        """Counting slows a step a great deal, so a step is either counted or timed."""
        self._counts, self._counting = StepCounts(), counts
        if counts:
            self._watch.enter_context(self.watching())
        self._counts.host_seconds -= time.thread_time()

    def end(self) -> StepCounts:
        self._counts.host_seconds += time.thread_time()
        self._watch.close()
        self._counting = False
        return self._counts

    def on_launch(self, launch: Launch) -> None:
        _count(launch, self._counts)

    def on_captured(self, graph: Graph, launch: Launch) -> None:
        _count(launch, _counts_of(graph))

    def on_replay(self, graph: Graph, replay: Callable[[], None]) -> None:
        started, captured = time.thread_time(), _counts_of(graph)
        replay()
        self._counts.replays += 1
        if self._counting:
            self._counts.inside_graphs += captured.outside_graphs + captured.copies
            self._counts.collectives += captured.collectives
        self._counts.host_seconds -= time.thread_time() - started

    def on_call(self, frame: FrameType, builtin: object) -> None:
        if builtin is None and _OF_THE_PLUGIN.match(frame.f_globals.get("__name__", "")):
            self._counts.python_calls[_name(frame)] += 1


def _counts_of(graph: Graph) -> StepCounts:
    return vars(graph).get("counts") or vars(graph).setdefault("counts", StepCounts())


def _count(launch: Launch, counts: StepCounts) -> None:
    if launch.kind is not LaunchKind.PART:
        counter = {LaunchKind.COPY: counts.copies, LaunchKind.COLLECTIVE: counts.collectives}
        operator = "" if launch.is_stand_in else f": {getattr(launch.operator, '__name__', 'a kernel')}"
        counter.get(launch.kind, counts.outside_graphs)[_name(launch.frame) + operator] += 1


def _name(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}"
