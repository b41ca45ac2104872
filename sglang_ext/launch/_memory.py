"""The memory that the plugin's modes take beyond whole blocks, which SGLang does not reserve.

Ragged verification spreads the packed logits and hidden states out to whole blocks again: for its graphs into buffers
that stay, and outside them into a copy for the step. Each further width has graphs and attention buffers of its own.
"""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.arg_groups.model_override_base import resolved_view
from sglang.srt.model_executor.runner.decode_cuda_graph_runner import get_batch_sizes_to_capture
from sglang.srt.runtime_context import get_exec, get_parallel, get_schedule, get_server_args, get_spec
from sglang.srt.speculative.ragged_verify import RaggedVerifyMode as Mode

from dspark_plugin.runtime import Hook, hook, swapped
from dspark_plugin.runtime.monitoring import Mode as Verifying
from dspark_plugin.runtime.planning import shortlist_sizes
from dspark_plugin.runtime.serving import light_pass_sizes
from sglang_ext._paths import ARGS, CONTEXT, EPILOGUE, MODEL, RUNNER
from sglang_ext.launch._arguments import SglangLaunch, launch_of
from sglang_ext.launch._attention_memory import attention_bytes
from sglang_ext.launch._modes import uses_graphs
from sglang_ext.launch._sizes import needs_spare, request_sizes, spare_rows, tree_request_sizes, wide_requests

_CONFIGURATOR = "sglang.srt.mem_cache.kv_cache_configurator:KVCacheConfigurator"
RELIES_ON = (
    Hook(RUNNER, "capture_tail_hooks is_draft_worker token_to_kv_pool model_config dtype spec_aux_config"),
    Hook(
        ARGS,
        "max_running_requests cuda_graph_config page_size enable_deterministic_inference "
        "triton_attention_num_kv_splits triton_attention_split_tile_size",
    ),
    Hook("sglang.srt.environ:Envs", "SGLANG_TRITON_DECODE_SPLIT_TILE_SIZE"),
    Hook(
        MODEL,
        "context_len vocab_size hidden_size sliding_window_size v_head_dim swa_v_head_dim kv_lora_rank "
        "get_max_num_attention_heads",
    ),
    Hook(_CONFIGURATOR, "server_args device is_draft_worker model_config spec_aux_config"),
    Hook(
        "sglang.srt.model_executor.model_runner_components.spec_aux_hidden_state:SpecAuxHiddenStateConfig",
        "dflash_target_layer_ids",
    ),
    Hook(EPILOGUE, "max_bs"),
    Hook(f"{CONTEXT}:max_speculative_num_draft_tokens"),
    Hook(f"{CONTEXT}:_ConfigBag", "_set override"),
)

_MOST_OF_THE_KV_CACHE = 0.25
_LOGIT_BYTES = _TOKEN_BYTES = 4
_MARKOV_RANK = 256
_COPIES_OF_A_TREES_LOGITS = 3
"""The target's, the sampler's, and the beam's."""
_NO_ROOM = "they would take too much of the memory that is left for the KV cache"
_MODELS_OF_A_STEPWISE_WIDTH = 3
"""MTP and EAGLE have graphs and buffers at each width too: for drafting, and for keeping their cache."""
_GRAPH_BYTES = 16 * 2**20
"""An upper bound, from reading. It is for the graph itself, and the 8 MiB that FlashInfer keeps for each."""


class NoRoom(Exception):
    """Raised before any pool is allocated, and on every rank alike, since they agree on what is free."""


