"""The price of a launch outside the models' layers: the heads, sampling, and all that is tiny.

A tensor is priced as if its rows had the stated model's width. So a head over a quarter of the vocabulary costs a
quarter of the stated head, whatever the model that really runs.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from dspark_plugin.cpu import Launch, LaunchKind, tensors_in
from dspark_plugin.priced._machines import Machine

_aten = torch.ops.aten
_BYTES_PER_NUMBER = 2
_TOUCH_ONLY_INDEXED = {
    *(_aten.gather, _aten.index, _aten.index_select),
    *(_aten.scatter_, _aten.index_copy_, _aten.index_put_),
}
_SELECTIONS: dict[object, tuple[int, int]] = {_aten.topk: (12, 4), _aten.sort: (12, 16)}
"""The kernels that each takes on a GPU, and how often they read the tensor."""


def product_shape(operator: Any, args: Any) -> tuple[int, int, int] | None:
    """The rows, the inputs and the outputs of a product with one matrix of weights."""
    packet = getattr(operator, "overloadpacket", None)
    if packet is torch.ops.mkldnn._linear_pointwise:
        outputs, inputs = args[1].shape
        return args[0].numel() // inputs, inputs, outputs
    if packet in (_aten.mm, _aten.addmm, _aten.addmm_):
        x, weights = args[:2] if packet is _aten.mm else args[1:3]
        return len(x), weights.shape[0], weights.shape[1]
    return None


class OperatorPrices:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._head_inputs: dict[int, int] = {}
        self._stated_widths: dict[int, float] = {}
        """By the real width of a row: that of a hidden state, of a Markov embedding, and of each head's logits."""
        self._vocab_scale = 1.0

    def learn_sizes(self, *, hidden_size: int, vocab_size: int, markov_rank: int = 0) -> None:
        """Those of a model that really runs."""
        machine = self._machine
        self._head_inputs |= {markov_rank: machine.markov_rank, hidden_size: machine.hidden_size}
        self._stated_widths |= self._head_inputs | {vocab_size: machine.vocab_size}
        self._vocab_scale = machine.vocab_size / vocab_size

    def device_seconds(self, launch: Launch) -> float:
        seconds = self._head_seconds(launch)
        if launch.kind is LaunchKind.PART:
            return seconds
        packet = None if launch.is_stand_in else getattr(launch.operator, "overloadpacket", None)
        kernels, reads = _SELECTIONS.get(packet, (1, 1))
        if not seconds:
            given = dict(launch.frame.f_locals) if launch.is_stand_in else (launch.args, launch.kwargs, launch.result)
            numbers = self._numbers_moved(tensors_in(given), only_indexed=packet in _TOUCH_ONLY_INDEXED)
            seconds = self._machine.seconds(bytes_moved=reads * numbers * _BYTES_PER_NUMBER)
        return seconds + kernels * self._machine.kernel_seconds

    def _head_seconds(self, launch: Launch) -> float:
        """For the LM head or the Markov head, over any share of the vocabulary. For all else it is 0."""
        rows, inputs, outputs = product_shape(launch.operator, launch.args) or (0, 0, 0)
        if outputs <= 1 or inputs not in self._head_inputs:
            return 0.0
        logits = self._stated_widths.setdefault(outputs, outputs * self._vocab_scale)
        written = self._machine.seconds(bytes_moved=rows * logits * _BYTES_PER_NUMBER)
        return self._machine.product_seconds(rows, self._head_inputs[inputs] * logits) + written

    def _numbers_moved(self, tensors: list[Tensor], *, only_indexed: bool) -> float:
        """A kernel that is given a whole table touches only as many of its rows as its smallest like tensor has."""
        by_width = defaultdict(list)
        for tensor in {id(tensor): tensor for tensor in tensors if tensor.is_floating_point()}.values():
            width = next(
                (size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step == 1 < size), 1
            )
            by_width[width].append(tensor.numel() / width * self._stated_widths.get(width, width))
        if only_indexed:
            return 2 * min(map(min, by_width.values()), default=0)
        return sum([len(sizes) * min(sizes) for width, sizes in by_width.items() if width in self._stated_widths])
