"""Attention and cache writes as opaque kernels, on the metadata that the GPU's kernels take."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from dspark_plugin.cpu._attention import Group, Span, bits, group_spans
from dspark_plugin.cpu._graph import kernel


@kernel
def paged_attention(
    query: Tensor,  # [tokens, heads, head_size]
    keys: Tensor,  # [pages, page_size, kv_heads, head_size]
    values: Tensor,  # [pages, page_size, kv_heads, head_size]
    output: Tensor,  # [tokens, heads, head_size]
    starts: Tensor,  # [requests + 1], each request's first row
    lengths: Tensor,  # [requests], with the new tokens
    page_table: Tensor,  # [requests, pages]
    *,
    scale: float,
    causal: bool | Tensor,  # or [requests]
    window: int | None,
    soft_cap: float | None,
    log_sums: Tensor | None = None,  # [tokens, heads]
    sinks: Tensor | None = None,  # [heads]
    trees: Tensor | None = None,  # [requests, queries, queries], if the drafts branch
) -> None:
    """As on a GPU, a row that no request owns is not written."""
    offsets = tuple(starts.tolist())
    if offsets[-1] > len(query):
        raise IndexError(f"the offsets {offsets} run past {len(query)} rows")
    requests, (_, page_size, kv_heads, _) = len(offsets) - 1, keys.shape
    is_causal = tuple(causal.tolist()) if isinstance(causal, Tensor) else (causal,) * requests
    batch = offsets, tuple(lengths[:requests].tolist()), is_causal, None if trees is None else trees.numpy().tobytes()
    for group, columns, places in _plan(*batch, window, query.shape[1] // kv_heads, page_size):
        pages = page_table[group.requests[:, None], columns]
        own_keys, own_values = (cache[pages, places].transpose(1, 2) for cache in (keys, values))
        group.attend(
            query, own_keys, own_values, output, scale=scale, soft_cap=soft_cap, log_sums=log_sums, sinks=sinks
        )


@functools.lru_cache(maxsize=4)  # every layer of one geometry asks for the same
def _plan(
    starts: tuple[int, ...],
    lengths: tuple[int, ...],
    causal: tuple[bool, ...],
    tree_masks: bytes | None,
    window: int | None,
    heads_per_kv_head: int,
    page_size: int,
) -> list[tuple[Group, Tensor, Tensor]]:
    """Each group, with its keys' columns in the page table and their places in those pages."""
    trees: Sequence[Tensor | None] = [None] * len(lengths)
    if tree_masks is not None:
        trees = torch.frombuffer(bytearray(tree_masks), dtype=torch.bool).view(len(lengths), starts[1], -1).unbind()
    spans = [
        Span(
            request,
            starts[request],
            starts[request + 1] - starts[request],
            length,
            bool(causal[request]),
            trees[request],
        )
        for request, length in enumerate(lengths)
        if starts[request + 1] > starts[request] and length > 0
    ]
    groups = group_spans(spans, window=window, heads_per_kv_head=heads_per_kv_head)
    return [(group, group.key_positions // page_size, group.key_positions % page_size) for group in groups]


@kernel
def store_in_pages(key: Tensor, value: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    """Write [tokens, kv_heads, head_size] rows to the caches. A row whose slot is negative is padding."""
    rows = np.flatnonzero(slots.numpy() >= 0)
    where = divmod(slots.numpy()[rows], keys.shape[1])
    for new, cache in ((key, keys), (value, values)):
        bits(cache)[where] = bits(new.to(cache.dtype))[rows]
