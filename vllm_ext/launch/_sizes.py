"""The sizes that vLLM derives from its config.

vLLM verifies as many drafts as its config names, so the config names a copy's size. The drafter keeps its own block,
and with it its buffers, its graphs and its share of the KV cache.
"""

import math
from collections.abc import Callable
from typing import Any

from vllm.config import CUDAGraphMode

from dspark_plugin.runtime import Hook, hook, swapped
from dspark_plugin.runtime.monitoring import Mode
from dspark_plugin.runtime.serving import COPY_GRAPH_TOKENS
from vllm_ext._names import COMPILATION, CONFIG, GPU
from vllm_ext.launch._options import GraphSizing, launch_of

_OTHER_LIMITS = ("cudagraph_capture_sizes", "max_cudagraph_capture_size", "max_decode_cudagraph_capture_tokens")

RELIES_ON = (
    Hook(COMPILATION, "cudagraph_mode decode_cudagraph_capture_request_sizes max_decode_cudagraph_capture_requests"),
    Hook(COMPILATION, " ".join(_OTHER_LIMITS)),
    Hook("vllm.config.compilation:CUDAGraphMode.has_full_cudagraphs"),
)


@hook(f"{CONFIG}._validate_adaptive_verification")
def validate_without_graphs(original: Callable[[Any], None], vllm_config: Any) -> None:
    """Stock needs full graphs for ragged batches only because it profiles them. The plugin times its own steps."""
    launch, compilation = launch_of(vllm_config), vllm_config.compilation_config
    if not (launch and launch.mode is Mode.RAGGED) or compilation.cudagraph_mode.has_full_cudagraphs():
        return original(vllm_config)
    with swapped(compilation, "cudagraph_mode", CUDAGraphMode.FULL):
        return original(vllm_config)


@hook(f"{CONFIG}._set_cudagraph_sizes")
def set_sizes(original: Callable[[Any], None], vllm_config: Any) -> None:
    """vLLM works its sizes out again in each process, and stops if they differ. So they follow the first mode."""
    if not (launch := launch_of(vllm_config)):
        return original(vllm_config)
    spec, compilation = vllm_config.speculative_config, vllm_config.compilation_config
    if launch.sizing is None:
        listed, most = (
            compilation.decode_cudagraph_capture_request_sizes,
            compilation.max_decode_cudagraph_capture_requests,
        )
        most = max(listed) if listed else most
        any_typed = bool(most) or any(getattr(compilation, name) for name in _OTHER_LIMITS)
        launch.sizing = GraphSizing(ragged=spec.enable_adaptive_verification, max_requests=most, typed=any_typed)
    with (
        swapped(spec, "enable_adaptive_verification", launch.sizing.ragged),
        swapped(spec, "num_speculative_tokens", launch.block_size),  # so that no batch loses its graph to copies
    ):
        return original(vllm_config)


@hook(f"{CONFIG}.get_varlen_decode_cudagraph_token_sizes", "decode_query_len")
def ragged_graph_sizes(original: Callable[..., list[int]], vllm_config: Any, decode_query_len: int) -> list[int]:
    """Those of a launch without copies, and more only if these are too small for a few whole copies."""
    launch = launch_of(vllm_config)
    if not (launch and launch.sizing and launch.has_wide_steps):
        return original(vllm_config, decode_query_len)
    requests = vllm_config.compilation_config.max_decode_cudagraph_capture_requests or 1
    room = 0 if launch.sizing.typed else math.ceil(COPY_GRAPH_TOKENS / requests)
    return original(vllm_config, max(launch.block_size + 1, min(room, launch.copy_size + 1)))


@hook(f"{GPU}.spec_decode.dflash.config:DFlashSpeculatorConfig.num_query_tokens")
def drafter_query_tokens(original: Callable[[Any], int], config: Any) -> int:
    launch = getattr(config.spec_config, "dspark_launch", None)
    return original(config) - (config.num_speculative_tokens - launch.block_size if launch else 0)