@hook(f"{_CONFIGURATOR}._profile_available_bytes")
def kv_bytes(original: Callable[..., int], configurator: Any, *rest: Any, **kwargs: Any) -> int:
    available, launch = original(configurator, *rest, **kwargs), launch_of(configurator.server_args)
    if not launch or configurator.is_draft_worker:
        return available
    block_size = get_spec().speculative_num_draft_tokens - 1
    needed = _width_bytes(configurator, launch.widths(block_size), block_size)
    needed *= _MODELS_OF_A_STEPWISE_WIDTH if launch.is_stepwise else 1
    needed += _ragged_bytes(configurator) if launch.mode is Mode.COMPACT else 0
    needed += _spare_bytes(configurator, launch, block_size)
    copies = _copy_bytes(configurator, launch, block_size)
    has_no_room = needed + copies > _MOST_OF_THE_KV_CACHE * available or launch.verifying is Verifying.WHOLE
    if launch.copy_size > block_size and (
        has_no_room or get_spec().max_speculative_num_draft_tokens <= launch.copy_size
    ):
        launch.copy_size = block_size  # the first thing to give up
        launch.give_up_trees(_NO_ROOM)
        get_spec()._set("max_speculative_num_draft_tokens", block_size + 1)
        return kv_bytes(lambda *_, **__: available, configurator)
    if not needed or needed <= _MOST_OF_THE_KV_CACHE * available:
        needed += copies * (launch.verifying is not Verifying.WHOLE)
        light = _light_bytes(configurator, launch, block_size)
        launch.has_room_for_light_passes &= needed + light <= _MOST_OF_THE_KV_CACHE * available
        needed += light * launch.has_room_for_light_passes
        if launch.tree_nodes:
            trees = _tree_bytes(configurator, launch, block_size)
            has_window = get_spec().max_speculative_num_draft_tokens >= launch.widest_window
            if has_window and launch.has_room_for_light_passes and needed + trees <= _MOST_OF_THE_KV_CACHE * available:
                return available - needed - trees
            launch.give_up_trees(_NO_ROOM)
            get_spec()._set("max_speculative_num_draft_tokens", max(launch.widest_window, block_size + 1))
        return available - needed
    launch.has_room_for_light_passes = False
    launch.give_up_trees(_NO_ROOM)
    if not launch.may_fall_back:
        return available
    raise NoRoom(
        f"trimming them would take {needed / 2**20:,.1f} MiB of the {available / 2**20:,.1f} MiB that are left for "
        "the KV cache; lower --max-running-requests to make room"
    )


def _graph_sizes() -> list[int]:
    running = get_schedule().max_running_requests
    return sorted({min(size, running) for size in get_exec().graph.cuda_graph_config.decode.bs})


def _width_bytes(configurator: Any, widths: list[int], block_size: int) -> int:
    if configurator.device == "cpu":
        return 0
    args, total = resolved_view(configurator.server_args), 0
    for width in widths:
        sizes = request_sizes(width, _graph_sizes(), block_size) if uses_graphs() else []
        total += len(sizes) * _GRAPH_BYTES
        total += attention_bytes(args, configurator.model_config, width, max(sizes, default=0))
    return total


def _light_bytes(configurator: Any, launch: SglangLaunch, block_size: int) -> int:
    """The target's sizes stand in for the drafter's, which are not known here and are no larger."""
    args, model, running = (
        resolved_view(configurator.server_args),
        configurator.model_config,
        get_schedule().max_running_requests,
    )
    passes, total = launch.light_passes(block_size, running), 0
    for light_pass in passes if configurator.device != "cpu" else ():
        sizes = light_pass_sizes(light_pass, block_size, _graph_sizes()) if uses_graphs() else []
        total += len(sizes) * _GRAPH_BYTES + attention_bytes(args, model, light_pass.slots + 1, max(sizes, default=0))
    if any(each.shortlisted for each in passes):
        shared, own = shortlist_sizes(model.vocab_size)
        rows = (shared + running * own) * (model.hidden_size + _MARKOV_RANK)
        total += (rows + 2 * running * model.vocab_size) * model.dtype.itemsize
    return total


