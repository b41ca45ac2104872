"""A stated machine with a user's own target on it, from that target's config."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from dspark_plugin.priced._machines import Layers, Machine
from dspark_plugin.support import InputError

_LARGE_WIDTH = 2048
"""From here up, a drafter has the published five layers, and otherwise two."""
_DENSE_KERNELS, _EXPERT_KERNELS = 11, 28
_LETTERS = {"M": "mamba", "*": "attention", "E": "moe", "-": "mlp"}


class _Sizes:
    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = config

    def __call__(self, *keys: str, default: int | None = None) -> int:
        """The first of those keys that holds a size."""
        sizes = (self.config[key] for key in keys if type(self.config.get(key)) is int and 0 < self.config[key] < 2**31)
        if (size := next(sizes, default)) is None:
            raise InputError(
                f"it has no {keys[0]!r} that is a size, so it cannot be modelled. Measure it with `dspark profile`"
            )
        return size


def with_target(machine: Machine, config: Mapping[str, Any], context: int) -> Machine:
    """`config` is its text config. Its layers are taken as alike, each with the mean of their sizes."""
    size = _Sizes(config)
    width, kinds = size("hidden_size"), _layer_kinds(size)
    attention_weights, kv_bytes, flops_per_pair = _attention(size)
    mixes = [kind not in ("moe", "mlp") for kind in kinds]
    window = size("sliding_window", default=context)
    attended = sum(
        min(window / context, 1) if "sliding" in kind else "attention" in kind and "linear" not in kind
        for kind in kinds
    )
    dense_layers, expert_layers, matrices = _feed_forward(size, kinds)
    expert_width = size("moe_intermediate_size", "intermediate_size") if expert_layers else 0
    shared = size(
        "shared_expert_intermediate_size",
        "moe_shared_expert_intermediate_size",
        default=size("n_shared_experts", default=0) * expert_width,
    )
    dense = dense_layers * size("intermediate_size", default=None if dense_layers else 0) + expert_layers * shared
    target = Layers(
        count=len(kinds),
        weights=(sum(mixes) * attention_weights + matrices * width * dense) / len(kinds),
        kv_weights=width * kv_bytes / 2,
        kv_bytes=round(kv_bytes * attended / len(kinds)),
        flops_per_pair=round(flops_per_pair * attended / len(kinds)),
        kernels=_EXPERT_KERNELS if expert_layers else _DENSE_KERNELS,
        bytes_per_weight=_bytes_per_weight(config),
        experts=_experts(size) or 1,
        active_experts=min(size("num_experts_per_tok", "top_k_experts", "moe_topk"), _experts(size))
        if expert_layers
        else 1,
        expert_weights=matrices * width * expert_width * expert_layers / len(kinds),
    )
    drafter = Layers(
        count=5 if width >= _LARGE_WIDTH else 2,
        weights=11.5 * width**2,  # as in a layer of Qwen3-8B
        kv_weights=width**2 / 2,
        kv_bytes=width,
        flops_per_pair=4 * width,
        kernels=_DENSE_KERNELS,
    )
    return replace(machine, target=target, drafter=drafter, hidden_size=width, vocab_size=size("vocab_size"))


def _layer_kinds(size: _Sizes) -> list[str]:
    config = size.config
    if isinstance(pattern := config.get("hybrid_override_pattern"), str):
        return [_LETTERS.get(letter, "mlp") for letter in pattern]
    if isinstance(listed := config.get("layer_types") or config.get("layers_block_type"), list) and listed:
        return list(map(str, listed))
    every = size("full_attention_interval", default=1)
    return ["linear" if (layer + 1) % every else "attention" for layer in range(min(size("num_hidden_layers"), 4096))]


def _attention(size: _Sizes) -> tuple[int, int, int]:
    """A layer's weights, which a recurrent one is taken to have too, its bytes for a token and its flops a pair."""
    width, heads = size("hidden_size"), size("num_attention_heads")
    if latent := size("kv_lora_rank", default=0):
        rope, plain, values = size("qk_rope_head_dim"), size("qk_nope_head_dim"), size("v_head_dim")
        rank, queries = size("q_lora_rank", default=0), heads * (rope + plain)
        weights = (rank * (width + queries) or width * queries) + width * (latent + rope + heads * values)
        return weights + latent * heads * (plain + values), 2 * (latent + rope), 2 * heads * (2 * latent + rope)
    head, kv_heads = size("head_dim", default=width // heads), size("num_key_value_heads", default=heads)
    return 2 * width * head * (heads + kv_heads), 4 * kv_heads * head, 4 * heads * head


def _experts(size: _Sizes) -> int:
    return size("n_routed_experts", "num_experts", "num_local_experts", default=0)


def _feed_forward(size: _Sizes, kinds: list[str]) -> tuple[int, int, int]:
    """The layers with a dense one, those with experts, and the matrices of each."""
    if {"mlp", "moe"} & {*kinds}:  # each of Nemotron-H's layers has one part, and no gate
        return kinds.count("mlp"), kinds.count("moe"), 2
    dense = min(size("first_k_dense_replace", default=0), len(kinds)) if _experts(size) > 1 else len(kinds)
    return dense, len(kinds) - dense, 3


def _bytes_per_weight(config: Mapping[str, Any]) -> float:
    if not (stated := config.get("quantization_config")):
        return 2
    return 0.5 if re.search(r"fp4|int4|w4|bits': 4|4bit': true", str(stated).lower()) else 1
