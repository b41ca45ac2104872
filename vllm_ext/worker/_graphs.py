"""The graphs that the plugin adds to vLLM's, the inputs of a replay, and whether a step had one."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu import cudagraph_utils
from vllm.v1.worker.gpu.spec_decode.autoregressive.cudagraph_utils import SpeculatorCudaGraphManager

from dspark_plugin.runtime import Hook, hook, swapped
from dspark_plugin.runtime.monitoring import Mode
from dspark_plugin.runtime.serving import Shape, added_shapes, copy_shapes, wide_graph_sizes
from dspark_plugin.scheduler.cost import Graphs
from vllm_ext._names import BATCH, GPU, RUNNER, SPECULATOR
from vllm_ext.launch import launch_of

_MODULE = f"{GPU}.cudagraph_utils"
_MANAGER = f"{_MODULE}:CudaGraphManager"
_MAMBA = "vllm.v1.attention.backends.mamba_attn:BaseMambaAttentionMetadataBuilder"

RELIES_ON = (
    Hook(f"{_MODULE}:decode_cudagraph_capture_shapes", "sizes query_lens max_tokens"),
    Hook(f"{_MODULE}:BatchExecutionDescriptor", "cg_mode uniform_token_count num_reqs num_tokens max_query_len"),
    Hook(_MANAGER, "graphs varlen_decode decode_query_len max_num_reqs _candidates _decode_descs _capture_descs"),
    Hook(SPECULATOR, "query_cudagraph_manager"),
    Hook(BATCH, "max_query_len"),
    Hook(_MAMBA, "vllm_config num_spec_tokens"),
    Hook("vllm.v1.attention.backend:CommonAttentionMetadata", "max_query_len replace"),
)


@hook(f"{_MANAGER}._init_candidates")
def choose_graphs(original: Callable[[Any], None], manager: Any) -> None:
    """The target gets stock's graphs for whole blocks, and a few more: for copies, and for other lengths.

    So does the first pass of a stepwise drafter, which runs on the target's batch.
    """
    launch = launch_of(manager.vllm_config)
    is_first_pass = isinstance(manager, SpeculatorCudaGraphManager) and manager.decode_query_len > 1
    if not (launch and (is_first_pass or isinstance(manager, cudagraph_utils.ModelCudaGraphManager))):
        return original(manager)
    if manager.varlen_decode and launch.has_wide_steps:
        with swapped(launch, "copy_size", 0), swapped(manager, "decode_query_len", launch.block_size + 1):
            original(manager)
        return _add_wide_ragged_graphs(manager, launch.copy_size)
    stock_shapes, most = cudagraph_utils.decode_cudagraph_capture_shapes, manager.max_num_reqs
    past = max(launch.copy_size - launch.block_size, 0)

    def with_others(request_sizes: Any, query_lens: Any, max_tokens: int) -> list[Shape]:
        assert launch.sizing is not None
        stock = stock_shapes(request_sizes, {width - past: count for width, count in query_lens.items()}, max_tokens)
        if launch.mode is not Mode.UNIFORM:
            return stock
        max_requests = min(most, launch.sizing.max_requests or most)
        copies = copy_shapes(launch.copy_size, min(max_requests, max_tokens // (launch.copy_size + 1))) if past else []
        return (
            stock
            + copies
            + added_shapes(
                stock,
                launch.settings.options,
                block_size=launch.block_size,
                token_sizes=[size for size in manager.compilation_config.cudagraph_capture_sizes if size <= max_tokens],
                max_requests=max_requests,
            )
        )

    with swapped(cudagraph_utils, "decode_cudagraph_capture_shapes", with_others):
        return original(manager)


def _add_wide_ragged_graphs(manager: Any, copy_size: int) -> None:
    """vLLM takes the first candidate that fits. These follow those of a block's width, so only wide steps get them."""
    full = manager._capture_descs.get(CUDAGraphMode.FULL, [])
    if (like := next((graph for graph in full if graph.max_query_len), None)) is None:
        return
    sizes = wide_graph_sizes(manager.vllm_config.get_varlen_decode_cudagraph_token_sizes(copy_size + 1), copy_size)
    most = manager.max_num_reqs
    wide = [replace(like, num_tokens=size, num_reqs=min(size, most), max_query_len=copy_size + 1) for size in sizes]
    full[:] = sorted([*full, *wide], key=lambda graph: graph.num_tokens, reverse=True)
    for tokens in range(1, max(sizes, default=0) + 1):
        candidates = manager._candidates.setdefault((tokens, like.num_active_loras), [])
        place = sum(graph.cg_mode is CUDAGraphMode.FULL for graph in candidates)
        candidates.insert(place, wide[bisect_left(sizes, tokens)])


