"""Every key of a drafter's config that an engine's code reads, and what the plugin does with it."""

import ast
import importlib.util
import re
from pathlib import Path

from dspark_plugin.drafter._engine_keys import ENGINE_KEYS
from dspark_plugin.drafter._tensor_keys import ALIASES

_OF_THE_CHECKPOINT = re.compile(r"(self\.|config\.)?(config|\w*(hf|text|dflash|dspark|drafter|layer)_(config|cfg))")
_GETTERS = "getattr", "hasattr", "_cfg_get"


def keys_read_by(package, *paths):
    root = Path(importlib.util.find_spec(package).origin).parent
    return {key for path in paths for node in ast.walk(ast.parse((root / path).read_text())) if (key := _key(node))}


def _key(node):
    holder, key = None, None
    if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
        holder, key = node.value, node.attr
    elif isinstance(node, ast.Subscript):
        holder, key = node.value, getattr(node.slice, "value", None)
    elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "get" and node.args:
        holder, key = node.func.value, getattr(node.args[0], "value", None)
    elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in _GETTERS:
        holder, key = node.args[0], getattr(node.args[1], "value", None)
    is_key = isinstance(key, str) and key not in ("get", "update")
    return key if is_key and _OF_THE_CHECKPOINT.fullmatch(ast.unparse(holder)) else None


HONOURED = {
    *("architectures", "dflash_config", "eagle_config", "quantization_config"),
    *("block_size", "sample_from_anchor", "target_layer_ids", "num_target_layers", "mask_token_id"),
    *("markov_rank", "markov_head_type", "enable_confidence_head", "confidence_head_with_markov"),
    *("hidden_size", "target_hidden_size", "vocab_size", "draft_vocab_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "per_layer_config", "hidden_act", "rms_norm_eps"),
    *("attention_bias", "attention_k_eq_v", "attention_sink_bias", "attention_value_scale", "use_gemma_norm"),
    *("rope_parameters", "rope_scaling", "partial_rotary_factor", "is_neox_style", "max_position_embeddings"),
    *("layer_types", "sliding_window", "swa_window_size", "use_swa", "is_causal", "final_logit_softcapping"),
    *(alias for aliases in ALIASES.values() for alias in aliases),
}
REFUSED = {"attention_mode", "projector_type", *ENGINE_KEYS["vLLM"], *ENGINE_KEYS["SGLang"]}
READ_ONLY_WITH = {
    "attention_mode": {"kv_lora_rank", "q_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"},
    "projector_type": {"conditional_head", "emb_dim", "gru_hidden_dim", "pure_draft_prefix_len"},
    "corrector": {"context_kv", "layer_fusion_tap_norm"},
    "conv_kernel_size": {"conv_group_size"},
    "selector_rank": {"selector_top_k"},
    "use_hc": {"hc_count", "hc_lowrank", "hc_per_branch_norm"},
    "mtp_t1_residual": {f"mtp_t1_residual_{end}" for end in ("eps", "rank", "type", "norm_zero_centered_gamma")},
    "hidden_act": {"swiglu_alpha", "swiglu_limit"},
    "architectures": {"gating", "full_attention_type", "mtp_config", "text_config"}
    | {"dspark_bundle_format", "dspark_bundle_version"},
}
"""Each of these counts only under a value of that key which the plugin refuses."""
CHANGE_NOTHING = {
    *("has_own_lm_head", "has_lm_head", "has_embed_tokens"),  # the tensors say the same
    "mask_token",  # its id is required
    "dspark_draft_topk",  # a flag of the launch
    *("get_text_config", "require_markov", "resolve_gamma"),  # methods
}


def check_keys(package, *paths):
    known = HONOURED | REFUSED | CHANGE_NOTHING | {key for keys in READ_ONLY_WITH.values() for key in keys}
    read = keys_read_by(package, *paths)
    assert {"attention_value_scale", "attention_sink_bias", "markov_rank", "head_dim"} < read
    assert read - known == set()
