"""Turning vLLM's refusals of ragged batches into the next best mode.

vLLM's own checks decide, so a restriction that a new release adds is honoured with no change here.
The one that is lifted is the need for full CUDA graphs: stock has it only because it profiles them.
"""

from collections.abc import Callable
from typing import Any

from vllm.config import CUDAGraphMode, get_current_vllm_config_or_none
from vllm.v1.worker.gpu.attn_utils import get_query_lens_mismatch_unsupported_backend
from vllm.v1.worker.gpu.spec_decode import adaptive_verification

from dspark_plugin._hooks import swapped
from vllm_ext._launch import Launch, Mode, launch_of
from vllm_ext._manager import BudgetManager


def _ragged_launch(vllm_config: Any) -> Launch | None:
    launch = launch_of(vllm_config)
    return launch if launch and launch.mode is Mode.RAGGED else None


def _reason(refusal: ValueError) -> str:
    """vLLM's first sentence. The rest is advice to turn adaptive verification off."""
    return f"vLLM refuses ragged batches here ({str(refusal).split('. ')[0].split('; ')[0].rstrip('.')})"


def validate(original: Callable[[Any], None], vllm_config: Any) -> None:
    try:
        original(vllm_config)
    except ValueError as refusal:
        if not (launch := _ragged_launch(vllm_config)):
            raise
        launch.give_up_ragged(vllm_config.speculative_config, _reason(refusal))
        original(vllm_config)  # raises again if something else is wrong


def validate_without_graphs(original: Callable[[Any], None], vllm_config: Any) -> None:
    compilation = vllm_config.compilation_config
    if not _ragged_launch(vllm_config) or compilation.cudagraph_mode.has_full_cudagraphs():
        return validate(original, vllm_config)
    with swapped(compilation, "cudagraph_mode", CUDAGraphMode.FULL):
        return validate(original, vllm_config)


def resolve_graph_mode(original: Callable[..., Any], mode: Any, **kwargs: Any) -> Any:
    return original(mode, **kwargs) if mode.has_full_cudagraphs() else mode


def graph_query_lens(
    original: Callable[..., dict[int, int]], vllm_config: Any, decode_query_len: int
) -> dict[int, int]:
    """With one length for the batch, capture decode graphs for each length, as vLLM's own schedule does."""
    most_requests = original(vllm_config, decode_query_len)
    launch = launch_of(vllm_config)
    if not (launch and launch.mode is Mode.UNIFORM and launch.settings.options.may_trim):
        return most_requests
    return {
        length: max(requests for longer, requests in most_requests.items() if longer >= length)
        for length in range(1, max(most_requests) + 1)
    }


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
    """Only a worker knows its attention back ends, so the last word on the mode is here."""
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
        launch.give_up_ragged(spec, _reason(refusal))
        return None
