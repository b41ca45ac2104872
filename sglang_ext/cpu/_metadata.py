"""What a capture freezes of the metadata of SGLang's attention back ends, for the stand-in to check in each replay."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from dspark_plugin.cpu import MetadataCheck


def note_flash_attention(original: Callable[..., None], backend: Any, batch: Any, *rest: Any, **kwargs: Any) -> None:
    original(backend, batch, *rest, **kwargs)
    metadata = backend.forward_metadata
    tensors = _tensors(metadata)
    if "swa_out_cache_loc" in tensors:  # SGLang cuts this view to each step's tokens, so only its address must hold
        tensors["swa_out_cache_loc"] = metadata.swa_out_cache_loc[:1]
    _note(backend, batch, tensors, max_seq_len_q=metadata.max_seq_len_q, splits=backend.num_splits)


def note_triton(original: Callable[..., None], backend: Any, batch: Any, *rest: Any, **kwargs: Any) -> None:
    """Before a replay, this back end makes no metadata. It fills its own buffers, of which the graph holds views."""
    original(backend, batch, *rest, **kwargs)
    _note(backend, batch, _tensors(backend), splits=backend.max_kv_splits)


def check_in_graph(original: Callable[..., None], backend: Any, batch: Any) -> None:
    _check(backend).launch()
    original(backend, batch)


def _note(backend: Any, batch: Any, tensors: dict[str, Tensor], **scalars: int) -> None:
    query_length = getattr(batch.spec_info, "draft_token_num", 1)
    _check(backend).note(tensors | scalars | {"batch_size": batch.batch_size, "query_length": query_length})


def _check(backend: Any) -> MetadataCheck:
    return vars(backend).setdefault("metadata_check", MetadataCheck())


def _tensors(owner: object) -> dict[str, Tensor]:
    return {name: value for name, value in vars(owner).items() if isinstance(value, Tensor)}
