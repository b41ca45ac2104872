"""vLLM's CUDA graphs under each mode: their sizes, the ones that one length adds, and whether a step replayed one."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu import cudagraph_utils

from dspark_plugin.runtime import swapped
from dspark_plugin.runtime.monitoring import Mode
from dspark_plugin.runtime.serving import Shape, added_shapes, copy_shapes
from dspark_plugin.scheduler.cost import Graphs
from vllm_ext._launch import GraphSizing, launch_of

_OTHER_LIMITS = ("cudagraph_capture_sizes", "max_cudagraph_capture_size", "max_decode_cudagraph_capture_tokens")


def set_sizes(original: Callable[[Any], None], vllm_config: Any) -> None:
    """vLLM works its sizes out again in each process, and stops if they differ. So they follow the first mode."""
    if not (launch := launch_of(vllm_config)):
        return original(vllm_config)
    spec, compilation = vllm_config.speculative_config, vllm_config.compilation_config
    if launch.sizing is None:
        typed = compilation.decode_cudagraph_capture_request_sizes or [
            compilation.max_decode_cudagraph_capture_requests
        ]
        any_typed = any(typed) or any(getattr(compilation, name) for name in _OTHER_LIMITS)
        launch.sizing = GraphSizing(ragged=spec.enable_adaptive_verification, max_requests=max(typed), typed=any_typed)
    with (
        swapped(spec, "enable_adaptive_verification", launch.sizing.ragged),
        swapped(spec, "num_speculative_tokens", launch.block_size),  # so that no batch loses its graph to copies
    ):
        return original(vllm_config)


def choose_graphs(original: Callable[[Any], None], manager: Any) -> None:
    """With one length for the batch, the target gets graphs for a few other lengths beside those of whole blocks."""
    launch = launch_of(manager.vllm_config)
    if not (launch and isinstance(manager, cudagraph_utils.ModelCudaGraphManager)):
        return original(manager)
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


def capture_mamba_at_any_length(original: Callable[..., Any], builder: Any, common_attn_metadata: Any) -> Any:
    """Mamba's builder refuses to capture a graph whose longest query is shorter than a whole block.

    Its kernels read each request's length from offsets on the device, and take that length only as a bound.
    """
    if launch_of(builder.vllm_config):
        longest = max(common_attn_metadata.max_query_len, 1 + builder.num_spec_tokens)
        common_attn_metadata = common_attn_metadata.replace(max_query_len=longest)
    return original(builder, common_attn_metadata)


def captured(runner: Any) -> Graphs:
    manager, drafter = runner.cudagraph_manager, runner.speculator.query_cudagraph_manager
    draft_requests = max((graph.num_reqs for graph in drafter.graphs), default=None)
    if runner.adaptive_verification is not None:
        return Graphs(
            buckets=tuple(manager.captured_token_counts()),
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


def plan_graphs_as_stock(manager: Any) -> None:
    """For a launch that has fallen back to whole blocks, before it captures again."""
    manager.varlen_decode = False
    for table in (manager._candidates, manager._decode_descs, manager._capture_descs):
        table.clear()
    manager._init_candidates()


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


def note_replay(original: Callable[..., Any], manager: Any, desc: Any) -> Any:
    manager.dspark_replayed = True
    return original(manager, desc)


def take_replay(manager: Any) -> bool:
    """Whether the target's graph was replayed since this was last asked."""
    return vars(manager).pop("dspark_replayed", False)
