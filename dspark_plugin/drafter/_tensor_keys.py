"""Trainers' other names for keys and tensors, and what the tensors say of the keys that a config leaves out."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

Shapes = Mapping[str, Sequence[int]]

_NESTED = ("dflash_config", "dspark_config", "eagle_config", "transformer_layer_config")
ALIASES = {
    "mask_token_id": ("noise_token_id", "dspark_noise_token_id"),
    "is_neox_style": ("rope_is_neox_style",),
    "is_causal": ("causal",),
    "sample_from_anchor": ("shift_label",),
    "enable_confidence_head": ("use_confidence_head",),
    "attention_sink_bias": ("add_swa_attention_sink_bias",),
    "aux_hidden_state_layer_ids": ("eagle_aux_hidden_state_layer_ids",),
    **{key: (f"dspark_{key}",) for key in ("block_size", "markov_rank", "markov_head_type", "target_layer_ids")},
}
_TENSOR_NAMES = {
    r"^model\.": "",
    r"^(?=markov_w[12]\.|gate_proj\.|joint_proj\.)": "markov_head.",
    r"^confidence_proj\.": "confidence_head.proj.",
    r"^encoder\.fc\.": "fc.",
    r"^encoder\.output_norm_enc\.": "hidden_norm.",
    r"^midlayer\.": "layers.0.",
    r"\.(sinks|attn_sink)$": ".attention_sink_bias",
}
HEAD_TENSORS = {"gated": "markov_head.gate_proj.weight", "rnn": "markov_head.joint_proj.weight"}
_HEAD_KEYS = ("markov_rank", "markov_head_type", "enable_confidence_head", "confidence_head_with_markov")


def own_name(tensor: str) -> str:
    """DeepSpec's name for it."""
    for pattern, replacement in _TENSOR_NAMES.items():
        tensor = re.sub(pattern, replacement, tensor)
    return tensor


def places_in(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    return [config, *(config[name] for name in _NESTED if isinstance(config.get(name), Mapping))]


def with_omitted_keys(config: Mapping[str, Any], shapes: Callable[[bool], Shapes]) -> dict[str, Any]:
    """`shapes` is told whether the weights are worth fetching for this. A key that is stated is never changed."""
    stated = {key: value for place in places_in(config) for key, value in place.items() if value is not None}
    stated |= {key: stated[alias] for key, aliases in ALIASES.items() for alias in aliases if alias in stated}
    found = shapes(not stated.keys() >= {*_HEAD_KEYS})
    matrices = {own_name(name): shape for name, shape in found.items() if all(shape) and len(shape) < 3}
    return {**config, **{key: value for key, value in _settled(matrices, stated) if key not in stated}}


def _settled(shapes: Shapes, stated: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    if table := shapes.get("markov_head.markov_w1.weight"):
        yield "markov_rank", table[-1]
        yield "markov_head_type", next((head for head, name in HEAD_TENSORS.items() if name in shapes), "vanilla")
    if confidence := shapes.get("confidence_head.proj.weight"):
        yield "enable_confidence_head", True
        yield "confidence_head_with_markov", bool(table) and confidence[-1] != stated.get("hidden_size")
    if (kept := shapes.get("d2t")) and kept[0] != stated.get("vocab_size"):
        yield "draft_vocab_size", kept[0]
    if "layers.0.self_attn.q_proj.bias" in shapes:
        yield "attention_bias", True
    if "layers.0.self_attn.attention_sink_bias" in shapes:
        yield "attention_sink_bias", True
    head, keys = shapes.get("layers.0.self_attn.k_norm.weight"), shapes.get("layers.0.self_attn.k_proj.weight")
    if head and keys and "gemma" not in str(stated.get("architectures")).lower():
        yield "head_dim", head[0]
        yield "num_key_value_heads", keys[0] // head[0]
