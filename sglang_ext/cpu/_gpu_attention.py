"""The kernels of SGLang's FlashAttention 3 and Triton back ends, over the shared torch attention."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dspark_plugin.cpu import kernel, merge_attention, paged_attention

_NO_MLA = "DSPARK_CPU runs latent attention only with --attention-backend triton."


def hopper(original: Callable[..., Any], *device: Any) -> tuple[int, int]:
    return 9, 0


def bind_flash_attention(original: Callable[..., None], backend: Any, capability: Any) -> None:
    if backend.use_mla:
        raise ValueError(_NO_MLA)
    backend._get_scheduler_metadata = backend._get_fa_runtime_policy = None
    backend._fa_kernels = dict.fromkeys((3, 4), (None, _flash_attention))  # it gives the widest heads to version 4


def _flash_attention(*, q: Tensor, k_cache: Tensor, v_cache: Tensor, out: Tensor | None = None, **given: Any) -> Any:
    """It ignores `max_seqlen_q`: in a ragged graph the last request takes the padding, and may be longer."""
    log_sums = q.new_empty(q.shape[:2], dtype=torch.float32) if given.get("return_softmax_lse") else None
    out = torch.empty_like(q) if out is None else out
    paged_attention(
        q,
        k_cache,
        v_cache,
        out,
        given["cu_seqlens_q"],
        given["cache_seqlens"],
        given["page_table"],
        scale=given["softmax_scale"],
        causal=given["causal"],
        window=given["window_size"][0] + 1 or None,
        soft_cap=given["softcap"],
        log_sums=log_sums,
        sinks=given.get("sinks"),
    )
    return out if log_sums is None else (out, log_sums.T)


def merge_states(original: Callable[..., Any], first: Tensor, *rest: Tensor) -> tuple[Tensor, None]:
    """For a tree, this back end attends to the cached tokens and to each node's ancestors apart."""
    kernel(merge_attention)(first, *rest)
    return first, None


def list_ancestors(original: Callable[..., None], *given: Any) -> None:
    _list_ancestors(*given)


@kernel
def _list_ancestors(
    slots: Tensor,  # [rows, positions]
    rows: Tensor,
    lengths: Tensor,
    starts: Tensor,
    mask: Tensor,
    table: Tensor,  # [nodes, width], the slots that each node sees, first
    counts: Tensor,
    real_nodes: int,
) -> None:
    width = table.shape[1]
    for request, (row, length, start) in enumerate(zip(rows.tolist(), lengths.tolist(), starts.tolist(), strict=False)):
        own, sees = slice(request * width, (request + 1) * width), torch.ones(width, width, dtype=torch.bool)
        if own.start < real_nodes:
            sees = mask[(start + own.start) * width :][: width * (length + width)].view(width, -1)[:, length:]
        table[own], counts[own] = slots[row, length + (~sees).byte().argsort(dim=1, stable=True)], sees.sum(1)


def list_pages(original: Callable[..., None], **given: Any) -> None:
    """The kernel that lists the cached tokens' pages for a tree."""
    lengths, table = given["cache_seqlens"], given["page_table"]
    rows, starts = given["req_pool_indices"], lengths.new_empty(len(lengths) + 1)
    _fill_page_table(
        lengths, starts, table, given["req_to_token"], rows, table.shape[1], lengths, 0, given["page_size"]
    )


def fill_page_table(original: Callable[..., None], *args: Any, **given: Any) -> None:
    """The one kernel of that back end's metadata. Sliding windows are left to the interpreter."""
    *common, window_table = args
    if window_table is not None or given["skip_page_table"]:
        return original(*args, **given)
    return _fill_page_table(*common)


@kernel
def _fill_page_table(
    lengths: Tensor,
    starts: Tensor,
    table: Tensor,
    slots: Tensor,  # [rows, positions]
    rows: Tensor,
    most_pages: int,
    prefixes: Tensor,
    new_tokens: int,
    page_size: int,
) -> None:
    """As on a GPU, a row keeps what it held past the request's last page."""
    lengths.copy_(prefixes[: len(lengths)] + new_tokens)
    starts[0], starts[1 : len(lengths) + 1] = 0, lengths.cumsum(0)
    for pages, row, length in zip(table.numpy(), rows.tolist(), lengths.tolist(), strict=False):
        first_slots = slots.numpy()[row, : min(length, most_pages * page_size) : page_size]
        pages[: len(first_slots)] = first_slots // page_size


def triton_extend(original: Callable[..., None], *args: Any, **given: Any) -> None:
    query, key, value, output, keys, values, starts, cached_starts, slots, mask, causal, mask_starts, *_, scale = args
    _refuse(given["score_mod"])
    window = given["sliding_window_size"] + 1 if given["sliding_window_size"] > 0 else None
    options = {"scale": scale, "causal": causal, "window": window, "soft_cap": given["logit_cap"]}
    options["sinks"] = given["sinks"]
    _attend_to_slots(
        query, output, starts, (keys, values), cached_starts, slots, (key, value), options, mask, mask_starts
    )


def triton_decode(original: Callable[..., None], *args: Any, **given: Any) -> None:
    query, keys, values, output, cached_starts, slots, _, _, _, _, scale, *_ = args
    _refuse(given["score_mod"])
    options = {"scale": scale, "causal": True, "window": None, "soft_cap": given["logit_cap"], "sinks": given["sinks"]}
    _attend_to_slots(query, output, torch.arange(len(query) + 1), (keys, values), cached_starts, slots, None, options)


@kernel
def _attend_to_slots(
    query: Tensor,  # [tokens, heads, head_size]
    output: Tensor,
    starts: Tensor,  # [requests + 1], each request's first row
    caches: tuple[Tensor, Tensor],  # [slots, kv_heads, head_size]
    cached_starts: Tensor,  # [requests + 1], each request's first entry in `slots`
    slots: Tensor,
    new: tuple[Tensor, Tensor] | None,  # [tokens, kv_heads, head_size], if `slots` leaves them out
    options: dict[str, Any],
    mask: Tensor | None = None,  # flat, with a row for each new token over all of its request's
    mask_starts: Tensor | None = None,
) -> None:
    """Triton's back end lists each request's slots. Gathered, they are pages of one token."""
    cached_starts = cached_starts[: len(starts)].long()
    cached, total = cached_starts.diff()[:, None], int(cached_starts[-1])
    pages = [cache[slots[:total]] for cache in caches]
    lengths = cached[:, 0]
    if new is not None:
        # With nothing cached, latent attention expands its new rows to another shape than the cache's.
        pairs = zip(pages, new, strict=True)
        pages = [torch.cat([old, rows.view(-1, *old.shape[1:])]) if total else rows for old, rows in pairs]
        lengths = lengths + starts.diff()
    if mask is not None and mask_starts is not None:
        width = int(starts[1])
        own = zip(mask_starts.tolist(), lengths.tolist(), strict=False)
        trees = [mask[start:][: width * length].view(width, -1)[:, -width:] for start, length in own]
        options = options | {"trees": torch.stack(trees).bool() | torch.eye(width, dtype=torch.bool)}
    columns = torch.arange(int(lengths.max()))
    table = columns + torch.where(columns < cached, cached_starts[:-1, None], total + starts[:-1, None] - cached)
    paged_attention(query, pages[0][:, None], pages[1][:, None], output, starts, lengths, table, **options)


def _refuse(score_bias: object) -> None:
    if score_bias is not None:
        raise ValueError("DSPARK_CPU runs decoder models with ordinary attention. Use a GPU for this one.")