@hook(f"{_MAMBA}.build_for_cudagraph_capture", "common_attn_metadata")
def capture_mamba_at_any_length(original: Callable[..., Any], builder: Any, common_attn_metadata: Any) -> Any:
    """Mamba's builder refuses to capture a graph whose longest query is shorter than a whole block.

    Its kernels read each request's length from offsets on the device, and take that length only as a bound.
    """
    if launch_of(builder.vllm_config):
        longest = max(common_attn_metadata.max_query_len, 1 + builder.num_spec_tokens)
        common_attn_metadata = common_attn_metadata.replace(max_query_len=longest)
    return original(builder, common_attn_metadata)


def captured(runner: Any) -> Graphs:
    manager, drafter = runner.cudagraph_manager, runner.speculator.own_graphs
    draft_requests = max((graph.num_reqs for graph in drafter.graphs), default=None) if drafter else None
    if runner.adaptive_verification is not None:
        wide = wide_buckets(runner)
        usual = sorted({graph.num_tokens for graph in manager.graphs if not _is_wide(graph, runner)})
        return Graphs(
            buckets=(*usual, *(size for size in wide if size > max(usual, default=0))),
            bucket_requests=max((graph.num_reqs or 0 for graph in manager.graphs), default=0) or None,
            draft_requests=draft_requests,
        )
    widths = defaultdict(set)
    for graph in manager.graphs:
        if graph.uniform_token_count:
            widths[graph.uniform_token_count].add(graph.num_reqs)
    return Graphs(
        widths={width: tuple(sorted(widths[width])) for width in sorted(widths)}, draft_requests=draft_requests
    )


def wide_buckets(runner: Any) -> tuple[int, ...]:
    return tuple(sorted(graph.num_tokens for graph in runner.cudagraph_manager.graphs if _is_wide(graph, runner)))


def _is_wide(graph: Any, runner: Any) -> bool:
    return (graph.max_query_len or 0) > runner.speculator.launch.block_size + 1


def managers_of_the_batch(runner: Any) -> list[Any]:
    """Those whose graphs have the shape of the target's batch."""
    return [*filter(None, (runner.cudagraph_manager, getattr(runner.speculator, "prefill_cudagraph_manager", None)))]


def plan_graphs_as_stock(manager: Any) -> None:
    """For a launch that has fallen back to whole blocks, before it captures again."""
    manager.varlen_decode = False
    for table in (manager._candidates, manager._decode_descs, manager._capture_descs):
        table.clear()
    manager._init_candidates()


@hook(f"{RUNNER}.prepare_inputs", "scheduler_output batch_req_state batch_desc")
def fit_inputs_to_graph(
    original: Callable[..., Any], runner: Any, step: Any, requests: Any, graph: Any, *rest: Any, **kwargs: Any
) -> Any:
    """Build a replay's attention metadata for the query length that its graph was captured with.

    vLLM builds it for the batch's longest query, which in a plain or trimmed step is shorter. FlashAttention 3 lays
    out its schedule by that length, and the captured kernel would misread it.
    """
    batch = original(runner, step, requests, graph, *rest, **kwargs)
    if graph.cg_mode is CUDAGraphMode.FULL and not graph.uniform_token_count and launch_of(runner.vllm_config):
        batch.max_query_len = graph.max_query_len or graph.num_tokens  # the second is a graph that takes prefills too
    return batch


@hook(f"{_MODULE}:ModelCudaGraphManager.run_fullgraph", "desc")
def note_replay(original: Callable[..., Any], manager: Any, desc: Any) -> Any:
    manager.dspark_replayed = True
    return original(manager, desc)


def take_replay(manager: Any) -> bool:
    """Whether the target's graph was replayed since this was last asked."""
    return vars(manager).pop("dspark_replayed", False)
