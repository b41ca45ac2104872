"""The meter: it moves the timeline on by the price of whatever the engine really runs.

It is told nothing by the plugin, so it prices a stock engine in the same way.
"""

import enum
import functools
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from types import FrameType
from typing import Any

from dspark_plugin.cpu import Graph, Group, Launch, LaunchKind, LaunchWatcher, capturing, kernel, tensors_in
from dspark_plugin.priced._machines import Machine
from dspark_plugin.priced._timeline import Timeline
from dspark_plugin.priced.metering._operators import OperatorPrices, product_shape
from dspark_plugin.runtime import swapped

_KERNELS_TO_STORE_KV = 4
_KERNELS_TO_MERGE_ATTENTION = 4
"""For a tree, FlashAttention runs a second time, transposes both parts' sums, and merges the parts."""


class Pass(enum.Enum):
    """Work that is priced whole, as the stated model's, by its rows and the context that it attends to."""

    TARGET = enum.auto()
    DRAFTER = enum.auto()
    STEPWISE_DRAFTER = enum.auto()
    """One pass of MTP or EAGLE, which is a layer of the target's."""
    PROJECTION = enum.auto()
    """From the target's states to the drafter's width."""
    DRAFTER_KV = enum.auto()
    """From there into the drafter's cache."""


def wrap_method(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    """The wrapper is called with the original, and then with the original's arguments."""
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))


class Meter(LaunchWatcher):
    """Make it before the engine loads its models. It prices what runs inside `watching`."""

    def __init__(self, machine: Machine) -> None:
        super().__init__()
        self.machine, self.timeline, self.operators = machine, Timeline(), OperatorPrices(machine)
        self._layers = {
            Pass.TARGET: machine.target,
            Pass.DRAFTER: machine.drafter,
            Pass.STEPWISE_DRAFTER: replace(machine.target, count=1),
        }
        self._noise = random.Random(0)
        self._is_in_pass = self._is_in_replay = self._skips_products = False
        self._kv_tokens = self._pairs = 0
        """Of the attention since the last pass was priced, summed over its layers."""
        self._attends_in_parts = False
        wrap_method(Group, "attend", self._attend)

    def price_as(self, kind: Pass, owner: object, method: str, *, layers: int = 1) -> None:
        """That method's first tensor has a row for each token. The model that really runs has so many `layers`."""
        original, charge = getattr(owner, method), kernel(self._charge_pass)

        @functools.wraps(original)
        def priced(*args: Any, **kwargs: Any) -> Any:
            stays_watched = capturing() or self._skips_products
            with swapped(self, "_is_in_pass", True), nullcontext() if stays_watched else self.unwatched():
                result = original(*args, **kwargs)
                # In a graph this is a launch, so that each replay is priced by its own contexts.
                charge(kind, len(tensors_in((args, kwargs))[0]), layers)
            return result

        setattr(owner, method, priced)

    @contextmanager
    def without_arithmetic(self) -> Iterator[None]:
        """For made-up steps, whose results no one reads. Products with weights give zeros, and keep their price."""
        with self.watching(), swapped(self, "_skips_products", True):
            yield

    def run_operator(self, operator: Any, args: Any, kwargs: Any) -> Any:
        if self._skips_products and (shape := product_shape(operator, args)) and not operator._schema.is_mutable:
            return args[0].new_zeros(*(args[0].shape[:-1] if operator.namespace == "mkldnn" else shape[:1]), shape[2])
        return operator(*args, **kwargs)

    def on_launch(self, launch: Launch) -> None:
        if not self._is_in_pass:
            host_seconds = self.machine.launch_seconds * (launch.kind is not LaunchKind.PART)
            device_seconds = self.operators.device_seconds(launch)
            self.timeline.queue(host_seconds=host_seconds, device_seconds=device_seconds)

    def on_captured(self, graph: Graph, launch: Launch) -> None:
        if not self._is_in_pass:
            seconds = self.operators.device_seconds(launch)
            vars(graph)["seconds_outside_passes"] = vars(graph).get("seconds_outside_passes", 0.0) + seconds

    def on_replay(self, graph: Graph, replay: Callable[[], None]) -> None:
        seconds = vars(graph).get("seconds_outside_passes", 0.0)
        self.timeline.queue(host_seconds=self.machine.launch_seconds, device_seconds=seconds)
        to_skip_products = self if self._skips_products else nullcontext()
        with swapped(self, "_is_in_replay", True), swapped(self, "_is_in_pass", True), to_skip_products:
            replay()

    def on_call(self, frame: FrameType, builtin: Any) -> None:
        if self._is_in_pass:
            return
        if builtin is None:
            self.timeline.host_seconds += self.machine.python_call_seconds
        elif (builtin.__module__ or type(builtin.__self__).__module__).startswith(("numpy", "scipy", "torch")):
            self.timeline.host_seconds += self.machine.array_call_seconds
        else:
            self.timeline.host_seconds += self.machine.builtin_call_seconds

    def _attend(self, attend: Callable[..., None], group: Group, *args: Any, **kwargs: Any) -> None:
        self._kv_tokens += group.kv_tokens
        self._pairs += group.pairs
        self._attends_in_parts |= kwargs.get("log_sums") is not None
        attend(group, *args, **kwargs)

    def _charge_pass(self, kind: Pass, rows: int, real_layers: int) -> None:
        machine = self.machine
        if layers := self._layers.get(kind):
            kv_tokens, pairs = self._kv_tokens / real_layers, self._pairs / real_layers
            if self._attends_in_parts:
                layers = replace(layers, kernels=layers.kernels + _KERNELS_TO_MERGE_ATTENTION)
            self._kv_tokens, self._pairs, self._attends_in_parts = 0, 0, False
            kernels = layers.count * layers.kernels
            seconds = machine.pass_seconds(layers, rows=rows, kv_tokens=kv_tokens, pairs=pairs)
        else:
            kernels, weights = 1, machine.taps * machine.hidden_size**2
            if kind is Pass.DRAFTER_KV:
                kernels = _KERNELS_TO_STORE_KV + machine.drafter.count
                weights = round(machine.drafter.count * machine.drafter.kv_weights)
            seconds = machine.product_seconds(rows, weights) + kernels * machine.kernel_seconds
        host_seconds = 0.0 if self._is_in_replay else kernels * machine.launch_seconds
        self.timeline.queue(host_seconds=host_seconds, device_seconds=seconds * self._noise.gauss(1, machine.noise))