def _tree_bytes(configurator: Any, launch: SglangLaunch, block_size: int) -> int:
    """The graphs and buffers of each size and of the draft passes that search, the mask, and a step's logits."""
    args, model = resolved_view(configurator.server_args), configurator.model_config
    stock = _graph_sizes() if uses_graphs() else range(1, get_schedule().max_running_requests + 1)
    sizes = {nodes + 1: tree_request_sizes(nodes, stock) for nodes in launch.tree_nodes}
    rows = max(width * own[-1] for width, own in sizes.items())
    total = rows * (model.context_len + max(sizes) + _COPIES_OF_A_TREES_LOGITS * model.vocab_size * _LOGIT_BYTES)
    searching_passes = [(block_size + 1, sizes[min(sizes)])] * (1 + launch.settings.options.shortlist)
    for width, own in (*sizes.items(), *searching_passes) if configurator.device != "cpu" else ():
        graphed = own if uses_graphs() else []
        total += len(graphed) * _GRAPH_BYTES + attention_bytes(args, model, width, max(graphed, default=0))
        total += max(graphed, default=0) * width * (model.context_len + width) * (width in sizes)  # its own mask
    return total


def _spare_bytes(configurator: Any, launch: SglangLaunch, block_size: int) -> int:
    model = configurator.model_config
    row_bytes = model.vocab_size * torch.promote_types(model.dtype, torch.bfloat16).itemsize
    return needs_spare(launch, block_size) * spare_rows(launch, block_size) * row_bytes


def _copy_bytes(configurator: Any, launch: SglangLaunch, block_size: int) -> int:
    """Each request's text, a wide step's own logits, and the rows that its graphs add to SGLang's buffer for logits."""
    model, running, rows = configurator.model_config, get_schedule().max_running_requests, 0
    if (width := launch.copy_size + 1) > block_size + 1:
        rows = wide_requests(block_size, width) * width
        if uses_graphs():
            sizes = _graph_sizes()
            rows += max(request_sizes(width, sizes, block_size)[-1] * width - sizes[-1] * (block_size + 1), 0)
    return bool(launch.copy_size) * running * model.context_len * _TOKEN_BYTES + rows * model.vocab_size * _LOGIT_BYTES


def _ragged_bytes(configurator: Any) -> int:
    parallel, model = get_parallel(), configurator.model_config
    # SGLang may round the largest graph up to a multiple of the ranks.
    running = -(-get_schedule().max_running_requests // parallel.attn_dp_size) + parallel.attn_tp_size - 1
    in_graphs = min(running, max(get_exec().graph.cuda_graph_config.decode.bs)) if uses_graphs() else 0
    rows = (in_graphs + (running if running > in_graphs else 0)) * get_spec().speculative_num_draft_tokens
    hidden_width = len(configurator.spec_aux_config.dflash_target_layer_ids or [None]) * model.hidden_size
    return rows * (model.vocab_size * _LOGIT_BYTES + hidden_width * model.dtype.itemsize)


@hook(f"{RUNNER}.max_shared_logits_buffer_rows")
def shared_logits_rows(original: Callable[[Any], int], runner: Any) -> int:
    """SGLang would size its buffer for the widest window at the largest batch, which no graph has both of."""
    if not (launch := launch_of(get_server_args())):
        return original(runner)
    window = get_spec().speculative_num_draft_tokens
    with get_spec().override(max_speculative_num_draft_tokens=window):
        rows = original(runner)
    for width in () if runner.is_draft_worker else launch.widths(window - 1):
        if width > window:
            sizes, _ = get_batch_sizes_to_capture(runner, width)
            rows = max(rows, request_sizes(width, sizes, window - 1)[-1] * width)
    for nodes in () if runner.is_draft_worker else launch.tree_nodes:
        sizes, _ = get_batch_sizes_to_capture(runner, nodes + 1)
        rows = max(rows, tree_request_sizes(nodes, sizes)[-1] * (nodes + 1))
    return rows


@hook(f"{EPILOGUE}.capture_hook", "runner")
def capture_epilogue(original: Callable[..., None], epilogue: Any, runner: Any, *rest: Any) -> None:
    """SGLang would size the buffers for its default graph limit, which is far above its default for requests."""
    with swapped(epilogue, "max_bs", min(epilogue.max_bs, runner.max_bs)):
        return original(epilogue, runner, *rest)
