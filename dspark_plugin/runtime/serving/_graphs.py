"""Which graphs to add to an engine's. Each verify length of a whole batch, and each light pass, needs its own."""

import math
from bisect import bisect_left
from collections.abc import Collection, Iterable

from dspark_plugin.scheduler import DraftPass, Options, tuning

COPY_GRAPH_TOKENS = 256
"""Graphs are added for copies in steps up to this size. Beyond it a GPU charges for every token that is verified."""
TREE_NODES = 15, 31
"""With its anchor, a tree fills whole tiles of a GPU's products. One of 7 nodes gains little on a chain."""
_WIDE_GRAPHS, _WHOLE_PASS_GRAPHS, _SHORT_PASS_GRAPHS = 6, 20, 10
_FEW_REQUESTS = 1, 2, 4
"""The whole copies of so many requests get graphs that fit them, since copies gain most at a light load."""

Shape = tuple[int, int]
"""A decode graph: its requests, and the tokens of each, anchor included."""


def added_shapes(
    stock: Collection[Shape], options: Options, *, block_size: int, token_sizes: Iterable[int], max_requests: int
) -> list[Shape]:
    """No more graphs than the engine captures for itself, up to its largest size in tokens.

    The first width has half of them. Under `auto` that is the plain step's, which must keep up with plain decoding.
    """
    taken, sizes = {width for _, width in stock}, sorted(token_sizes)
    widths = [width for width in wanted_widths(options, block_size) if width not in taken]
    shapes: list[Shape] = []
    for place, width in enumerate(widths):
        spare, others = len(stock) - len(shapes), len(widths) - place - 1
        share = math.ceil(spare / (1 + (others if place else bool(others))))
        if share and (most := min(max_requests, sizes[-1] // width)):
            grid = sorted({min(math.ceil(size / width), most) for size in sizes})
            shapes += [(requests, width) for requests in thinned(grid, share)]
    return shapes


def copy_shapes(copy_size: int, max_requests: int) -> list[Shape]:
    """For batches that verify whole copies."""
    most = min(max_requests, COPY_GRAPH_TOKENS // (copy_size + 1))
    return [
        (requests, copy_size + 1)
        for requests in sorted({min(2**power, most) for power in range(most.bit_length() + 1)} - {0})
    ]


def wide_graph_sizes(token_sizes: Iterable[int], copy_size: int) -> list[int]:
    """Of the sizes of an engine's ragged graphs, those to capture a second time, for requests as long as a copy.

    Attention picks its kernels by a graph's longest request. So ordinary steps keep graphs of a block's width.
    """
    sizes = [size for size in sorted(token_sizes) if size > copy_size]
    few_copies = (bisect_left(sizes, requests * (copy_size + 1)) for requests in _FEW_REQUESTS)
    return sorted({*thinned(sizes, _WIDE_GRAPHS), *(sizes[place] for place in few_copies if place < len(sizes))})


def wanted_widths(options: Options, block_size: int) -> list[int]:
    """Tokens for each request, with the most useful first."""
    fixed = [1 + math.floor(options.budget_fraction * block_size + 0.5)] * (options.policy == "fixed")
    if options.policy in ("plain", "fixed") and not options.control:
        return fixed or [1]
    halves = {math.ceil((block_size + 1) / 2**times) for times in range(1, block_size.bit_length() + 1)}
    return list(dict.fromkeys([1, *fixed, *sorted(halves, reverse=True)]))


def light_passes(
    options: Options, block_size: int, max_requests: int, *, shortlist: bool, short: bool
) -> list[DraftPass]:
    """Those that a launch has a use for, if it can have a `shortlist` and `short` passes. The most useful is first."""
    if not options.may_choose:
        return []
    short = short and max_requests >= tuning.FEWEST_REQUESTS_FOR_SHORT_PASSES
    sizes = dict.fromkeys([block_size, *[math.ceil(block_size / 2), math.ceil(block_size / 4)] * short])
    heads = [True, False] if shortlist and options.shortlist else [False]
    return [DraftPass(slots, each) for each in heads for slots in sizes if each or slots < block_size]


def light_pass_sizes(light_pass: DraftPass, block_size: int, request_sizes: Iterable[int]) -> list[int]:
    """Of an engine's request counts for graphs, those that a light pass gets. Small batches take no short pass."""
    sizes = sorted(set(request_sizes))
    if light_pass.slots == block_size:
        return sorted({*sizes[:1], *thinned(sizes, _WHOLE_PASS_GRAPHS)})
    return thinned([size for size in sizes if size >= tuning.FEWEST_REQUESTS_FOR_SHORT_PASSES], _SHORT_PASS_GRAPHS)


def thinned(grid: list[int], count: int) -> list[int]:
    """Spaced as squares: padding then grows with the root of a batch's size, and the last size stays."""
    if len(grid) <= count:
        return grid
    return sorted({grid[bisect_left(grid, grid[-1] * (step / count) ** 2)] for step in range(1, count + 1)})
