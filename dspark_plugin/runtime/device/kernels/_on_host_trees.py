"""The twins of the kernels that build a tree of drafts, lay it out for the target, and walk it.

A tree is [2, 1 + nodes] of int64: each node's token, and then its parent. Node 0 is the anchor, and is its own parent.
"""

import heapq
import math
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import expit, logsumexp
from torch import Tensor

from dspark_plugin.runtime.device.kernels._sizes import BEAM, CHILDREN, LOGIT_LIMIT, VOCAB_PARTS
from dspark_plugin.runtime.planning import KIND
from dspark_plugin.scheduler.confidence import ACCEPTED, MOST_NODES, Origin

_SUREST = float(expit(LOGIT_LIMIT))


def best_of_parts(logits: Tensor, values: Tensor, columns: Tensor) -> None:
    """For each part of each row of `logits`: its highest, their columns, and last the log of its sum of exponentials.

    `values` and `columns` are [rows, VOCAB_PARTS, CHILDREN + 1]. A logit that is not finite counts as minus infinity.
    """
    part_size = max(1 << (-(-logits.shape[1] // VOCAB_PARTS) - 1).bit_length(), CHILDREN + 1)
    finite = logits.float().nan_to_num(-math.inf, -math.inf, -math.inf)
    padded = torch.nn.functional.pad(finite, (0, VOCAB_PARTS * part_size - logits.shape[1]), value=-math.inf)
    parts = padded.view(len(logits), VOCAB_PARTS, part_size)
    best = parts.topk(CHILDREN)
    values[..., :CHILDREN], values[..., CHILDREN] = best.values, parts.logsumexp(2)
    columns[..., :CHILDREN] = (best.indices + part_size * torch.arange(VOCAB_PARTS)[:, None]) * best.values.isfinite()


def grow_beam(
    values: Tensor,
    columns: Tensor,
    token_ids: Tensor | None,
    slot: int,
    children: Tensor,
    probs: Tensor,
    next_rows: Tensor,
    path_probs: Tensor,
    tokens: Tensor,
    sources: Tensor,
) -> None:
    """After `best_of_parts` for one slot, with `BEAM` rows for each request: keep their children, and choose the next.

    `children`, `probs` and `next_rows` are [requests, block, BEAM, CHILDREN + 1]. The last has each child's row in the
    next slot, or -1. For each of those rows, the other three get its path's chance, its token and its parent's row.
    """
    rows = len(values)
    own_values, own_columns = (each.numpy()[..., :CHILDREN].reshape(rows, -1) for each in (values, columns))
    order = np.argsort(-own_values, axis=1, kind="stable")[:, :CHILDREN]
    best, best_columns = (np.take_along_axis(each, order, axis=1) for each in (own_values, own_columns))
    total = logsumexp(values.numpy()[..., CHILDREN], axis=1, keepdims=True)
    own_probs = np.exp(best - np.where(np.isfinite(total), total, 0)).reshape(-1, BEAM, CHILDREN)
    own_tokens = (best_columns if token_ids is None else token_ids.numpy()[best_columns]).reshape(own_probs.shape)
    requests = np.arange(len(own_probs))[:, None]
    so_far = path_probs.numpy()[:rows].reshape(-1, BEAM) if slot else (np.arange(BEAM) == 0)[None]
    of_paths = (so_far[..., None] * own_probs).reshape(len(requests), -1)
    kept = np.argsort(-of_paths, axis=1, kind="stable")[:, :BEAM]
    own_next_rows = np.full(of_paths.shape, -1)
    own_next_rows[requests, kept] = np.arange(BEAM)
    for table, own in ((children, own_tokens), (probs, own_probs), (next_rows, own_next_rows)):
        table.numpy()[: len(requests), slot, :, :CHILDREN] = own.reshape(own_probs.shape)
    path_probs.numpy()[:rows] = of_paths[requests, kept].ravel()
    tokens.numpy()[:rows] = own_tokens.reshape(len(requests), -1)[requests, kept].ravel()
    sources.numpy()[:rows] = (BEAM * requests + kept // CHILDREN).ravel()


class _Node(NamedTuple):
    token: int
    depth: int
    survival: float
    beam_row: int
    """Its row in the drafter's next slot, or -1 if the drafter was not asked what follows it."""
    is_on_chain: bool
    copy: tuple[int, int]
    """The copy that goes on from it: the number of drafts that it was found after, or -1, and its next slot."""


def choose_trees(
    anchors: Tensor,
    chains: Tensor,
    children: Tensor,
    probs: Tensor,
    next_rows: Tensor,
    has_copies: bool,
    matched: Tensor,
    proposals: Tensor,
    stop_tokens: Tensor,
    rows: Tensor,
    vocab_size: int,
    weights: Tensor,
    request_inputs: Tensor,
    trees: Tensor,
    notes: Tensor,
) -> None:
    """Fill each request's tree with the nodes that are likeliest to be reached, from the beam and from copies.

    `chains` are the drafter's own blocks, and `matched` and `proposals` have the copy after each number of those
    drafts. Nodes are taken best first, so each comes after its parent. The `notes` cover the largest tree.
    """
    block_size, slots = children.shape[1], proposals.shape[2]
    tables = children.numpy(), probs.numpy(), next_rows.numpy()
    for request, row in enumerate(rows.tolist()):
        chain, stops = chains[request].tolist(), stop_tokens[row].tolist()
        matches, copies = (
            (matched[:, request] * has_copies).tolist(),
            proposals[:, request].clamp(0, vocab_size - 1).tolist(),
        )
        own_weights = weights[int(request_inputs[request, KIND])].tolist()
        node, frontier = _Node(int(anchors[request]), 0, 1.0, 0, True, (-1, 0)), []  # type: ignore[var-annotated]
        noted, tree = np.zeros(notes.shape[1:], np.float32), np.zeros((2, 1 + MOST_NODES), np.int64)
        tree[0, 0], noted[1:, 0] = node.token, Origin.NONE
        for parent in range(MOST_NODES):
            found_after, copy_slot = node.copy
            match = matches[found_after] + copy_slot if found_after >= 0 else 0
            if node.is_on_chain and matches[node.depth] > match:
                found_after, copy_slot, match = node.depth, 0, matches[node.depth]
            copied = copies[found_after][copy_slot] if match and node.depth < slots else -1
            drafts = []
            if node.beam_row >= 0 and node.depth < block_size:
                own = (table[request, node.depth, node.beam_row, :CHILDREN].tolist() for table in tables)
                drafts = [each for each in zip(*own, strict=True) if each[1] > 0]
            for place, token, origin, prob, beam_row in _children(drafts, copied) * (
                not parent or node.token not in stops
            ):
                features = _logit(prob) * (origin != Origin.COPY), math.log(max(match, 1) / 2) * (copied >= 0), 1
                survival = node.survival * expit(sum(map(math.prod, zip(features, own_weights[origin], strict=True))))
                is_on_chain = node.is_on_chain and node.depth < len(chain) and token == chain[node.depth]
                copy = (found_after, copy_slot + 1) if token == copied else (-1, 0)
                child = _Node(token, node.depth + 1, survival, beam_row, is_on_chain, copy)
                heapq.heappush(
                    frontier, (-survival, parent, place, child, (origin, *features[:2], parent, survival, 0))
                )
            if not frontier:
                break
            _, tree[1, parent + 1], _, node, noted[parent + 1] = heapq.heappop(frontier)
            tree[0, parent + 1] = node.token
        trees.numpy()[:, request], notes.numpy()[request] = tree[:, : trees.shape[2]], noted


def _children(drafts: list[tuple[int, float, int]], copied: int) -> list[tuple[int, int, Origin, float, int]]:
    """Each child's place, token and origin, the drafter's belief, and its row in the beam. `copied` is -1 for none."""
    beside = Origin.DRAFT if copied < 0 else Origin.DRAFT_BESIDE_COPY
    found = [
        (place, token, Origin.BOTH if token == copied else beside, prob, beam_row)
        for place, (token, prob, beam_row) in enumerate(drafts)
    ]
    if copied >= 0 and all(token != copied for token, _, _ in drafts):
        origin, prob = (Origin.COPY_BESIDE_DRAFTS, drafts[0][1]) if drafts else (Origin.COPY, 0.5)
        found.append((CHILDREN, copied, origin, prob, -1))
    return found


def _logit(prob: float) -> float:
    prob = min(max(prob, 1 - _SUREST), _SUREST)
    return math.log(prob / (1 - prob))


def lay_out_trees(trees: Tensor, cached_lengths: Tensor, positions: Tensor, links: Tensor, mask: Tensor) -> None:
    """From [2, requests, width] `trees`: each node's position, its first child and next sibling, and what it sees.

    The flat `mask` holds, for each request in turn, a row for each node over the cached tokens and then the nodes.
    """
    width, start, nodes = trees.shape[2], 0, np.arange(trees.shape[2])
    is_later = nodes > nodes[:, None]
    for request, (parents, cached) in enumerate(zip(trees.numpy()[1], cached_lengths.tolist(), strict=True)):
        sees = np.eye(width, dtype=bool)
        for node in range(1, width):
            sees[node] |= sees[parents[node]]
        positions.numpy()[request] = cached + sees.sum(axis=1) - 1
        is_child, is_sibling = parents == nodes[:, None], (parents == parents[:, None]) & (nodes[:, None] > 0)
        for link, related in zip(links.numpy(), (is_child & is_later, is_sibling & is_later), strict=True):
            link[request] = np.where(related.any(axis=1), related.argmax(axis=1), -1)
        own = mask.numpy()[start : (start := start + width * (cached + width))].reshape(width, -1)
        own[:, :cached], own[:, cached:] = True, sees


def walk_trees(
    trees: Tensor,
    drawn: Tensor,
    chains: Tensor,
    cached_lengths: Tensor,
    cache_slots: Tensor,
    paths: Tensor,
    path_slots: Tensor,
    tokens: Tensor,
    counts: Tensor,
    ends: Tensor,
    notes: Tensor,
) -> None:
    """Follow each tree from its anchor, for as long as a child holds the token that was `drawn` at its parent.

    `paths`, `path_slots` and `tokens` get, for each step of the path, the node's row in the batch, its cache slot and
    its drawn token. Past the path they get each node's own. `counts` get the drafts that were accepted, that plus one,
    and 0. `ends` get the last token and the new length. The `notes` get the path, and the right slots of the chain.
    """
    width = trees.shape[2]
    for request, (own_tokens, parents) in enumerate(zip(*trees.tolist(), strict=True)):
        draws, path = drawn[request * width : (request + 1) * width].tolist(), [0]
        for node in range(1, width):
            if parents[node] == path[-1] and own_tokens[node] == draws[path[-1]]:
                path.append(node)
        order = np.array([*path, *range(len(path), width)])
        paths.numpy()[request], tokens.numpy()[request] = request * width + order, np.take(draws, order)
        path_slots.numpy()[request] = cache_slots.numpy()[request * width + order]
        counts.numpy()[:, request] = len(path) - 1, len(path), 0
        ends.numpy()[:, request] = draws[path[-1]], int(cached_lengths[request]) + len(path)
        compared = min(len(path), chains.shape[1])
        notes.numpy()[request, path, ACCEPTED] = 1
        is_right = chains.numpy()[request, :compared] == tokens.numpy()[request, :compared]
        notes.numpy()[request, 0, ACCEPTED] = is_right.cumprod().sum()
