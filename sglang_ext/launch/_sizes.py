"""The sizes of what the plugin adds. Memory is reserved by them before the worker builds any of it."""

from collections.abc import Sequence

from sglang.srt.runtime_context import get_schedule

from dspark_plugin.runtime.serving import COPY_GRAPH_TOKENS, thinned
from sglang_ext.launch._arguments import SglangLaunch

_WIDE_GRAPHS = 8


def wide_requests(block_size: int, tokens: int) -> int:
    """The most in a step this wide. Its logits then take no more room than those of the largest batch of blocks."""
    running = get_schedule().max_running_requests
    return max(min(running, max(running * (block_size + 1), COPY_GRAPH_TOKENS) // tokens), 1)


def request_sizes(tokens: int, stock: Sequence[int], block_size: int) -> list[int]:
    """A plain step must keep up with plain decoding, so it has all of SGLang's sizes. Others have half, or a few."""
    if tokens > block_size + 1:
        return _few_sizes(stock, wide_requests(block_size, tokens))
    return list(stock) if tokens == 1 else thinned(list(stock), -(-len(stock) // 2))


def tree_request_sizes(nodes: int, stock: Sequence[int]) -> list[int]:
    """Trees are for steps in which a GPU hardly charges for a token.

    Each power of two has a graph, because its trees fill whole tiles, and padding would pay for one tile more.
    """
    sizes = _few_sizes(stock, min(get_schedule().max_running_requests, COPY_GRAPH_TOKENS // (nodes + 1)))
    return sorted({*sizes, *(2**power for power in range(sizes[-1].bit_length()))})


def _few_sizes(stock: Sequence[int], most: int) -> list[int]:
    """One request always has a graph of its own, since a wide step gains most there."""
    most = min(most, stock[-1])
    return sorted({1, *thinned([*(size for size in stock if size < most), most], _WIDE_GRAPHS)})


def needs_spare(launch: SglangLaunch, block_size: int) -> bool:
    """Whether the launch may draft for a step of another width, or for only some of its requests."""
    options = launch.settings.options
    return (
        launch.has_drafter
        and not launch.is_stepwise
        and bool(launch.widths(block_size))
        and (options.policy != "plain" or options.control)
    )


def spare_rows(launch: SglangLaunch, block_size: int) -> int:
    wide_rows = wide_requests(block_size, launch.copy_size + 1) * launch.copy_size
    return max(get_schedule().max_running_requests * block_size, wide_rows)
