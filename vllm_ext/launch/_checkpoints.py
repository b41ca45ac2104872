"""Putting a drafter's config, in any dialect, into the keys that vLLM's DSpark classes read."""

import logging
from collections.abc import Callable
from typing import Any

from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from dspark_plugin.drafter import (
    Checkpoint,
    Description,
    attention_keys,
    backbone_keys,
    describe_for,
    window_keys,
    with_window,
)
from dspark_plugin.runtime import Hook, hook, plugin_enabled
from vllm_ext._names import GPU, SPECULATION

logger = logging.getLogger("vllm.dspark_plugin")

_SAME_KEYS = (
    "sample_from_anchor",
    "mask_token_id",
    "markov_rank",
    "enable_confidence_head",
    "confidence_head_with_markov",
)

RELIES_ON = (
    Hook(SPECULATION, "update_arch_ custom_method"),
    Hook("vllm.config.model:ModelConfig", "speculator_config_class attention_chunk_size get_sliding_window"),
    Hook("vllm.transformers_utils.repo_utils:get_hf_file_to_dict", "file_name model revision"),
)


@hook(f"{GPU}.spec_decode.speculator_config:_resolve_checkpoint_config_class", "spec_config configured_cls")
def resolve_checkpoint(original: Callable[..., Any], spec_config: Any, configured_cls: Any) -> Any:
    """vLLM has just read the drafter's config, and is about to choose a speculator for it."""
    if plugin_enabled() and spec_config.custom_method is None and (description := _describe(spec_config)):
        _rewrite(spec_config, description)
    return original(spec_config, configured_cls)


def add_window(spec: Any, window: int) -> None:
    hf_config = spec.draft_model_config.hf_config
    hf_config.update(window_keys(spec.dspark_description, window))
    if "swa_window_size" in (nested := getattr(hf_config, "dflash_config", None) or {}):
        nested["swa_window_size"] = window
    spec.dspark_description = with_window(spec.dspark_description, window)
    spec.update_arch_()


def may_share_blocks(spec: Any, args: Any) -> bool:
    """Whether a drafter with a window can keep its KV cache in the target's blocks, at no cost to the target.

    vLLM's hybrid manager gives it blocks of its own, each as large as the target's. That halves the room for requests
    which are shorter than the window.
    """
    target = spec.target_model_config
    kinds = getattr(target.hf_text_config, "layer_types", None)
    local = target.get_sliding_window() or target.attention_chunk_size
    all_full = {*kinds} == {"full_attention"} if kinds else not local
    if (typed := args.disable_hybrid_kv_cache_manager) is not None:
        return bool(typed)
    return bool(all_full and not target.is_hybrid and not target.use_mla)


def _describe(spec: Any) -> Description | None:
    # Unless DSpark is asked for by name, a DFlash checkpoint stays with vLLM's `dflash` method.
    declared = "" if spec.method else spec.draft_model_config.speculator_config_class or ""
    if spec.method != "dspark" and not declared.endswith("DSparkSpeculatorConfig"):
        return None
    config = get_hf_file_to_dict("config.json", spec.draft_model_config.model, spec.revision) or {}
    config = Checkpoint(spec.draft_model_config.model, spec.revision).settled(config)
    return describe_for("vLLM", config, spec.model, logger.warning)


def _rewrite(spec: Any, description: Description) -> None:
    backbone, hf_config = description.backbone, spec.draft_model_config.hf_config
    assert backbone is not None
    hf_config.update({key: getattr(description, key) for key in _SAME_KEYS} | backbone_keys(description))
    if nested := attention_keys(description):
        hf_config.dflash_config = (getattr(hf_config, "dflash_config", None) or {}) | nested
    hf_config.target_layer_ids = list(description.target_layer_ids)
    hf_config.dspark_plugin_description = description.model_dump_json()
    if any(backbone.windows) and not any(backbone.causal):  # by default vLLM makes a sliding layer causal
        hf_config.is_causal = False
    if backbone.family == "gemma4":
        hf_config.architectures = ["PluginGemma4Drafter", "Gemma4DSparkModel"]
    else:
        # vLLM takes the first name that it knows, and checks its options against them all.
        hf_config.architectures = ["PluginQwen3Drafter"] * (description.head != "vanilla") + ["Qwen3DSparkModel"]
    spec.update_arch_()
    spec.dspark_description = description
    if spec.num_speculative_tokens is None:
        spec.num_speculative_tokens = description.block_size
