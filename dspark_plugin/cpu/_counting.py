"""Counting what an engine's step would ask of a GPU and of its host.

A launch is one torch operator, or one call of a function that stands in for a GPU's kernel. Views and allocations
launch nothing. A CPU cannot tell the host's tensors from the device's, so operators on either are counted.
"""

import re
import sys
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from dspark_plugin.cpu._graph import ALLOCATIONS, COMPOSITE, Graph
from dspark_plugin.cpu._pool import poison

_STANDS_IN_FOR_A_KERNEL = re.compile(
    r"(vllm_ext|sglang_ext)\.cpu\._(kernels|layers|ops|gpu_attention)|dspark_plugin\.cpu\._(layers|linear|paged)"
    r"|dspark_plugin\.runtime\.device\.kernels\._on_host|sglang\.kernels\.|triton\."
)
_COPIES_FOR_THE_ENGINE = re.compile(r"async_tensor_h2d|async_h2d|copy_to_host|async_copy_to_np")
_OF_THE_PLUGIN = re.compile(r"(dspark_plugin|vllm_ext|sglang_ext)\.(?!cpu\.)")
_FREE = {*ALLOCATIONS, torch.ops.aten._local_scalar_dense, torch.ops.aten.lift_fresh, torch.ops.aten._unsafe_view}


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


class StepCounter(TorchDispatchMode):
    """Make it before the engine captures its graphs. It then watches the thread that calls `begin`."""

    def __init__(self) -> None:
        super().__init__()
        self._counts, self._counting = StepCounts(), False
        self._kernel_frame: FrameType | None = None
        self._uncounted_frame: FrameType | None = None
        add, replay = Graph._add, Graph.replay

        def add_and_count(graph: Any, function: Any, args: Any, kwargs: Any, *rest: Any) -> Any:
            if function is not poison:
                self._count(function, args, kwargs, vars(graph).setdefault("counts", StepCounts()))
            return add(graph, function, args, kwargs, *rest)

        def replay_and_count(graph: Any) -> None:
            started, profile = time.thread_time(), sys.getprofile()
            sys.setprofile(None)
            with _disable_current_modes():
                replay(graph)
            self._counts.replays += 1
            if self._counting:
                self._counts.inside_graphs += graph.counts.outside_graphs + graph.counts.copies
                self._counts.collectives += graph.counts.collectives
            sys.setprofile(profile)
            self._counts.host_seconds -= time.thread_time() - started

        Graph._add, Graph.replay = add_and_count, replay_and_count  # type: ignore[method-assign, assignment]

    def begin(self, *, counts: bool) -> None:
        """Counting slows a step a great deal, so a step is either counted or timed."""
        self._counts, self._counting = StepCounts(), counts
        if counts:
            self.__enter__()
            sys.setprofile(self._count_call)
        self._counts.host_seconds -= time.thread_time()

    def end(self) -> StepCounts:
        self._counts.host_seconds += time.thread_time()
        if self._counting:
            sys.setprofile(None)
            self.__exit__(None, None, None)
        self._counting = False
        return self._counts

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "aten" and func.has_kernel_for_dispatch_key(COMPOSITE):
            with self:  # inference mode leaves these whole, and one may be a view or several launches
                return func._op_dk(COMPOSITE, *args, **kwargs)
        if self._counting:
            self._count(func, args, kwargs, self._counts)
        return func(*args, **kwargs)

    def _count_call(self, frame: FrameType, event: str, argument: object) -> None:
        module = frame.f_globals.get("__name__", "")
        if self._uncounted_frame is not None:
            if event == "return" and frame is self._uncounted_frame:
                self._uncounted_frame = None
        elif event == "call" and _STANDS_IN_FOR_A_KERNEL.match(module):
            self._uncounted_frame = frame  # on a GPU, what it calls is part of the kernel
        elif event == "call" and _OF_THE_PLUGIN.match(module):
            self._counts.python_calls[_name(frame)] += 1

    def _count(self, operator: Any, args: Any, kwargs: Any, counts: StepCounts) -> None:
        frames = list(_callers())
        for frame in reversed(frames):
            copies = _COPIES_FOR_THE_ENGINE.fullmatch(frame.f_code.co_name)
            if copies or _STANDS_IN_FOR_A_KERNEL.match(frame.f_globals.get("__name__", "")):
                if frame is not self._kernel_frame:
                    self._kernel_frame = frame
                    (counts.copies if copies else counts.outside_graphs)[_name(frame)] += 1
                return
        if not isinstance(operator, torch._ops.OpOverload):
            counts.outside_graphs[getattr(operator, "__name__", "a kernel")] += 1
        elif not (operator.is_view or operator.overloadpacket in _FREE or torch.Tag.inplace_view in operator.tags):
            crosses = kwargs.get("non_blocking") or (operator is torch.ops.aten.copy_.default and args[2:] == (True,))
            kind = counts.collectives if operator.namespace == "c10d" else counts.copies if crosses else None
            (counts.outside_graphs if kind is None else kind)[f"{_name(frames[0])}: {operator.__name__}"] += 1


def _callers() -> Iterable[FrameType]:
    """The innermost first, without those of torch and of the stand-in for a graph."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if not frame.f_globals.get("__name__", "").startswith(("torch.", __name__, Graph.__module__)):
            yield frame
        frame = frame.f_back


def _name(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}"
