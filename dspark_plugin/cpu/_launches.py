"""Watching what an engine would launch on a GPU, and the calls that its host makes meanwhile.

A launch is one torch operator, or one call of a function that stands in for a GPU's kernel. Views and allocations
launch nothing. A CPU cannot tell the host's tensors from the device's, so operators on either are launches.
"""

import abc
import enum
import functools
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from dspark_plugin.cpu._graph import ALLOCATIONS, COMPOSITE, Graph, is_in_capture
from dspark_plugin.cpu._pool import poison

_STANDS_IN_FOR_A_KERNEL = re.compile(
    r"(vllm_ext|sglang_ext)\.cpu\._(kernels|layers|ops|gpu_attention)|dspark_plugin\.cpu\._(layers|linear|paged)"
    r"|dspark_plugin\.runtime\.device\.kernels\._on_host|sglang\.kernels\.|triton\."
)
_COPIES_FOR_THE_ENGINE = frozenset(["async_tensor_h2d", "async_h2d", "copy_to_host", "async_copy_to_np"])
_FREE = {*ALLOCATIONS, torch.ops.aten._local_scalar_dense, torch.ops.aten.lift_fresh, torch.ops.aten._unsafe_view}


class LaunchKind(enum.Enum):
    KERNEL = enum.auto()
    COPY = enum.auto()
    """Between the host and the device."""
    COLLECTIVE = enum.auto()
    PART = enum.auto()
    """A further operator in a stand-in whose launch has been reported. On a GPU it is part of that kernel."""


class Launch(NamedTuple):
    kind: LaunchKind
    operator: Any
    """A torch operator, or a function that a graph has recorded whole."""
    args: Any
    kwargs: Any
    result: Any
    frame: FrameType
    """That of the stand-in, if there is one, and else that of the operator's caller."""
    is_stand_in: bool


class _Code(enum.Enum):
    """What a module's code is to the watcher."""

    ENGINE = enum.auto()
    """The engine's, the plugin's or a library's. The host of a GPU would run it too."""
    KERNEL = enum.auto()
    IMPORT = enum.auto()
    """How much an import does depends on what the disk has cached."""
    WATCHER = enum.auto()
    TORCH = enum.auto()
    """Torch's own Python, and the stand-in for a graph. It is passed over, but what it calls is not."""


_OPAQUE = _Code.KERNEL, _Code.IMPORT
"""What these call is no part of a step's work on the host."""


@functools.cache
def _code_of(module: str | None) -> _Code:
    module = module or ""
    if module == __name__:
        return _Code.WATCHER
    if module.startswith("importlib."):
        return _Code.IMPORT
    if module.startswith(("torch.", Graph.__module__)):
        return _Code.TORCH
    return _Code.KERNEL if _STANDS_IN_FOR_A_KERNEL.match(module) else _Code.ENGINE


class LaunchWatcher(TorchDispatchMode, abc.ABC):
    """Make it before the engine captures its graphs. It sees all captures, and whatever runs inside `watching`."""

    def __init__(self) -> None:
        super().__init__()
        self._stand_in_frame: FrameType | None = None
        self._opaque_frame: FrameType | None = None
        add, replay = Graph._add, Graph.replay

        def add_and_report(graph: Graph, function: Any, args: Any, kwargs: Any, returned: Any = None) -> Any:
            if function is not poison and (launch := self._launch_of(function, args, kwargs, returned)):
                self.on_captured(graph, launch)
            return add(graph, function, args, kwargs, returned)

        def replay_and_report(graph: Graph) -> None:
            with self.unwatched():
                self.on_replay(graph, functools.partial(replay, graph))

        Graph._add, Graph.replay = add_and_report, replay_and_report  # type: ignore[method-assign, assignment]

    @abc.abstractmethod
    def on_launch(self, launch: Launch) -> None:
        """One outside any graph."""

    @abc.abstractmethod
    def on_captured(self, graph: Graph, launch: Launch) -> None: ...

    @abc.abstractmethod
    def on_replay(self, graph: Graph, replay: Callable[[], None]) -> None:
        """It must call `replay`."""

    @abc.abstractmethod
    def on_call(self, frame: FrameType, builtin: Any) -> None:
        """`builtin` is None for a function in Python. Otherwise it is the function, and `frame` is its caller's."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        if sys.getprofile() == self._see_call:  # a second watch would see each launch twice
            yield
            return
        with self, _profiled_by(self._see_call):
            yield

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        """Not for use in a capture, which it would hide operators from."""
        with _profiled_by(None), _disable_current_modes():
            yield

    def run_operator(self, operator: Any, args: Any, kwargs: Any) -> Any:
        return operator(*args, **kwargs)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled, and torch's guard would double the time of each operator

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _is_composite(func):
            with self:  # inference mode leaves these whole, and one may be a view or several launches
                return func._op_dk(COMPOSITE, *args, **kwargs)
        result = self.run_operator(func, args, kwargs)
        if not is_in_capture() and (launch := self._launch_of(func, args, kwargs, result)):
            self.on_launch(launch)
        return result

    def _see_call(self, frame: FrameType, event: str, argument: object) -> None:
        if self._opaque_frame is not None:
            if event == "return" and frame is self._opaque_frame:
                self._opaque_frame = None
        elif event in ("call", "c_call"):
            code = _code_of(frame.f_globals.get("__name__"))
            if code is _Code.ENGINE:
                self.on_call(frame, argument)
            elif event == "call" and (code in _OPAQUE or frame.f_code.co_name == "__torch_dispatch__"):
                self._opaque_frame = frame

    def _launch_of(self, operator: Any, args: Any, kwargs: Any, result: Any) -> Launch | None:
        caller, stand_in = _callers()
        if stand_in is not None:
            is_new, self._stand_in_frame = stand_in is not self._stand_in_frame, stand_in
            kind = LaunchKind.COPY if stand_in.f_code.co_name in _COPIES_FOR_THE_ENGINE else LaunchKind.KERNEL
            return Launch(kind if is_new else LaunchKind.PART, operator, args, kwargs, result, stand_in, True)
        kind = LaunchKind.KERNEL
        if isinstance(operator, torch._ops.OpOverload):
            if _is_free(operator):
                return None
            if operator.namespace == "c10d":
                kind = LaunchKind.COLLECTIVE
            elif kwargs.get("non_blocking") or (operator is torch.ops.aten.copy_.default and args[2:] == (True,)):
                kind = LaunchKind.COPY
        return Launch(kind, operator, args, kwargs, result, caller, False)


@functools.cache
def _is_composite(operator: Any) -> bool:
    return operator.namespace == "aten" and operator.has_kernel_for_dispatch_key(COMPOSITE)


@functools.cache
def _is_free(operator: Any) -> bool:
    is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
    return is_view or operator.overloadpacket in _FREE or operator.namespace == "profiler"


def _callers() -> tuple[FrameType, FrameType | None]:
    """The innermost caller that is not torch, and the outermost that stands in for a kernel or a copy."""
    frame: FrameType | None = sys._getframe()
    caller = stand_in = None
    while frame is not None:
        code = _code_of(frame.f_globals.get("__name__"))
        if code is _Code.KERNEL or code is _Code.ENGINE:
            caller = caller or frame
            if code is _Code.KERNEL or frame.f_code.co_name in _COPIES_FOR_THE_ENGINE:
                stand_in = frame
        frame = frame.f_back
    assert caller is not None
    return caller, stand_in


@contextmanager
def _profiled_by(function: Any) -> Iterator[None]:
    before = sys.getprofile()
    sys.setprofile(function)
    try:
        yield
    finally:
        sys.setprofile(before)
