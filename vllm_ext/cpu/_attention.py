"""vLLM's attention interface over the shared torch kernel."""

import functools
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from vllm.v1.attention.backend import AttentionImpl, AttentionMetadataBuilder, MultipleOf
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

from dspark_plugin.cpu import Group, Span, bits, group_spans


class TorchAttentionBackend(CPUAttentionBackend):
    """A layer's cache is [blocks, kv_heads, block_size, 2 * head_size]: each key, then its value."""

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(1)]

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return []  # any

    @staticmethod
    def get_impl_cls() -> type["TorchAttention"]:
        return TorchAttention

    @staticmethod
    def get_builder_cls() -> type["TorchMetadataBuilder"]:
        return TorchMetadataBuilder


@dataclass
class TorchMetadata:
    num_actual_tokens: int
    spans: list[Span]
    block_table: torch.Tensor  # [requests, blocks]
    plans: dict[tuple[Any, ...], list[tuple[Group, torch.Tensor]]] = field(default_factory=dict)
    """Groups, each with the cache rows that it reads. The first layer of each geometry fills them in."""


class TorchMetadataBuilder(AttentionMetadataBuilder[TorchMetadata]):
    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> TorchMetadata:
        batch = common_attn_metadata
        # The "device" offsets: in a ragged batch the host's copy is right only in its total.
        starts, lengths = batch.query_start_loc.tolist(), batch.seq_lens.tolist()
        causal = batch.causal.tolist() if isinstance(batch.causal, torch.Tensor) else [batch.causal] * len(lengths)
        spans = [
            Span(i, starts[i], starts[i + 1] - starts[i], lengths[i], bool(causal[i]))
            for i in range(batch.num_reqs)
            if starts[i + 1] > starts[i] and lengths[i] > 0
        ]
        return TorchMetadata(batch.num_actual_tokens, spans, batch.block_table_tensor)


class TorchAttention(AttentionImpl[TorchMetadata]):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
    ) -> None:
        if alibi_slopes is not None or attn_type != "decoder":
            raise ValueError("DSPARK_CPU runs decoder models without ALiBi. Use a GPU for this one.")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype = float(scale), kv_cache_dtype
        self._window, self._soft_cap, self.sinks = sliding_window, logits_soft_cap, sinks

    def do_kv_cache_update(
        self,
        layer: Any,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        # Rows that must write nothing have slot -1. They land in block 0, which no request owns.
        blocks, offsets = divmod(np.maximum(slot_mapping.numpy(), 0), kv_cache.shape[2])
        cache, size, rows = bits(kv_cache), self.head_size, len(blocks)
        cache[blocks, :, offsets, :size] = bits(key)[:rows]
        cache[blocks, :, offsets, size:] = bits(value)[:rows]

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: TorchMetadata | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if attn_metadata is None:  # a memory-profiling run
            return output.zero_()
        geometry = (self._window, self.num_heads, kv_cache.shape, kv_cache.stride())
        if geometry not in attn_metadata.plans:
            attn_metadata.plans[geometry] = self._plan(attn_metadata, kv_cache)
        cache_rows = _as_rows(kv_cache)
        for group, rows in attn_metadata.plans[geometry]:
            gathered = cache_rows.index_select(0, rows).view(
                len(group.requests), self.num_kv_heads, -1, 2 * self.head_size
            )
            keys, values = gathered.chunk(2, dim=-1)
            group.attend(query, keys, values, output, scale=self.scale, soft_cap=self._soft_cap, sinks=self.sinks)
        return output

    def _plan(self, metadata: TorchMetadata, kv_cache: torch.Tensor) -> list[tuple[Group, torch.Tensor]]:
        block_size, row_stride = kv_cache.shape[2], _as_rows(kv_cache).stride(0)
        per_block, per_head, per_token = (stride // row_stride for stride in kv_cache.stride()[:3])
        heads = torch.arange(self.num_kv_heads)[:, None] * per_head
        plan = []
        for group in group_spans(
            metadata.spans, window=self._window, heads_per_kv_head=self.num_heads // self.num_kv_heads
        ):
            blocks = metadata.block_table[group.requests[:, None], group.key_positions // block_size].long()
            tokens = blocks * per_block + group.key_positions % block_size * per_token
            plan.append((group, (tokens[:, None, :] + heads).flatten()))
        return plan


def _as_rows(kv_cache: torch.Tensor) -> torch.Tensor:
    """The cache as a matrix with a row for each token of each head, whatever padding lies between pages."""
    return kv_cache.as_strided(*_row_layout(kv_cache.shape, kv_cache.stride()))


@functools.cache
def _row_layout(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[tuple[int, int], tuple[int, int]]:
    row_stride = math.gcd(*strides[:3])
    last = sum((size - 1) * stride for size, stride in zip(shape[:3], strides, strict=False))
    return (last // row_stride + 1, shape[3]), (row_stride, 1)
