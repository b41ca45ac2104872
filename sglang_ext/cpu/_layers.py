"""Pointing a loaded model's layers at the shared torch kernels."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from sglang.srt.layers.rotary_embedding import RotaryEmbedding
from torch import Tensor

from dspark_plugin.cpu import PackedLinear, rms_norm, rotate_


class _PackedMethod(UnquantizedLinearMethod):
    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return _packed(layer)(x, bias)


def _packed(layer: Any) -> PackedLinear:
    """Packed at first use, so that a tied or shared head is packed once, and an unused one never."""
    if (packed := vars(layer).get("dspark_packed")) is None:
        packed = layer.dspark_packed = PackedLinear(layer.weight)
        layer.dspark_refill = packed.refill
    return packed


def speed_up(layer: Any) -> None:
    forward = getattr(type(layer), "forward_native", None)
    if isinstance(layer, LinearBase) and type(layer.quant_method) is UnquantizedLinearMethod:
        layer.quant_method = _PackedMethod()
    elif type(layer) is torch.nn.Linear:
        layer.forward = lambda x: _packed(layer)(x, layer.bias)  # type: ignore[assignment]
    elif forward is RMSNorm.forward_native and layer.variance_size_override is None:
        layer._forward_method = _norm(layer)
    elif forward is RotaryEmbedding.forward_native:
        layer._forward_method = _rotation(layer)
    # A drafter in bfloat16 has two fused kernels, and Triton's interpreter cannot compute in that type.
    elif hasattr(layer, "use_table_qk_norm_rope"):
        layer.use_table_qk_norm_rope = False
    elif hasattr(layer, "_build_fused_kv_write_bundle"):
        layer._build_fused_kv_write_bundle = lambda pool: None


def _norm(layer: Any) -> Callable[..., Any]:
    weight, eps = layer.weight.data, layer.variance_epsilon

    def norm(x: Tensor, residual: Tensor | None = None, post_residual_addition: Any = None, **_: Any) -> Any:
        if residual is None:
            return rms_norm(x, weight, eps)
        residual = x + residual if post_residual_addition is None else x + residual + post_residual_addition
        return rms_norm(residual, weight, eps), residual

    return norm


def _rotation(layer: Any) -> Callable[..., Any]:
    def rotate(positions: Tensor, query: Tensor, key: Tensor, offsets: Tensor | None = None, **_: Any) -> Any:
        cos_sin = layer.cos_sin_cache[(positions if offsets is None else positions + offsets).reshape(-1, 1)]
        for x in (query, key):
            rotate_(x.view(len(cos_sin), -1, layer.head_size), cos_sin, interleaved=not layer.is_neox_style)
        return query, key

    return rotate


def _is_plain(lm_head: Any) -> bool:
    return type(getattr(lm_head, "quant_method", None)).__name__ == "UnquantizedEmbeddingMethod"


def target_logits(
    original: Callable[..., Tensor], processor: Any, hidden_states: Tensor, lm_head: Any, *rest: Any, **kwargs: Any
) -> Tensor:
    if not _is_plain(lm_head) or hasattr(lm_head, "apply_lora"):
        return original(processor, hidden_states, lm_head, *rest, **kwargs)
    return _packed(lm_head)(hidden_states)


def draft_logits(original: Callable[..., Tensor], hidden: Tensor, lm_head: Any) -> Tensor:
    return _packed(lm_head)(hidden) if _is_plain(lm_head) else original(hidden, lm_head)
