"""Fitting the mode to the attention back ends, which only a worker knows.

vLLM's own checks decide. The one that is lifted is the need for full CUDA graphs: stock has it only because it profiles
them.
"""

from collections.abc import Callable
from typing import Any

from vllm.config import CUDAGraphMode, get_current_vllm_config_or_none
from vllm.v1.worker.gpu.attn_utils import get_query_lens_mismatch_unsupported_backend
from vllm.v1.worker.gpu.spec_decode import adaptive_verification

from dspark_plugin.runtime import swapped
from dspark_plugin.runtime.monitoring import Mode
from vllm_ext._launch import VllmLaunch, launch_of
from vllm_ext._manager import BudgetManager


def _ragged_launch(vllm_config: Any) -> VllmLaunch | None:
    launch = launch_of(vllm_config)
    return launch if launch and launch.mode is Mode.RAGGED else None


def validate_without_graphs(original: Callable[[Any], None], vllm_config: Any) -> None:
    compilation = vllm_config.compilation_config
    if not _ragged_launch(vllm_config) or compilation.cudagraph_mode.has_full_cudagraphs():
        return original(vllm_config)
    with swapped(compilation, "cudagraph_mode", CUDAGraphMode.FULL):
        return original(vllm_config)


def resolve_graph_mode(original: Callable[..., Any], mode: Any, **kwargs: Any) -> Any:
    return original(mode, **kwargs) if mode.has_full_cudagraphs() else mode


def select_attention(
    original: Callable[..., Any], backend: Any, attn_selector_config: Any, *rest: Any, **kwargs: Any
) -> Any:
    """Choose the back end that the same command would get without the plugin, and fit the mode to it."""
    if launch := _ragged_launch(get_current_vllm_config_or_none()):
        if launch.asked_for_ragged:
            try:
                return original(backend, attn_selector_config, *rest, **kwargs)
            except ValueError:
                pass  # no back end takes ragged batches; `create_manager` will say so
        attn_selector_config = attn_selector_config._replace(use_adaptive_verification=False)
    return original(backend, attn_selector_config, *rest, **kwargs)


def create_manager(original: Callable[..., Any], **kwargs: Any) -> Any:
    vllm_config = kwargs["vllm_config"]
    if not (launch := launch_of(vllm_config)):
        return original(**kwargs)
    if launch.mode is not Mode.RAGGED:
        return None
    spec = vllm_config.speculative_config
    if backend := get_query_lens_mismatch_unsupported_backend(kwargs["attn_groups"], kwargs["target_layer_names"]):
        launch.give_up_ragged(spec, f"{backend} needs each request's length on the host")
        return None
    if not vllm_config.compilation_config.cudagraph_mode.has_full_cudagraphs():
        # All that is left for vLLM to check is what the back ends can replay in a graph.
        kwargs |= {"attn_groups": [], "additional_attn_cg_support": None}
        launch.reason = "attention runs eagerly, and every feature in use allows it"
    try:
        with swapped(adaptive_verification, "AdaptiveVerificationManager", BudgetManager):
            return original(**kwargs)
    except ValueError as refusal:
        launch.step_down(spec, refusal)
        return None
