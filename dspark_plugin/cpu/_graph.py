"""A stand-in for `torch.cuda.CUDAGraph` on a CPU, which fails where CUDA would.

Capture records each operator and kernel with the memory and the scalars that it was given, and a replay runs that
record. So no other Python runs again, a scalar is frozen, a write in place is seen and a rebound attribute is not.
Reading a tensor on the host aborts a capture, and memory that nothing wrote is poisoned.

It shows nothing of streams, races, the GPU's kernels or their timing.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from dspark_plugin.cpu._pool import Pool, poison

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_aten = torch.ops.aten
ALLOCATIONS = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten.new_empty_strided}
_INDEXING = {_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_}
_HOST_READS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.cpu}
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd

_recording: "Graph | None" = None
"""The graph being captured. None inside a kernel, which is opaque."""
_is_in_capture = False


class CaptureError(RuntimeError):
    """The captured code does what a CUDA graph cannot hold."""


@dataclass(frozen=True, slots=True)
class _Launch:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[tuple[int, Tensor]]
    """The place of each new tensor among those that the function returns, and the memory that it goes to."""


class Graph:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.reset()

    def reset(self) -> None:
        self._launches: list[_Launch] = []
        self._pool = Pool()

    @torch.inference_mode()
    def replay(self) -> None:
        for launch in self._launches:
            returned = launch.function(*launch.args, **launch.kwargs)
            if not launch.results:
                continue
            tensors = [returned] if isinstance(returned, Tensor) else tensors_in(returned)
            for place, memory in launch.results:
                if tensors[place].shape != memory.shape:
                    raise CaptureError(f"the shape that {launch.function} returns depends on the data")
                memory.copy_(tensors[place])

    def _add(self, function: Callable[..., Any], args: Any, kwargs: Any, returned: Any = None) -> Any:
        """Returns `returned`, with its new tensors moved to this graph's memory."""
        given = {_address(tensor) for tensor in tensors_in((args, kwargs))}
        results, places = [], itertools.count()

        def moved(tensor: Tensor) -> Tensor:
            place = next(places)
            if _address(tensor) in given or not tensor.numel():
                return tensor
            results.append((place, self._pool.hold(lent := self._pool.lend(tensor))))
            return lent

        held_args, held_kwargs = _mapped(self._pool.hold, (args, kwargs))
        returned = _mapped(moved, returned)
        self._launches.append(_Launch(function, held_args, held_kwargs, results))
        return returned

    def _add_operator(self, operator: Any, args: Any, kwargs: Any) -> Any:
        if operator.is_view or torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)
        if operator.overloadpacket in ALLOCATIONS:
            # Zeros for now, since the rest of the capture computes on them.
            self._add(poison, (lent := self._pool.lend(operator(*args, **kwargs).zero_()),), {})
            return lent
        parameters = operator._schema.arguments
        named = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
        written = [named.get(each.name) for each in parameters if each.alias_info and each.alias_info.is_write]
        if operator.namespace == "c10d":  # a collective writes its first argument, and returns before it has
            operator, written = functools.partial(_awaited, operator), args[0]
        with self._undone(written):
            return self._add(operator, args, kwargs, operator(*args, **kwargs))

    @contextmanager
    def _undone(self, written: Any) -> Iterator[None]:
        """A call is run to learn the shapes of its results. But on a GPU, capture changes nothing."""
        kept = [(tensor, tensor.clone()) for tensor in tensors_in(written) if not self._pool.owns(tensor)]
        yield
        with torch.inference_mode():
            for tensor, before in kept:
                if 0 not in tensor.stride():  # an expanded tensor cannot have been written
                    tensor.copy_(before)


@contextmanager
def capture(cuda_graph: Graph, *args: Any, **kwargs: Any) -> Iterator[None]:
    """In place of `torch.cuda.graph`. Its pool and its stream are ignored."""
    global _is_in_capture
    cuda_graph.reset()
    _is_in_capture = True
    try:
        with _now_recording(cuda_graph), _HostReads(), _Operators():
            yield
        cuda_graph._pool.poison()
    finally:
        _is_in_capture = False


def capturing() -> bool:
    return _recording is not None


