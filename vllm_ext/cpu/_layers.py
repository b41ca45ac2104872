"""Pointing a loaded model's layers at the shared torch kernels."""

from typing import Any

import torch
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import ColumnParallelLinear, ReplicatedLinear, RowParallelLinear

from dspark_plugin.cpu import PackedLinear, rms_norm

_LINEAR_FORWARDS = (ColumnParallelLinear.forward, ReplicatedLinear.forward, RowParallelLinear.forward)


def speed_up(layer: Any) -> None:
    if getattr(layer, "cpu_linear", None) is not None and layer.weight.dim() == 2:
        packed = PackedLinear(layer.weight)
        layer.dspark_refill = packed.refill
        layer.cpu_linear = lambda x, weight, bias: packed(x, bias)
        if _is_whole_linear(layer):  # vLLM's way there takes six calls
            bias = layer.bias
            layer.forward = (lambda x: (packed(x, bias), None)) if layer.return_bias else (lambda x: packed(x, bias))
    elif _is_plain_norm(layer):
        weight, eps = layer.weight.data, layer.variance_epsilon

        def norm(x: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
            if residual is None:
                return rms_norm(x, weight, eps)
            residual = x + residual
            return rms_norm(residual, weight, eps), residual

        layer._forward_method = norm


def _is_whole_linear(layer: Any) -> bool:
    return type(layer).forward in _LINEAR_FORWARDS and layer.tp_size == 1 and not layer.skip_bias_add


def _is_plain_norm(layer: Any) -> bool:
    return (
        getattr(type(layer), "forward_native", None) is RMSNorm.forward_native
        and layer.variance_size_override is None
        and layer.has_weight
    )
