"""The memory that the plugin's modes take beyond whole blocks, which SGLang does not reserve.

Ragged verification spreads the packed logits and hidden states out to whole blocks again: for its graphs into buffers
that stay, and outside them into a copy for the step. Each further width has graphs and attention buffers of its own.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.runtime_context import get_exec, get_parallel, get_schedule, get_spec
from sglang.srt.speculative.ragged_verify import RaggedVerifyMode as Mode

from dspark_plugin.runtime import swapped
from dspark_plugin.runtime.monitoring import Mode as Verifying
from sglang_ext._launch import launch_of
from sglang_ext._modes import uses_graphs
from sglang_ext._widths import request_sizes, wide_requests

_MOST_OF_THE_KV_CACHE = 0.25
_LOGIT_BYTES = _TOKEN_BYTES = 4
# Upper bounds, from reading: FlashInfer keeps 8 MiB for each graph, and Triton an index and a mask for each position.
_GRAPH_BYTES, _POSITION_BYTES = 16 * 2**20, 9


class NoRoom(Exception):
    """Raised before any pool is allocated, and on every rank alike, since they agree on what is free."""


def kv_bytes(original: Callable[..., int], configurator: Any, *rest: Any, **kwargs: Any) -> int:
    available, launch = original(configurator, *rest, **kwargs), launch_of(configurator.server_args)
    if not launch or configurator.is_draft_worker:
        return available
    block_size = get_spec().speculative_num_draft_tokens - 1
    needed = _width_bytes(configurator, launch.widths(block_size), block_size)
    needed += _ragged_bytes(configurator) if launch.mode is Mode.COMPACT else 0
    copies = _copy_bytes(configurator, launch.copy_size, block_size)
    if needed + copies > _MOST_OF_THE_KV_CACHE * available and launch.copy_size > block_size:
        launch.copy_size = block_size  # the first thing to give up
        return kv_bytes(lambda *_, **__: available, configurator)
    if not needed or needed <= _MOST_OF_THE_KV_CACHE * available:
        return available - needed - copies * (launch.verifying is not Verifying.WHOLE)
    if launch.insisted:
        return available
    raise NoRoom(
        f"trimming them would take {needed / 2**20:,.1f} MiB of the {available / 2**20:,.1f} MiB that are left for "
        "the KV cache; lower --max-running-requests to make room"
    )


def _width_bytes(configurator: Any, widths: list[int], block_size: int) -> int:
    if not uses_graphs() or configurator.device == "cpu":
        return 0
    running = get_schedule().max_running_requests
    sizes = sorted({min(size, running) for size in get_exec().graph.cuda_graph_config.decode.bs})
    own = {width: request_sizes(width, sizes, block_size) for width in widths}
    positions = sum(width * each[-1] for width, each in own.items()) * configurator.model_config.context_len
    return positions * _POSITION_BYTES + sum(map(len, own.values())) * _GRAPH_BYTES


def _copy_bytes(configurator: Any, copy_size: int, block_size: int) -> int:
    """Each request's text, and a wide step's own logits, which no graph keeps a buffer for."""
    model, running = configurator.model_config, get_schedule().max_running_requests
    rows = wide_requests(block_size, copy_size + 1) * (copy_size + 1) if copy_size > block_size else 0
    return bool(copy_size) * running * model.context_len * _TOKEN_BYTES + rows * model.vocab_size * _LOGIT_BYTES


def _ragged_bytes(configurator: Any) -> int:
    parallel, model = get_parallel(), configurator.model_config
    # SGLang may round the largest graph up to a multiple of the ranks.
    running = -(-get_schedule().max_running_requests // parallel.attn_dp_size) + parallel.attn_tp_size - 1
    in_graphs = min(running, max(get_exec().graph.cuda_graph_config.decode.bs)) if uses_graphs() else 0
    rows = (in_graphs + (running if running > in_graphs else 0)) * get_spec().speculative_num_draft_tokens
    hidden_width = len(configurator.spec_aux_config.dflash_target_layer_ids or [None]) * model.hidden_size
    return rows * (model.vocab_size * _LOGIT_BYTES + hidden_width * model.dtype.itemsize)


def capture_epilogue(original: Callable[..., None], epilogue: Any, runner: Any, *rest: Any) -> None:
    """SGLang would size the buffers for its default graph limit, which is far above its default for requests."""
    with swapped(epilogue, "max_bs", min(epilogue.max_bs, runner.max_bs)):
        return original(epilogue, runner, *rest)
