"""Fitting the mode to the attention back ends, which only a worker knows.

vLLM's own checks decide. The one that is lifted is the need for full CUDA graphs: stock has it only because it profiles
them.
"""

from collections.abc import Callable
from typing import Any

from vllm.config import get_current_vllm_config_or_none
from vllm.v1.worker.gpu.attn_utils import get_query_lens_mismatch_unsupported_backend
from vllm.v1.worker.gpu.spec_decode import adaptive_verification

from dspark_plugin.runtime import Hook, hook, swapped
from dspark_plugin.runtime.monitoring import Mode
from vllm_ext._names import GPU
from vllm_ext.launch import launch_of
from vllm_ext.worker._manager import BudgetManager

RELIES_ON = (
    Hook("vllm.v1.attention.selector:AttentionSelectorConfig", "use_adaptive_verification"),
    Hook(f"{GPU}.attn_utils:get_query_lens_mismatch_unsupported_backend", "attn_groups checked_layer_names"),
)


@hook(f"{GPU}.model_runner:resolve_adaptive_cudagraph_mode", "mode")
def resolve_graph_mode(original: Callable[..., Any], mode: Any, **kwargs: Any) -> Any:
    return original(mode, **kwargs) if mode.has_full_cudagraphs() else mode


@hook("vllm.v1.attention.selector:_cached_get_attn_backend", "backend attn_selector_config")
def select_attention(
    original: Callable[..., Any], backend: Any, attn_selector_config: Any, *rest: Any, **kwargs: Any
) -> Any:
    """Choose the back end that the same command would get without the plugin, and fit the mode to it."""
    if (launch := launch_of(get_current_vllm_config_or_none())) and launch.mode is Mode.RAGGED:
        if launch.asked_for_ragged:
            try:
                return original(backend, attn_selector_config, *rest, **kwargs)
            except ValueError:
                pass  # no back end takes ragged batches; `create_manager` will say so
        attn_selector_config = attn_selector_config._replace(use_adaptive_verification=False)
    return original(backend, attn_selector_config, *rest, **kwargs)


@hook(
    f"{GPU}.model_runner:maybe_create_adaptive_verification_manager",
    "enable_adaptive_verification attn_groups req_states query_start_loc num_bonus_tokens "
    "max_total_logits vllm_config target_layer_names additional_attn_cg_support",
)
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
        # All that is left for vLLM to check is what the back ends can replay in a graph. That also stands in for what
        # latent attention can take at all: it treats uneven lengths as prefills, and lays those out on the host.
        latent = [[*filter(_is_latent, groups)] for groups in kwargs["attn_groups"]]
        kwargs |= {"attn_groups": latent, "additional_attn_cg_support": None}
        launch.reason = "attention runs eagerly, and every feature in use allows it"
    try:
        with swapped(adaptive_verification, "AdaptiveVerificationManager", BudgetManager):
            return original(**kwargs)
    except ValueError as refusal:
        launch.step_down(spec, refusal)
        return None


def _is_latent(group: Any) -> bool:
    return bool(group.backend.is_mla())
