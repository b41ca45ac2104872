"""Attention over a paged KV cache, for a ragged batch, in a few padded calls."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from numpy.typing import NDArray

# Padded query-key pairs that take about as long as one more call. Below this, padding is the cheaper.
_CALL_OVERHEAD_PAIRS = 1024
# A token's keys and values are gathered once however many queries read them, at about this many pairs' cost.
_GATHER_PAIRS = 4


@dataclass(frozen=True)
class Span:
    """One request of a batch. Its queries are the last `queries` of its `length` positions."""

    request: int
    first_row: int
    queries: int
    length: int
    causal: bool
    tree: torch.Tensor | None = None
    """[queries, queries]: which of the others each query sees, if its drafts branch."""


@dataclass(frozen=True)
class Group:
    """Requests that attend in one call, padded to the same numbers of queries and keys.

    Padding repeats a request's own rows and positions. It never reads another request's cache, where a
    NaN would get past the mask.
    """

    requests: torch.Tensor  # [requests]
    queries: int
    query_rows: torch.Tensor | slice  # [requests * queries]; a slice where they lie in order
    key_positions: torch.Tensor  # [requests, keys]
    mask: torch.Tensor | None  # [requests, 1, queries * heads per KV head, keys], to add to the scores
    kv_tokens: int
    pairs: int
    """The keys that a GPU's kernel would read, and their pairs with the queries that see them. Neither is padded."""

    def attend(
        self,
        query: torch.Tensor,  # [tokens, heads, head_size]
        keys: torch.Tensor,  # [requests, kv_heads, keys, head_size]
        values: torch.Tensor,  # [requests, kv_heads, keys, head_size]
        output: torch.Tensor,  # [tokens, heads, head_size]
        *,
        scale: float,
        soft_cap: float | None = None,
        log_sums: torch.Tensor | None = None,  # [tokens, heads], of each query's exponentials
        sinks: torch.Tensor | None = None,  # [heads], a logit that takes part of the attention and adds no value
    ) -> None:
        requests, kv_heads, _, size = keys.shape
        # Heads that share a KV head become more queries of it, so no key is copied for them.
        if self.queries == 1:
            folded = query[self.query_rows].view(requests, kv_heads, -1, size)
        else:
            folded = (
                query[self.query_rows].view(requests, self.queries, kv_heads, -1, size).transpose(1, 2).flatten(2, 3)
            )
        if soft_cap or log_sums is not None or sinks is not None:
            scores = (folded @ keys.mT).float() * scale
            scores = torch.tanh(scores / soft_cap) * soft_cap if soft_cap else scores
            scores = scores if self.mask is None else scores + self.mask
            result = scores.softmax(-1).to(values.dtype) @ values
            if sinks is not None:
                by_row = sinks.float().view(kv_heads, 1, -1).expand(-1, self.queries, -1).flatten(1)
                result *= (scores.logsumexp(-1) - by_row).sigmoid()[..., None].to(result.dtype)
            if log_sums is not None:
                by_query = scores.logsumexp(-1).unflatten(2, (self.queries, -1)).transpose(1, 2)
                log_sums[self.query_rows] = by_query.reshape(requests * self.queries, -1)
        else:
            result = F.scaled_dot_product_attention(folded, keys, values, attn_mask=self.mask, scale=scale)
        if self.queries > 1:
            result = result.unflatten(2, (self.queries, -1)).transpose(1, 2)
        output[self.query_rows] = result.reshape(requests * self.queries, -1, values.shape[-1])


def merge_attention(
    first: torch.Tensor, first_sums: torch.Tensor, second: torch.Tensor, second_sums: torch.Tensor
) -> None:
    """Write over `first` the attention to the keys of both parts. The sums are the parts' `log_sums`."""
    first.copy_(torch.lerp(second, first, (first_sums - second_sums).sigmoid()[..., None].to(first.dtype)))


def bits(tensor: torch.Tensor) -> NDArray[Any]:
    """A NumPy view, which indexes a few rows in a fraction of torch's time. NumPy has no bfloat16."""
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def group_spans(spans: Sequence[Span], *, window: int | None, heads_per_kv_head: int) -> list[Group]:
    """Plan a batch once for all layers. A query sees keys that are fewer than `window` positions away."""
    return [
        _group(sorted(members, key=lambda span: span.first_row), window, heads_per_kv_head)
        for members in _similar(spans, window)
    ]


def _keys(span: Span, window: int | None) -> int:
    return span.length if window is None else min(span.length, span.queries + window - 1)


def _similar(spans: Sequence[Span], window: int | None) -> Iterator[list[Span]]:
    """Longest first, a span joins the group before it unless the padding would cost more than a call."""
    members: list[Span] = []
    queries = keys = 0
    for span in sorted(spans, key=lambda span: -_keys(span, window)):
        own_keys = _keys(span, window)
        apart = len(members) * (queries + _GATHER_PAIRS) * keys + (span.queries + _GATHER_PAIRS) * own_keys
        together = (len(members) + 1) * (max(queries, span.queries) + _GATHER_PAIRS) * keys
        if members and together > apart + _CALL_OVERHEAD_PAIRS:
            yield members
            members, queries, keys = [], 0, 0
        members.append(span)
        queries, keys = max(queries, span.queries), max(keys, own_keys)
    if members:
        yield members


def _group(spans: Sequence[Span], window: int | None, heads_per_kv_head: int) -> Group:
    columns = torch.tensor([[s.request, s.first_row, s.queries, s.length, _keys(s, window), s.causal] for s in spans])
    request, first_row, queries, length, keys, causal = columns.T[..., None]
    query_offsets = torch.arange(int(queries.max())).minimum(queries - 1)
    key_positions = length - keys + torch.arange(int(keys.max()))

    ahead = key_positions[:, None, :] - (length - queries + query_offsets)[..., None]
    hidden = (key_positions >= length)[:, None, :] | (causal[..., None].bool() & (ahead > 0))
    if window is not None:
        hidden |= ahead.abs() >= window
    for row, span in enumerate(spans):
        if span.tree is not None:
            hidden[row, : span.queries, int(keys[row]) - span.queries : int(keys[row])] |= ~span.tree
    mask = None
    if hidden.any():
        mask = torch.where(hidden, -torch.inf, 0.0).repeat_interleave(heads_per_kv_head, dim=1)[:, None]
    rows, start = (first_row + query_offsets).flatten(), spans[0].first_row
    in_order = torch.equal(rows, torch.arange(start, start + len(rows)))
    return Group(
        requests=request[:, 0],
        queries=query_offsets.shape[1],
        query_rows=slice(start, start + len(rows)) if in_order else rows,
        key_positions=key_positions.minimum(length - 1),
        mask=mask,
        kv_tokens=int(keys.sum()),
        pairs=int((queries * keys - causal * queries * (queries - 1) // 2).sum()),
    )
