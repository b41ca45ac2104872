"""DeepSeek-V4, on vLLM's classes for Intel GPUs, which alone write their caches with Triton kernels."""

import functools
from typing import Any

import torch
from torch import Tensor

from dspark_plugin.cpu import kernel
from dspark_plugin.runtime import cpu_interprets_all_kernels

_COMPRESSION = 4
_EIGHT_BIT_NUMBERS, _ROW_BYTES, _SCALE_BYTES, _NUMBERS_PER_SCALE, _SCALE_BIAS = 448, 576, 8, 64, 127
"""A page holds its tokens' rows, whose last 64 numbers have 16 bits, and then their scales, as powers of two."""


def require_runnable(model_config: Any) -> None:
    longest = _COMPRESSION * model_config.hf_config.index_topk
    if model_config.quantization or model_config.dtype != torch.bfloat16 or model_config.max_model_len > longest:
        raise ValueError(
            f"DSPARK_CPU runs DeepSeek-V4 unquantised, with --dtype bfloat16 and --max-model-len {longest} at most. "
            "Past that length its indexer needs a compiled kernel. Set those flags, or use a GPU."
        )


@functools.cache
def prepare_deepseek_v4() -> None:
    from vllm.model_executor.layers import mhc
    from vllm.model_executor.layers.fused_moe.router import cpu_router
    from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
    from vllm.models.deepseek_v4.common.ops import cache_utils, fused_indexer_q
    from vllm.models.deepseek_v4.xpu import xpu_sparse, xpu_sparse_decode_fp8
    from vllm.v1.worker.workspace import WorkspaceManager

    for mixer in (mhc.MHCPreOp, mhc.MHCPostOp, mhc.MHCFusedPostPreOp):
        mixer.forward_cpu = mixer.forward_native
    mhc.HCHeadOp.forward_cpu = mhc.HCHeadOp.forward_native = _join_streams
    cpu_router._sqrtsoftplus_bias_topk = _route
    cache_utils.has_cutedsl = fused_indexer_q.has_cutedsl = lambda: False
    # A text this short attends to all of its compressed tokens, so only a pass with no cache would score them.
    SparseAttnIndexer.forward_cpu = lambda *given: None
    torch.xpu.Event, torch.cuda.is_current_stream_capturing = torch.Event, lambda: False  # type: ignore[misc, assignment]
    # A GPU's worker sizes the buffer of a prefill as it profiles memory. No graph holds that buffer.
    WorkspaceManager.lock = lambda manager: None
    xpu_sparse.DeepseekV4XPUAttention._o_proj = _project_output
    if not cpu_interprets_all_kernels():  # these two would take seconds for each token
        xpu_sparse_decode_fp8.dequant_gather_slots = _gather_slots
        xpu_sparse.triton_bf16_mla_sparse_interface = xpu_sparse_decode_fp8.triton_bf16_mla_sparse_interface = _attend


def _join_streams(
    _op: Any, streams: Tensor, mixer: Tensor, scale: Tensor, base: Tensor, norm_eps: float, eps: float
) -> Tensor:
    flat = streams.flatten(-2).float()
    mixes = torch.nn.functional.rms_norm(flat, flat.shape[-1:], eps=norm_eps) @ mixer.T
    return ((torch.sigmoid(mixes * scale + base) + eps)[..., None] * streams).sum(-2).to(streams.dtype)


def _route(
    router_logits: Tensor,
    e_score_correction_bias: Tensor,
    top_k: int,
    renormalize: bool,
    routed_scaling_factor: float,
    input_ids: Tensor,
    hash_indices_table: Tensor | None,
) -> tuple[Tensor, Tensor]:
    scores = torch.nn.functional.softplus(router_logits.float()).sqrt()
    if hash_indices_table is None:
        chosen = torch.add(scores, e_score_correction_bias).topk(top_k).indices
    else:
        chosen = hash_indices_table[input_ids].long()
    return routed_scaling_factor * torch.nn.functional.normalize(scores.gather(1, chosen), p=1), chosen.int()


def _project_output(attention: Any, heads: Tensor, positions: Tensor) -> Tensor:
    """vLLM's own takes only 8-bit weights."""
    groups, first = attention.n_local_groups, attention.wo_a
    grouped = first.grouped_input(
        heads,
        positions,
        attention.rotary_emb.cos_sin_cache,
        n_groups=groups,
        heads_per_group=attention.n_local_heads // groups,
        nope_dim=attention.nope_head_dim,
        rope_dim=attention.rope_head_dim,
    )
    weight = first.weight.unflatten(0, (groups, -1))
    return attention.wo_b(torch.einsum("tgi,goi->tgo", grouped, weight).flatten(1))


@kernel
def _gather_slots(rows: Tensor, cache: Tensor, slots: Tensor, page_size: int) -> None:
    pages, known = cache.flatten(1), slots.long().clamp(min=0)
    places = known // page_size, known % page_size
    data = pages[:, : page_size * _ROW_BYTES].unflatten(1, (page_size, -1))[places]
    scales = pages[:, page_size * _ROW_BYTES :].unflatten(1, (page_size, _SCALE_BYTES))[places][:, :-1]
    scales = torch.exp2(scales.float() - _SCALE_BIAS).repeat_interleave(_NUMBERS_PER_SCALE, dim=1)
    rows[:, :_EIGHT_BIT_NUMBERS] = data[:, :_EIGHT_BIT_NUMBERS].view(torch.float8_e4m3fn).float() * scales
    rows[:, _EIGHT_BIT_NUMBERS:] = data[:, _EIGHT_BIT_NUMBERS:].view(torch.bfloat16)


def _attend(
    q: Tensor, kv: Tensor, indices: Tensor, sm_scale: float, attn_sink: Tensor, **sizes: int
) -> tuple[Tensor, None, None]:
    unused = indices < 0
    keys = kv[indices[:, 0].clamp(min=0), 0].float().masked_fill(unused.mT, 0)
    scores = (sm_scale * q.float() @ keys.mT).masked_fill(unused, -torch.inf)
    sinks = attn_sink[: q.shape[1], None].expand(len(q), -1, 1)
    return (torch.cat([scores, sinks], dim=-1).softmax(-1)[..., :-1] @ keys).to(q.dtype), None, None
