"""Targets with experts, recurrent layers or latent attention, on the Triton kernels that a GPU runs for them."""

import functools
import importlib
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from dspark_plugin.cpu import sort_by_expert, without_assertions
from dspark_plugin.runtime import Hook

_LAYERS, _KERNELS = "sglang.srt.layers", "sglang.kernels.ops"
_EXPERTS = f"{_LAYERS}.moe.moe_runner.triton_utils"
_SCATTER = f"{_KERNELS}.mamba.mamba_state_scatter_triton"
FAMILY_HOOKS = (
    Hook(f"{_EXPERTS}.fused_moe_triton_config:get_device_name", wrapper=f"{__name__}:device_name"),
    Hook(f"{_LAYERS}.rotary_embedding.factory:get_rope_cpu", wrapper=f"{__name__}:any_rotation"),
    Hook(f"{_SCATTER}:fused_mamba_state_scatter_with_mask", wrapper=f"{__name__}:as_on_a_device"),
    Hook(f"{_SCATTER}:fused_conv_window_scatter_with_mask", wrapper=f"{__name__}:as_on_a_device"),
)


@functools.cache
def bind_triton_kernels() -> None:
    """SGLang binds these by the device. For one that it does not know, it leaves them out or takes a reference."""
    convolution, mamba, gdn, alignment, unquantised = map(
        importlib.import_module,
        (
            f"{_KERNELS}.mamba.causal_conv1d_triton",
            f"{_LAYERS}.attention.mamba.mamba",
            f"{_LAYERS}.attention.linear.kernels.gdn_triton",
            f"{_EXPERTS}.moe_align_block_size",
            f"{_LAYERS}.quantization.unquant",
        ),
    )
    for name in ("causal_conv1d_fn", "causal_conv1d_update"):
        vars(mamba).update(dict.fromkeys([name, f"{name}_triton"], getattr(convolution, name)))
    vars(gdn).update(chunk_gated_delta_rule=without_assertions(gdn.chunk_gated_delta_rule))
    type(convolution._CAUSAL_CONV1D_OP).forward_native = type(convolution._CAUSAL_CONV1D_OP).forward_triton
    vars(torch.cpu).update(device=nullcontext)  # the launchers make their tensors' device the current one
    vars(alignment).update(sgl_moe_align_block_size=_align_experts)
    unquantised.UnquantizedFusedMoEMethod.forward_native = unquantised.UnquantizedFusedMoEMethod.forward_cuda


def device_name(original: Callable[..., Any], *device: int) -> str:
    return "cpu"


def any_rotation(original: Callable[..., Any], *given: Any) -> Any:
    """For a CPU, SGLang has only DeepSeek's own scaling."""
    return importlib.import_module(original.__module__).get_rope(*given[:-1])


def as_on_a_device(original: Callable[..., None], *given: Any, **more: Any) -> None:
    with mock.patch.object(Tensor, "is_xpu", True, create=True):
        original(*given, **more)


def _align_experts(
    chosen: Tensor, experts: int, block_size: int, order: Tensor, owners: Tensor, total: Tensor, *more: Any
) -> None:
    sort_by_expert(chosen, block_size, order, owners, total)
