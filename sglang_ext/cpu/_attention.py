"""SGLang's attention interface over the shared torch kernel."""

from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.layers.radix_attention import AttentionType
from torch import Tensor

from dspark_plugin.cpu import Group, Span, bits, group_spans

# The cache slots that a step writes, and its groups, each with the cache rows that it reads.
_Plan = tuple[NDArray[np.int64], list[tuple[Group, Tensor]]]


class TorchAttention(TorchNativeAttnBackend):
    """A layer's keys and its values are each [slots, kv_heads, head_size]."""

    supports_ragged_verify_graph = True  # SGLang's one word for taking ragged batches

    def __init__(self, runner: Any) -> None:
        super().__init__(runner)
        if runner.use_mla_backend:
            raise ValueError("DSPARK_CPU has no MLA. Use a model with ordinary attention, or a GPU.")
        self._caches: dict[int, tuple[Tensor, Tensor]] = {}
        self._plans: dict[tuple[Any, ...], _Plan] = {}
        """The first layer of each geometry fills one in."""

    def init_forward_metadata(self, forward_batch: Any) -> None:
        self._plans = {}

    def forward_extend(
        self, q: Tensor, k: Any, v: Any, layer: Any, forward_batch: Any, save_kv_cache: bool = True, **more: Any
    ) -> Tensor:
        sinks = more.pop("sinks", None)
        if layer.is_cross_attention or any(value is not None for value in more.values()):
            raise ValueError("DSPARK_CPU runs decoder models with ordinary attention. Use a GPU for this one.")
        key_cache, value_cache = self._cache(layer.layer_id)
        _, kv_heads, size = key_cache.shape
        window = layer.sliding_window_size + 1 if (layer.sliding_window_size or -1) > 0 else None
        geometry = window, layer.attn_type != AttentionType.ENCODER_ONLY, layer.tp_q_head_num, kv_heads
        if geometry not in self._plans:
            self._plans[geometry] = self._plan(forward_batch, *geometry)
        written, groups = self._plans[geometry]
        if save_kv_cache and k is not None:
            bits(key_cache)[written], bits(value_cache)[written] = bits(k), bits(v)
        query = q.reshape(len(q), -1, size)
        output = torch.empty_like(query, memory_format=torch.contiguous_format)
        for group, rows in groups:
            shape = len(group.requests), kv_heads, -1, size
            keys = key_cache.view(-1, size).index_select(0, rows).view(shape)
            values = value_cache.view(-1, size).index_select(0, rows).view(shape)
            group.attend(query, keys, values, output, scale=layer.scaling, soft_cap=layer.logit_cap, sinks=sinks)
        return output.flatten(1)

    forward_decode = forward_extend

    def _cache(self, layer: int) -> tuple[Tensor, Tensor]:
        if layer not in self._caches:
            stored = self.token_to_kv_pool.layer_router.read(layer)
            self._caches[layer] = stored.key(), stored.value()
        return self._caches[layer]

    def _plan(self, batch: Any, window: int | None, causal: bool, heads: int, kv_heads: int) -> _Plan:
        queries, lengths = _queries_and_lengths(batch)
        trees = _trees(batch, queries, lengths)
        spans = [
            Span(request, end - count, count, length, causal, tree)
            for request, end, count, length, tree in zip(
                batch.req_pool_indices.tolist(), accumulate(queries), queries, lengths, trees, strict=True
            )
        ]
        plan = []
        for group in group_spans(spans, window=window, heads_per_kv_head=heads // kv_heads):
            slots = self.req_to_token_pool.req_to_token[group.requests[:, None], group.key_positions].long()
            slots = self._in_pool(slots, window)
            plan.append((group, (slots[:, None, :] * kv_heads + torch.arange(kv_heads)[:, None]).flatten()))
        return self._in_pool(batch.out_cache_loc, window).numpy(), plan

    def _in_pool(self, slots: Tensor, window: int | None) -> Tensor:
        """Sliding layers may have a pool of their own. The base class knows the way to it."""
        if window is None or not self.use_sliding_window_kv_pool:
            return slots
        super().init_forward_metadata(SimpleNamespace(out_cache_loc=slots.flatten()))
        return self.swa_out_cache_loc.view_as(slots).long()


def _trees(batch: Any, queries: list[int], lengths: list[int]) -> list[Tensor | None]:
    """A tree's mask has a row for each draft, over the whole context."""
    if not batch.forward_mode.is_target_verify() or (mask := batch.spec_info.custom_mask) is None:
        return [None] * len(queries)
    sizes = [count * length for count, length in zip(queries, lengths, strict=True)]
    masks = mask[: sum(sizes)].split(sizes)
    return [own.view(count, -1)[:, -count:] for own, count in zip(masks, queries, strict=True)]


def _queries_and_lengths(batch: Any) -> tuple[list[int], list[int]]:
    """Each request's new tokens, and its length with them."""
    lengths = batch.seq_lens.tolist()
    if batch.forward_mode.is_decode():
        return [1] * len(lengths), lengths
    if not batch.forward_mode.is_target_verify():
        return batch.extend_seq_lens.tolist(), lengths
    layout = getattr(batch.spec_info, "ragged_verify_layout", None)
    queries = [batch.spec_info.draft_token_num] * len(lengths) if layout is None else layout.verify_lens.tolist()
    return queries, [prefix + count for prefix, count in zip(lengths, queries, strict=True)]
