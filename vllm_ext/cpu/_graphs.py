"""vLLM's own graph managers and Triton attention metadata, on the stand-in for a CUDA graph."""

import functools
import time
from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from vllm.lora.ops.torch_ops import bgmv_expand, bgmv_expand_slice, bgmv_shrink
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU
from vllm.v1.attention.backends import triton_attn
from vllm.v1.worker.cpu import shm
from vllm.v1.worker.gpu import cudagraph_utils

from dspark_plugin.cpu import Graph, MetadataCheck, capture, kernel, paged_attention, store_in_pages

_shrink, _expand, _expand_slice = map(kernel, (bgmv_shrink, bgmv_expand, bgmv_expand_slice))


class _TimedEvent(shm._EventPlaceholder):
    """vLLM's own trimming times its graphs."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.record = lambda *_: setattr(self, "seconds", time.perf_counter())

    def elapsed_time(self, later: "_TimedEvent") -> float:
        return 1000 * (later.seconds - self.seconds)


@functools.cache
def prepare_capture() -> None:
    torch.Event = _TimedEvent  # type: ignore[misc]
    torch.cuda.CUDAGraph, torch.cuda.graph = Graph, capture  # type: ignore[assignment, misc]
    # vLLM's own would ready a GPU's communicator and streams.
    cudagraph_utils.graph_capture = lambda device, stream=None: nullcontext(SimpleNamespace(stream=stream))
    triton_attn.unified_attention, triton_attn.triton_reshape_and_cache_flash = _attend, _store
    builder, attention = triton_attn.TritonAttentionMetadataBuilder, triton_attn.TritonAttentionImpl
    builder.build = functools.partialmethod(_build_and_note, builder.build)
    attention.forward = functools.partialmethod(_check_and_attend, attention.forward)


def _build_and_note(builder: Any, build: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    metadata = build(builder, *args, **kwargs)
    frozen = vars(metadata) | {"max_query_len": _query_class(metadata.max_query_len)}
    del frozen["max_seq_len"]  # a graph is captured for the longest context, and serves any shorter one
    metadata.check = vars(builder).setdefault("check", MetadataCheck())
    metadata.check.note(frozen)
    return metadata


def _query_class(length: int) -> str:
    """The lengths that a GPU's kernels treat alike.

    At 1, FlashAttention 3 may drop the causal mask and lay out its schedule without it. Past 8, it takes a larger tile
    for the usual ratios of heads, and Triton's kernel stops splitting the context.
    """
    return "1" if length == 1 else "2 to 8" if length <= 8 else "over 8"


def _check_and_attend(attention: Any, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    _layer, _query, _key, _value, _kv_cache, metadata, *_ = args
    if check := getattr(metadata, "check", None):  # a memory-profiling run has no metadata
        check.launch()
    return forward(attention, *args, **kwargs)


def _attend(
    *,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    cu_seqlens_q: Tensor,
    seqused_k: Tensor,
    block_table: Tensor,
    softmax_scale: float,
    causal: bool | Tensor,
    window_size: tuple[int, int],
    softcap: float,
    **more: Any,
) -> None:
    if any(more.get(name) is not None for name in ("alibi_slopes", "mm_prefix_range", "rswa_prefix_lens")):
        raise ValueError("DSPARK_CPU runs decoder models without ALiBi. Use a GPU for this one.")
    options: Any = {"scale": softmax_scale, "causal": causal, "window": window_size[0] + 1 or None, "soft_cap": softcap}
    paged_attention(q, k, v, out, cu_seqlens_q, seqused_k, block_table, sinks=more.get("sinks"), **options)


def _store(key: Tensor, value: Tensor, keys: Tensor, values: Tensor, slots: Tensor, *quantisation: Any) -> None:
    store_in_pages(key, value, keys, values, slots)


class CapturablePunica(PunicaWrapperCPU):
    """Each row reads its adapter from a buffer, as on a GPU. vLLM's own for a CPU decides on the host."""

    def update_metadata(self, *args: Any, **kwargs: Any) -> None:
        super().update_metadata(*args, **kwargs)
        self.is_prefill = False

    def _shrink_decode(self, y: Tensor, x: Tensor, weights: Tensor, scale: float) -> None:
        _shrink(x, weights, y, self._adapters(x), scale)

    def _expand_decode(self, y: Tensor, x: Tensor, weights: Tensor, add_inputs: bool) -> None:
        _expand(x, weights, y, self._adapters(x), add_inputs)

    def _expand_slice_decode(self, y: Tensor, x: Tensor, weights: Tensor, *columns_and_mode: Any) -> None:
        _expand_slice(x, weights, y, self._adapters(x), *columns_and_mode)

    def _adapters(self, rows: Tensor) -> Tensor:
        """Padding keeps the adapters of an earlier step."""
        return self._token_lora_indices[: len(rows)]
