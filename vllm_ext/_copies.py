"""Copies in vLLM, which verifies as many drafts as its config names. So the config names a copy's size.

The drafter keeps its own block, and with it its buffers, its graphs and its share of the KV cache.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dspark_plugin.runtime import swapped
from dspark_plugin.runtime.device import Texts
from dspark_plugin.runtime.serving import COPY_GRAPH_TOKENS
from vllm_ext._launch import launch_of


def create_speculator(original: Callable[..., Any], vllm_config: Any, *rest: Any, **kwargs: Any) -> Any:
    if not (launch := launch_of(vllm_config)):
        return original(vllm_config, *rest, **kwargs)
    with swapped(vllm_config.speculative_config, "num_speculative_tokens", launch.block_size):
        return original(vllm_config, *rest, **kwargs)


def query_tokens(original: Callable[[Any], int], config: Any) -> int:
    launch = getattr(config.spec_config, "dspark_launch", None)
    return original(config) - (config.num_speculative_tokens - launch.block_size if launch else 0)


def ragged_graph_sizes(original: Callable[..., list[int]], vllm_config: Any, decode_query_len: int) -> list[int]:
    """Those of a launch without copies, and more only if these are too small for a few whole copies."""
    launch = launch_of(vllm_config)
    if not (launch and launch.sizing and launch.copy_size > launch.block_size):
        return original(vllm_config, decode_query_len)
    requests = vllm_config.compilation_config.max_decode_cudagraph_capture_requests or 1
    room = 0 if launch.sizing.typed else math.ceil(COPY_GRAPH_TOKENS / requests)
    return original(vllm_config, max(launch.block_size + 1, min(room, launch.copy_size + 1)))


def pad_draft_logits(speculator: Any, copy_size: int) -> None:
    """The kernels of rejection read a row for every slot, even one with no draft. Past the block it is the next's."""
    if (cache := speculator.draft_logits) is None or (spare := copy_size - cache.values.shape[1]) <= 0:
        return
    (requests, slots, vocab), like = cache.values.shape, cache.values[0, 0, :1].clone()
    cache.values = None
    cache.values = like.repeat(requests * slots + spare, vocab)[: requests * slots].view(requests, slots, vocab)


def texts(states: Any, batch: Any) -> Texts:
    """vLLM keeps them for its penalties. On a GPU they stay in pinned memory, and each token is read once."""
    return Texts(
        history=states.all_token_ids.gpu,
        rows=batch.idx_mapping,
        lengths=states.total_len.gpu[batch.idx_mapping],
        bounds=states.num_computed_tokens_np[batch.idx_mapping_np] + batch.num_scheduled_tokens + 1,
    )


def widened(drafts: Tensor, size: int) -> Tensor:
    return torch.nn.functional.pad(drafts, (0, size - drafts.shape[1])) if size > drafts.shape[1] else drafts
