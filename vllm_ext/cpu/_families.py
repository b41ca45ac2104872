"""Targets with experts, recurrent layers or latent attention, on the Triton kernels that a GPU runs for them."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dspark_plugin.cpu import kernel, on_host, paged_attention, sort_by_expert, without_assertions
from dspark_plugin.runtime import cpu_interprets_all_kernels


@functools.cache
def prepare_experts() -> None:
    from vllm import _custom_ops as ops
    from vllm import forward_context
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
    from vllm.model_executor.layers.fused_moe.oracle import unquantized

    unquantized._get_priority_backends = lambda config: [unquantized.UnquantizedMoeBackend.TRITON]
    TritonExperts._supports_current_device = staticmethod(lambda: True)
    ops.moe_align_block_size, ops.moe_sum = _align_experts, _sum_experts
    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = _gather_rows, _scatter_rows
    forward_context.DPMetadata.make = on_host(forward_context.DPMetadata.make)
    forward_context._compute_sp_num_tokens = on_host(forward_context._compute_sp_num_tokens)


@functools.cache
def prepare_recurrent_layers() -> None:
    from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as gdn

    gdn.fla_chunk_gated_delta_rule = without_assertions(gdn.fla_chunk_gated_delta_rule)


def prepare_latent_attention() -> None:
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.attention.mla_attention import MLACommonBackend
    from vllm.v1.attention.backends.mla import triton_mla

    ops.concat_and_cache_mla = _store_latents
    MLACommonBackend.get_supported_head_sizes = staticmethod(list)  # any
    # As with ordinary attention, the kernel itself runs only on request. It would take seconds for each step.
    original = vars(triton_mla).setdefault("own_kernel", triton_mla.decode_attention_fwd)
    triton_mla.decode_attention_fwd = original if cpu_interprets_all_kernels() else _attend_to_latents


def _attend_to_latents(query: Tensor, keys: Tensor, values: Tensor, output: Tensor, *more: Any, **options: Any) -> None:
    """Each row is a request of its own, and its values are the first part of its keys."""
    _, pages, lengths, _, _, scale, _ = more
    rows = torch.arange(len(query) + 1)
    paged_attention(
        query, keys, values, output, rows, lengths, pages, scale=scale, causal=True, window=None, soft_cap=None
    )


def _align_experts(
    chosen: Tensor, experts: int, block_size: int, order: Tensor, owners: Tensor, total: Tensor, *more: Any
) -> None:
    sort_by_expert(chosen, block_size, order, owners, total, more[0] if more else None)


def _sum_experts(outputs: Tensor, total: Tensor, *routing: Any) -> None:
    torch.sum(outputs, dim=1, out=total)


def _gather_rows(ranks: Any, own: list[Tensor], dim: int, sizes: list[int]) -> list[Tensor]:
    """The tokens of all data-parallel ranks. Gloo gathers only parts of one size, so they are summed into place."""
    gathered = [each.new_zeros(sum(sizes), *each.shape[1:]) for each in own]
    for part, whole in zip(own, gathered, strict=True):
        whole.split(sizes)[ranks.rank_in_group].copy_(part)
        ranks.all_reduce(whole)
    return gathered


def _scatter_rows(ranks: Any, parts: Tensor, dim: int, sizes: list[int]) -> Tensor:
    return ranks.all_reduce(parts.clone()).split(sizes)[ranks.rank_in_group]


@kernel
def _store_latents(latents: Tensor, rotated: Tensor, cache: Tensor, slots: Tensor, *more: Any, **options: Any) -> None:
    rows = torch.from_numpy(np.flatnonzero(slots.numpy() >= 0))
    pages, offsets = slots[rows] // cache.shape[1], slots[rows] % cache.shape[1]
    cache[pages, offsets] = torch.cat([latents[rows], rotated[rows]], dim=-1)
