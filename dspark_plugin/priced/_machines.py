"""The stated machines: each is a GPU with a target and a drafter on it. docs/bench.md says how far off they are."""

import math
from dataclasses import dataclass, replace

_SMALL_TILE_ROWS, _TILE_ROWS = 16, 64
"""A matrix product takes as long as if its rows filled whole tiles."""
_UNHIDDEN_SHARE = 0.5
"""Of reading and arithmetic, the longer hides only part of the shorter. So the knee of a cost curve is round."""
_ACTIVATION_WIDTHS = 20
"""Between its matrix products, a layer moves so many numbers for each token, in units of the hidden size."""


@dataclass(frozen=True, kw_only=True)
class Layers:
    """A model without its heads. Sizes are for one layer."""

    count: int
    weights: float
    """Those that every token uses."""
    kv_weights: float
    """Of those, the ones that make keys and values."""
    kv_bytes: int
    """For each token in the cache."""
    flops_per_pair: int
    """For one query's attention to one token."""
    kernels: int
    bytes_per_weight: float = 2
    experts: int = 1
    active_experts: int = 1
    expert_weights: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Machine:
    name: str
    description: str
    hardware: str
    memory_bytes: float
    bytes_per_second: float
    flops_per_second: float
    target: Layers
    drafter: Layers
    hidden_size: int
    vocab_size: int
    markov_rank: int = 256
    taps: int = 5
    kernel_seconds: float = 2e-6
    """The device's time for a kernel with nothing to do."""
    launch_seconds: float = 7.5e-6
    """The host's time to launch a kernel or a graph."""
    python_call_seconds: float = 0.2e-6
    builtin_call_seconds: float = 0.05e-6
    array_call_seconds: float = 4e-6
    """For one into NumPy or torch. It covers the operators and indexing around it, which cannot be counted."""
    noise: float = 0.02
    """The standard deviation of a pass's time, as a share of it."""

    def seconds(self, *, bytes_moved: float, flops: float = 0.0) -> float:
        shorter, longer = sorted((bytes_moved / self.bytes_per_second, flops / self.flops_per_second))
        return longer + _UNHIDDEN_SHARE * shorter

    def product_seconds(self, rows: int, weights: float) -> float:
        """With weights of 16 bits."""
        return self.seconds(bytes_moved=2 * weights, flops=2 * weights * _tiled(rows))

    def pass_seconds(self, layers: Layers, *, rows: int, kv_tokens: float, pairs: float) -> float:
        """`kv_tokens` are read from the cache by each layer, whose queries make so many `pairs` with them."""
        experts_read = layers.experts * (1 - (1 - layers.active_experts / layers.experts) ** rows)
        products = self.seconds(
            bytes_moved=(layers.weights + experts_read * layers.expert_weights) * layers.bytes_per_weight,
            flops=2 * (layers.weights + layers.active_experts * layers.expert_weights) * _tiled(rows),
        )
        attention = self.seconds(bytes_moved=kv_tokens * layers.kv_bytes, flops=pairs * layers.flops_per_pair)
        activations = self.seconds(bytes_moved=2 * rows * _ACTIVATION_WIDTHS * self.hidden_size)
        return layers.count * (products + attention + activations + layers.kernels * self.kernel_seconds)


def _tiled(rows: int) -> int:
    tile = _SMALL_TILE_ROWS if rows <= _TILE_ROWS else _TILE_ROWS
    return tile * math.ceil(rows / tile)


_QWEN3_8B = Layers(count=36, weights=193e6, kv_weights=8.4e6, kv_bytes=4096, flops_per_pair=16_384, kernels=11)
_DEEPSEEK_V3 = Layers(
    count=61,
    weights=231e6,
    kv_weights=4.1e6,
    kv_bytes=1152,
    flops_per_pair=278_528,
    kernels=28,
    bytes_per_weight=1,
    experts=256,
    active_experts=8,
    expert_weights=42e6,
)
_H100 = Machine(
    name="h100",
    description="Qwen3-8B in 16 bits with a drafter of five layers, on one H100",
    hardware="one H100",
    memory_bytes=80e9,
    bytes_per_second=3.0e12,
    flops_per_second=800e12,
    target=_QWEN3_8B,
    drafter=replace(_QWEN3_8B, count=5),
    hidden_size=4096,
    vocab_size=151_936,
)
_L4 = replace(
    _H100,
    name="l4",
    description="Qwen3-8B in 16 bits with a drafter of five layers, on one L4",
    hardware="one L4",
    memory_bytes=24e9,
    bytes_per_second=0.27e12,
    flops_per_second=70e12,
)
_SPARSE = Machine(
    name="sparse",
    description="DeepSeek-V3's shape in 8 bits with a drafter of three such layers, on eight H200s taken as one",
    hardware="eight H200s taken as one",
    memory_bytes=8 * 141e9,
    bytes_per_second=8 * 4.3e12,
    flops_per_second=8 * 400e12,
    target=_DEEPSEEK_V3,
    drafter=replace(_DEEPSEEK_V3, count=3),
    hidden_size=7168,
    vocab_size=129_280,
    taps=3,
)
MACHINES = {machine.name: machine for machine in (_H100, _L4, _SPARSE)}
