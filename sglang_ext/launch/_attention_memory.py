"""The buffers that an attention back end keeps for one more width. The sizes are upper bounds, from SGLang's source.

They are needed before any back end exists, since the KV cache is sized first.
"""

from typing import Any

from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_parallel

from sglang_ext.launch._modes import verifying_backend

_PAGED = ("fa3", "fa4", "trtllm_mha")
_PAGE_BYTES = 4 * 4
"""For each request and page, in four tables of int32. Layers with a sliding window have as many again."""
_PAGE_INDEX_BYTES = 3 * 8
_POSITION_BYTES = 9
"""For each token of a graph and each position that it may attend to: eight of indices, and one of mask."""
_FLOAT_BYTES = 4
_MOST_MLA_SPLITS = 256
_VERIFY_SPLITS = (4, 8, 16)
"""Triton verifies in one of these numbers of parts, by the context's length, and keeps a scratch for each it uses."""
_LONG_CONTEXT = 8192
"""From this limit on the context, every graph has the most parts."""


def attention_bytes(args: Any, model: Any, width: int, graph_requests: int) -> int:
    """`graph_requests` is the size of the width's largest graph, or 0. `args` is SGLang's resolved view."""
    total = 0
    for name in {verifying_backend(args), args.decode_attention_backend or args.attention_backend}:
        if name in _PAGED:
            pages = -(-(model.context_len + 2 * width) // args.page_size)
            total += pages * (
                graph_requests * _PAGE_BYTES * (2 if model.sliding_window_size else 1) + _PAGE_INDEX_BYTES
            )
        else:
            total += graph_requests * width * model.context_len * _POSITION_BYTES
        if name == "triton":
            total += _triton_bytes(args, model, width, graph_requests)
    return total


def _triton_bytes(args: Any, model: Any, width: int, graph_requests: int) -> int:
    """Triton splits the context, and keeps each part's output and its log-sum for every head."""
    heads = model.get_max_num_attention_heads() // get_parallel().attn_tp_size
    mla, window = model.attention_arch.name == "MLA", model.sliding_window_size or 0
    value_size = model.kv_lora_rank if mla else model.v_head_dim
    value_sizes = {value_size, model.swa_v_head_dim} if window else {value_size}

    decode_splits = _MOST_MLA_SPLITS if mla else args.triton_attention_num_kv_splits
    tile = args.triton_attention_split_tile_size
    if tile := envs.SGLANG_TRITON_DECODE_SPLIT_TILE_SIZE.get() if args.enable_deterministic_inference else tile:
        decode_splits = model.context_len // tile + 1
    token_bytes = heads * decode_splits * (sum(value_sizes) + 1) * _FLOAT_BYTES + window * 8

    only_longest = graph_requests and model.context_len >= _LONG_CONTEXT
    verify_splits = max(_VERIFY_SPLITS) if only_longest else sum(_VERIFY_SPLITS)
    scratch_tokens = args.max_running_requests * 2 ** (width - 1).bit_length()
    scratch_bytes = scratch_tokens * heads * verify_splits * (value_size + 1) * _FLOAT_BYTES
    return graph_requests * width * token_bytes + scratch_bytes
