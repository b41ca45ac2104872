"""Pointing a loaded model's layers at the shared torch kernels."""

from typing import Any

import torch
from vllm.model_executor.layers.layernorm import RMSNorm

from dspark_plugin.cpu._layers import rms_norm
from dspark_plugin.cpu._linear import PackedLinear


def speed_up(layer: Any) -> None:
    if getattr(layer, "cpu_linear", None) is not None and layer.weight.dim() == 2:
        packed = PackedLinear(layer.weight)
        layer.cpu_linear = lambda x, weight, bias: packed(x, bias)
    elif _is_plain_norm(layer):
        weight, eps = layer.weight.data, layer.variance_epsilon

        def norm(x: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
            if residual is None:
                return rms_norm(x, weight, eps)
            residual = x + residual
            return rms_norm(residual, weight, eps), residual

        layer._forward_method = norm


def _is_plain_norm(layer: Any) -> bool:
    return (
        getattr(type(layer), "forward_native", None) is RMSNorm.forward_native
        and layer.variance_size_override is None
        and layer.has_weight
    )