def is_in_capture() -> bool:
    """Unlike `capturing`, this also holds while the stand-in does its own work, or runs a kernel for its shapes."""
    return _is_in_capture


def kernel(function: Callable[Parameters, Any]) -> Callable[Parameters, None]:
    """One opaque launch, which writes into tensors that it is given and may read them on the host.

    Pass it tensors and scalars: any other object would be read afresh at each replay.
    """

    @functools.wraps(function)
    def launch(*args: Parameters.args, **kwargs: Parameters.kwargs) -> None:
        if (graph := _recording) is None:
            function(*args, **kwargs)
            return
        with _now_recording(None), _disable_current_modes():
            graph._add(function, args, kwargs)

    return launch


def kernel_with_result(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """The same for one that returns tensors. Capture copies its arguments, so give it no cache."""

    @functools.wraps(function)
    def launch(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if (graph := _recording) is None:
            return function(*args, **kwargs)
        with _now_recording(None), _disable_current_modes(), graph._undone((args, kwargs)):
            return graph._add(function, args, kwargs, function(*args, **kwargs))

    return launch


def on_host(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """One whose tensors a GPU's engine keeps on the host. It runs during capture, and a replay leaves it out."""

    @functools.wraps(function)
    def run(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        with _now_recording(None):
            return function(*args, **kwargs)

    return run


class _Operators(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (graph := _recording) is None:
            return func(*args, **kwargs)
        if func.namespace == "aten" and func.has_kernel_for_dispatch_key(COMPOSITE):
            with self:  # inference mode leaves these whole, and one may hide a read on the host
                return func._op_dk(COMPOSITE, *args, **kwargs)
        if func.namespace == "vllm":
            with self:  # such an operator is Python that launches kernels, which a replay does not run again
                return func._op_dk(torch._C.DispatchKey.CPU, *args, **kwargs)
        if _waits_for_device(func, args, kwargs):
            raise CaptureError(f"{func} waits for the device, which capture does not allow")
        with _now_recording(None):
            return graph._add_operator(func, args, kwargs)


class _HostReads(TorchFunctionMode):
    """The reads that reach no operator."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if capturing() and func in _HOST_READS:
            raise CaptureError(f"Tensor.{func.__name__} waits for the device, which capture does not allow")
        return func(*args, **kwargs or {})


def _awaited(collective: Any, *args: Any, **kwargs: Any) -> Any:
    returned = collective(*args, **kwargs)
    torch.distributed.Work.unbox(returned[-1] if isinstance(returned, tuple) else returned).wait()
    return returned


def _waits_for_device(operator: Any, args: Any, kwargs: Any) -> bool:
    if operator.overloadpacket in _INDEXING:
        by_mask = any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(args[1]))
        # One number through one mask is a `masked_fill_`, which counts nothing.
        fills = operator.overloadpacket is not _aten.index and len(args[1]) == 1 and args[2].dim() == 0
        return by_mask and not fills
    if operator.overloadpacket is _aten.lift_fresh:  # `torch.tensor([...])` is a blocking copy from the host
        return args[0].dim() > 0
    sized_by_data = torch.Tag.dynamic_output_shape in operator.tags and kwargs.get("output_size") is None
    return sized_by_data or torch.Tag.data_dependent_output in operator.tags


@contextmanager
def _now_recording(graph: Graph | None) -> Iterator[None]:
    global _recording
    before, _recording = _recording, graph
    try:
        yield
    finally:
        _recording = before


def _mapped(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """It passes over packed weights, which torch cannot address. Torch's own pytrees would double a capture's time."""
    if isinstance(tree, Tensor):
        return tree if tree.is_mkldnn else function(tree)
    if isinstance(tree, dict):
        return {name: _mapped(function, part) for name, part in tree.items()}
    if isinstance(tree, list | tuple):
        parts = [_mapped(function, part) for part in tree]
        return type(tree)(*parts) if hasattr(tree, "_fields") else type(tree)(parts)
    return tree


def tensors_in(tree: Any) -> list[Tensor]:
    """In the order in which `_mapped` meets them."""
    if isinstance(tree, Tensor):
        return [] if tree.is_mkldnn else [tree]
    parts = tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list | tuple) else ()
    return [tensor for part in parts for tensor in tensors_in(part)]


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
