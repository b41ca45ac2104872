"""Stand-ins for the kernels with which SGLang's n-gram method, MTP and EAGLE verify a tree."""

import importlib
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dspark_plugin.cpu import kernel
from dspark_plugin.runtime import Hook

_SPECULATIVE = "sglang.srt.speculative"
_HOOKS = (
    Hook(f"{_SPECULATIVE}.ngram_worker:reconstruct_indices_from_tree_mask_func", wrapper=f"{__name__}:links"),
    Hook(f"{_SPECULATIVE}.eagle_utils:build_tree_kernel_efficient_func", wrapper=f"{__name__}:chain_links"),
    Hook(f"{_SPECULATIVE}.eagle_utils:verify_tree_greedy_func", wrapper=f"{__name__}:best_path"),
    Hook(f"{_SPECULATIVE}.ngram_worker:move_accept_tokens_to_target_kvcache", wrapper=f"{__name__}:keep_path"),
)


def import_without_kernels(module: str, *names: str) -> None:
    """For a module that imports compiled kernels for trees. The rest of SGLang must still find their package absent."""
    absent: Any = SimpleNamespace(**dict.fromkeys(names))
    missing = [name for name in ("sgl_kernel", "sgl_kernel.speculative") if name not in sys.modules]
    sys.modules.update(dict.fromkeys(missing, absent))
    try:
        importlib.import_module(module)
    finally:
        for name in missing:
            del sys.modules[name]


def tree_hooks() -> tuple[Hook, ...]:
    import_without_kernels("sglang.kernels.ops.speculative.reconstruct_tree", "reconstruct_indices_from_tree_mask")
    return _HOOKS


def links(original: Callable[..., None], mask: Tensor, lengths: Tensor, *rest: Any) -> None:
    """From each node's ancestors: its position, its index, its first child and its next sibling."""
    positions, index, first_child, next_sibling, requests, size = rest
    nodes = np.arange(size)
    later = nodes > nodes[:, None]
    ancestors = mask.numpy().reshape(requests, size, size) & later.T
    parents = np.where(ancestors, nodes, -1).max(axis=2)
    siblings = (parents[..., None] == parents[:, None]) & later & (parents[..., None] >= 0)
    positions.numpy()[:] = (ancestors.sum(axis=2) + lengths.numpy()[:, None]).ravel()
    index.numpy()[:] = np.arange(requests * size).reshape(requests, size)
    for link, related in ((first_child, ancestors.swapaxes(1, 2)), (next_sibling, siblings)):
        link.numpy()[:] = np.where(related.any(axis=2), related.argmax(axis=2), -1)


def chain_links(original: Callable[..., None], parents: Tensor, order: Tensor, lengths: Tensor, *rest: Any) -> None:
    """The same for EAGLE. The attention of a chain reads no mask."""
    _, positions, index, first_child, _, branches, *_ = rest
    if branches > 1:
        raise ValueError("DSPARK_CPU runs EAGLE only with --speculative-eagle-topk 1.")
    _link_chains(lengths, positions, index, first_child)


@kernel
def _link_chains(lengths: Tensor, positions: Tensor, index: Tensor, first_child: Tensor) -> None:
    nodes = np.arange(index.shape[1])
    positions.numpy()[:] = (lengths.numpy()[:, None] + nodes).ravel()
    index.numpy()[:], first_child.numpy()[:, :-1] = np.arange(index.numel()).reshape(index.shape), nodes[1:]


def best_path(original: Callable[..., Any], **given: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Walk down each tree for as long as a child holds the target's best token."""
    predicts, accepted, counts = (given[name] for name in ("predicts", "accept_index", "accept_token_num"))
    names = "candidates", "retrieve_index", "retrieve_next_token", "retrieve_next_sibling", "target_predict"
    for row, (tokens, index, child, sibling, best) in enumerate(zip(*(given[n].tolist() for n in names), strict=True)):
        path, node = [0], child[0]
        while node >= 0:
            if tokens[node] == best[path[-1]]:
                path.append(node)
                node = child[node]
            else:
                node = sibling[node]
        accepted.numpy()[row, : len(path)] = places = [index[node] for node in path]
        predicts.numpy()[places], counts.numpy()[row] = [best[node] for node in path], len(path) - 1
    return predicts, accepted, counts


def keep_path(original: Callable[..., None], batch: Any, accepted: Tensor, counts: Tensor, allocator: Any) -> None:
    """Move each accepted path's keys and values to the front of its window, where it mostly lies already."""
    wanted = torch.arange(accepted.numel()).view_as(accepted)
    if (moved := (accepted >= 0) & (accepted != wanted)).any():
        allocator.get_kvcache().move_kv_cache(batch.out_cache_loc[wanted[moved]], batch.out_cache_loc[accepted[moved]])
