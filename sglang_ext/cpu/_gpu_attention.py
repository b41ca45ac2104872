"""The kernels of SGLang's FlashAttention 3 and Triton back ends, over the shared torch attention."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dspark_plugin.cpu import kernel, paged_attention

_NO_MLA = "DSPARK_CPU runs latent attention only with --attention-backend triton."


def hopper(original: Callable[..., Any], *device: Any) -> tuple[int, int]:
    return 9, 0


def bind_flash_attention(original: Callable[..., None], backend: Any, capability: Any) -> None:
    if backend.use_mla:
        raise ValueError(_NO_MLA)
    backend._get_scheduler_metadata = backend._get_fa_runtime_policy = None
    backend._fa_kernels = dict.fromkeys((3, 4), (None, _flash_attention))  # it gives the widest heads to version 4


def _flash_attention(*, q: Tensor, k_cache: Tensor, v_cache: Tensor, out: Tensor | None = None, **given: Any) -> Tensor:
    """It ignores `max_seqlen_q`: in a ragged graph the last request takes the padding, and may be longer."""
    _refuse(given.get("sinks"), given.get("return_softmax_lse") or None)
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
    )
    return out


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
    query, key, value, output, keys, values, starts, cached_starts, slots, mask, causal, *_, scale = args
    _refuse(given["sinks"], given["score_mod"], mask)
    window = given["sliding_window_size"] + 1 if given["sliding_window_size"] > 0 else None
    options = {"scale": scale, "causal": causal, "window": window, "soft_cap": given["logit_cap"]}
    _attend_to_slots(query, output, starts, (keys, values), cached_starts, slots, (key, value), options)


def triton_decode(original: Callable[..., None], *args: Any, **given: Any) -> None:
    query, keys, values, output, cached_starts, slots, _, _, _, _, scale, *_ = args
    _refuse(given["sinks"], given["score_mod"])
    options = {"scale": scale, "causal": True, "window": None, "soft_cap": given["logit_cap"]}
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
    columns = torch.arange(int(lengths.max()))
    table = columns + torch.where(columns < cached, cached_starts[:-1, None], total + starts[:-1, None] - cached)
    paged_attention(query, pages[0][:, None], pages[1][:, None], output, starts, lengths, table, **options)


def _refuse(*features: object) -> None:
    if any(feature is not None for feature in features):
        raise ValueError("DSPARK_CPU runs decoder models without attention sinks or tree drafts. Use a GPU for this.")
