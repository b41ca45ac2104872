"""The kernels for trees, in Triton. Their twins in `_on_host_trees.py` say what each does."""

# mypy: disable-error-code="no-untyped-def"
import math

import triton
import triton.language as tl
from torch import Tensor

from dspark_plugin.runtime import planning
from dspark_plugin.runtime.device.kernels import _sizes
from dspark_plugin.runtime.device.kernels._triton import _compiled_once
from dspark_plugin.scheduler import confidence
from dspark_plugin.scheduler.confidence import Origin

_BEAM, _CHILDREN, _PLACES = map(tl.constexpr, (_sizes.BEAM, _sizes.CHILDREN, _sizes.CHILDREN + 1))
_PARTS, _STOP_TOKENS, _KIND = map(tl.constexpr, (_sizes.VOCAB_PARTS, _sizes.STOP_TOKENS, planning.KIND))
_LEAST_PROB = tl.constexpr(1 / (1 + math.exp(_sizes.LOGIT_LIMIT)))
_LOGIT_LIMIT = tl.constexpr(_sizes.LOGIT_LIMIT)
_MOST_WIDTH, _NODE_NOTES = tl.constexpr(confidence.MOST_NODES + 1), tl.constexpr(confidence.NODE_NOTES)
_ORIGIN, _PARENT, _SURVIVAL = map(tl.constexpr, (confidence.ORIGIN, confidence.PARENT, confidence.SURVIVAL))
_DRAFT_LOGIT, _COPY_LOGIT = tl.constexpr(confidence.DRAFT_LOGIT), tl.constexpr(confidence.COPY_LOGIT)
_ACCEPTED = tl.constexpr(confidence.ACCEPTED)
_NONE, _DRAFT, _DRAFT_BESIDE_COPY, _BOTH, _COPY_BESIDE_DRAFTS, _COPY = (tl.constexpr(each.value) for each in Origin)
_MASK_BLOCK, _MASK_PROGRAMS = 1024, 8


@triton.jit
def _only(values, is_wanted):
    """The one value at which `is_wanted` holds, or 0."""
    return tl.sum(tl.where(is_wanted, values, 0))


@triton.jit
def _log_sum_exp(values, axis: tl.constexpr):
    highest = tl.max(values, axis)
    shift = tl.where(highest > float("-inf"), highest, 0.0)
    return shift + tl.log(tl.sum(tl.exp(values - tl.expand_dims(shift, axis)), axis))


@_compiled_once
def _best_of_parts(logits, logits_stride, vocab_size, values, columns, PART_SIZE: tl.constexpr):
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    column, out = part * PART_SIZE + tl.arange(0, PART_SIZE), (row * _PARTS + part) * _PLACES
    own = tl.load(logits + row * logits_stride + column, mask=column < vocab_size, other=float("-inf")).to(tl.float32)
    own = tl.where(own < float("inf"), own, float("-inf"))
    tl.store(values + out + _CHILDREN, _log_sum_exp(own, 0))
    for place in tl.static_range(_CHILDREN):
        best = tl.max(own)
        best_column = tl.min(tl.where(own == best, column, _PARTS * PART_SIZE))
        tl.store(values + out + place, best)
        tl.store(columns + out + place, tl.where(best > float("-inf"), best_column, 0))
        own = tl.where(column == best_column, float("-inf"), own)


def best_of_parts(logits: Tensor, values: Tensor, columns: Tensor) -> None:
    part_size = max(triton.next_power_of_2(triton.cdiv(logits.shape[1], _sizes.VOCAB_PARTS)), _sizes.CHILDREN + 1)
    _best_of_parts[len(logits), _sizes.VOCAB_PARTS](
        logits, logits.stride(0), logits.shape[1], values, columns, part_size
    )


@_compiled_once
def _grow_beam(
    values,
    columns,
    token_ids,
    slot,
    block_size,
    children,
    probs,
    next_rows,
    path_probs,
    tokens,
    sources,
    HAS_IDS: tl.constexpr,
):
    request, beam_row, place = tl.program_id(0), tl.arange(0, _BEAM), tl.arange(0, _PLACES)[None, :]
    rows, entry = request * _BEAM + beam_row, tl.arange(0, _PARTS * _PLACES)[None, :]
    entries = rows[:, None] * (_PARTS * _PLACES) + entry
    own, is_total = tl.load(values + entries), entry % _PLACES == _CHILDREN
    total = _log_sum_exp(tl.where(is_total, own, float("-inf")), 1)
    total = tl.where(total > float("-inf"), total, 0.0)
    own = tl.where(is_total, float("-inf"), own)
    own_probs, own_columns = tl.zeros([_BEAM, _PLACES], tl.float32), tl.zeros([_BEAM, _PLACES], tl.int32)
    for rank in tl.static_range(_CHILDREN):
        best = tl.max(own, 1)
        best_entry = tl.min(tl.where(own == best[:, None], entry, _PARTS * _PLACES), 1)
        column = tl.load(columns + rows * (_PARTS * _PLACES) + best_entry, mask=best > float("-inf"), other=0)
        own_probs = tl.where(place == rank, tl.exp(best - total)[:, None], own_probs)
        own_columns = tl.where(place == rank, column[:, None], own_columns)
        own = tl.where(entry == best_entry[:, None], float("-inf"), own)
    own_tokens = tl.load(token_ids + own_columns).to(tl.int32) if HAS_IDS else own_columns

    so_far = tl.where(slot > 0, tl.load(path_probs + rows), (beam_row == 0).to(tl.float32))
    of_paths, child = (
        tl.where(place < _CHILDREN, so_far[:, None] * own_probs, -1.0),
        beam_row[:, None] * _PLACES + place,
    )
    own_next_rows = tl.full([_BEAM, _PLACES], -1, tl.int32)
    tl.debug_barrier()  # the paths' chances are written over
    for next_row in tl.static_range(_BEAM):
        best_path = tl.max(of_paths)
        best_child = tl.min(tl.where(of_paths == best_path, child, _BEAM * _PLACES))
        tl.store(path_probs + request * _BEAM + next_row, best_path)
        tl.store(tokens + request * _BEAM + next_row, _only(own_tokens, child == best_child))
        tl.store(sources + request * _BEAM + next_row, request * _BEAM + best_child // _PLACES)
        own_next_rows = tl.where(child == best_child, next_row, own_next_rows)
        of_paths = tl.where(child == best_child, -1.0, of_paths)
    out, is_child = (request * block_size + slot) * (_BEAM * _PLACES) + child, child % _PLACES < _CHILDREN
    tl.store(children + out, own_tokens, mask=is_child)
    tl.store(probs + out, own_probs, mask=is_child)
    tl.store(next_rows + out, own_next_rows, mask=is_child)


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
    _grow_beam[(len(values) // _sizes.BEAM,)](
        *(values, columns, tokens if token_ids is None else token_ids, slot, children.shape[1]),
        *(children, probs, next_rows, path_probs, tokens, sources, token_ids is not None),
    )


@_compiled_once
def _choose_trees(
    anchors,
    anchors_stride,
    chains,
    chains_stride,
    children,
    probs,
    next_rows,
    block_size,
    has_copies,
    matched,
    proposals,
    all_rows,
    slots,
    stop_tokens,
    rows,
    vocab_size,
    weights,
    weights_stride,
    request_inputs,
    inputs_stride,
    trees,
    parents_offset,
    width,
    all_notes,
):
    request, place, nodes = tl.program_id(0), tl.arange(0, _PLACES), tl.arange(0, _MOST_WIDTH)
    stops = tl.load(stop_tokens + tl.load(rows + request) * _STOP_TOKENS + tl.arange(0, _STOP_TOKENS))
    own_weights = weights + tl.load(request_inputs + request * inputs_stride + _KIND).to(tl.int32) * weights_stride
    tree, notes = trees + request * width, all_notes + request * (_MOST_WIDTH * _NODE_NOTES)
    entry = nodes[:, None] * _PLACES + place[None, :]

    # The frontier has a row of children for each node that has been taken. A survival of -1 marks an empty place.
    survivals = tl.full([_MOST_WIDTH, _PLACES], -1.0, tl.float32)
    draft_logits = tl.zeros([_MOST_WIDTH, _PLACES], tl.float32)
    tokens = tl.zeros([_MOST_WIDTH, _PLACES], tl.int32)
    origins, beam_rows = tokens, tokens
    # By node, what its children inherit. A chain's token is -1 for a node that is not on the chain.
    copy_logits = tl.zeros([_MOST_WIDTH], tl.float32)
    depths = tl.zeros([_MOST_WIDTH], tl.int32)
    chain_tokens, copies_found_after, copy_slots = depths, depths, depths

    token = tl.load(anchors + request * anchors_stride).to(tl.int32)
    depth, beam_row, copy_slot = tl.zeros([], tl.int32), tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    survival, found_after, is_on_chain = tl.full([], 1.0, tl.float32), depth - 1, depth == 0
    goes_on = is_on_chain
    tl.store(tree, token)
    tl.store(tree + parents_offset, 0)
    tl.store(notes + place, 0.0, mask=place < _NODE_NOTES)
    for parent in range(_MOST_WIDTH - 1):
        match = tl.load(matched + found_after * all_rows + request, mask=found_after >= 0, other=0) + copy_slot
        own_match = tl.load(matched + depth * all_rows + request, mask=is_on_chain, other=0) * has_copies
        is_new = own_match > match
        found_after, copy_slot = tl.where(is_new, depth, found_after), tl.where(is_new, 0, copy_slot)
        match = tl.maximum(match, own_match)
        has_copy = (match > 0) & (depth < slots)
        copied = tl.load(proposals + (found_after * all_rows + request) * slots + copy_slot, mask=has_copy, other=0)
        copied = tl.where(has_copy, tl.minimum(tl.maximum(copied, 0), vocab_size - 1), -1)
        copy_logit = tl.where(has_copy, tl.log(tl.maximum(match, 1).to(tl.float32) / 2), 0.0)

        is_asked = (beam_row >= 0) & (depth < block_size) & (place < _CHILDREN)
        in_beam = ((request * block_size + depth) * _BEAM + beam_row) * _PLACES + place
        own_probs = tl.load(probs + in_beam, mask=is_asked, other=0.0)
        is_draft, is_last = own_probs > 0, place == _CHILDREN
        own_tokens = tl.where(is_last, copied, tl.load(children + in_beam, mask=is_draft, other=-2))
        has_drafts = tl.max(is_draft.to(tl.int32)) > 0
        is_drafted_too = tl.max((is_draft & (own_tokens == copied)).to(tl.int32))
        own_origins = tl.where(own_tokens == copied, _BOTH, tl.where(has_copy, _DRAFT_BESIDE_COPY, _DRAFT))
        own_origins = tl.where(is_last, tl.where(has_drafts, _COPY_BESIDE_DRAFTS, _COPY), own_origins)
        beliefs = tl.where(is_last, tl.where(has_drafts, tl.max(own_probs), 0.5), own_probs)
        own_logits = tl.log(tl.maximum(beliefs, _LEAST_PROB) / tl.maximum(1 - beliefs, _LEAST_PROB))
        own_logits = tl.minimum(tl.maximum(own_logits, -_LOGIT_LIMIT), _LOGIT_LIMIT)
        own = own_weights + 3 * own_origins
        chances = tl.sigmoid(own_logits * tl.load(own) + copy_logit * tl.load(own + 1) + tl.load(own + 2))
        is_child = goes_on & (is_draft | (is_last & has_copy & (is_drafted_too == 0)))

        is_parent = nodes == parent
        survivals = tl.where(is_parent[:, None], tl.where(is_child, survival * chances, -1.0)[None, :], survivals)
        draft_logits = tl.where(is_parent[:, None], own_logits[None, :], draft_logits)
        tokens = tl.where(is_parent[:, None], own_tokens[None, :], tokens)
        origins = tl.where(is_parent[:, None], own_origins[None, :], origins)
        own_rows = tl.load(next_rows + in_beam, mask=is_draft, other=-1)
        beam_rows = tl.where(is_parent[:, None], own_rows[None, :], beam_rows)
        chain_token = tl.load(
            chains + request * chains_stride + depth, mask=is_on_chain & (depth < block_size), other=-1
        )
        chain_tokens = tl.where(is_parent, chain_token.to(tl.int32), chain_tokens)
        copy_logits, depths = tl.where(is_parent, copy_logit, copy_logits), tl.where(is_parent, depth, depths)
        copies_found_after = tl.where(is_parent, found_after, copies_found_after)
        copy_slots = tl.where(is_parent, copy_slot, copy_slots)

        survival = tl.max(survivals)
        best = tl.min(tl.where((survivals >= 0) & (survivals == survival), entry, _MOST_WIDTH * _PLACES))
        is_found, is_best, is_its_parent = best < _MOST_WIDTH * _PLACES, entry == best, nodes == best // _PLACES
        survivals = tl.where(is_best, -1.0, survivals)
        token, origin = _only(tokens, is_best), tl.where(is_found, _only(origins, is_best), _NONE)
        its_parent, depth = _only(nodes, is_its_parent), _only(depths, is_its_parent) + 1
        beam_row, is_on_chain = _only(beam_rows, is_best), is_found & (token == _only(chain_tokens, is_its_parent))
        found_after = tl.where(origin >= _BOTH, _only(copies_found_after, is_its_parent), -1)
        copy_slot = tl.where(origin >= _BOTH, _only(copy_slots, is_its_parent) + 1, 0)
        goes_on = is_found & (tl.max((stops == token).to(tl.int32)) == 0)

        tl.store(tree + parent + 1, token, mask=parent + 1 < width)
        tl.store(tree + parents_offset + parent + 1, its_parent, mask=parent + 1 < width)
        own_notes = notes + (parent + 1) * _NODE_NOTES
        tl.store(own_notes + _ORIGIN, origin.to(tl.float32))
        tl.store(own_notes + _DRAFT_LOGIT, _only(draft_logits, is_best))
        tl.store(own_notes + _COPY_LOGIT, _only(copy_logits, is_its_parent))
        tl.store(own_notes + _PARENT, its_parent.to(tl.float32))
        tl.store(own_notes + _SURVIVAL, tl.maximum(survival, 0.0))
        tl.store(own_notes + _ACCEPTED, 0.0)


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
    _choose_trees[(len(rows),)](
        *(anchors, anchors.stride(0), chains, chains.stride(0), children, probs, next_rows, children.shape[1]),
        *(int(has_copies), matched, proposals, matched.shape[1], proposals.shape[2], stop_tokens, rows, vocab_size),
        *(weights, weights.stride(0), request_inputs, request_inputs.stride(0)),
        *(trees, trees.stride(0), trees.shape[2], notes),
        num_warps=1,
    )


@_compiled_once
def _lay_out_trees(
    all_parents,
    cached_lengths,
    positions,
    links,
    siblings_offset,
    mask,
    WIDTH: tl.constexpr,
    MOST_REQUESTS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    request, node, part = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    nodes, requests = tl.arange(0, WIDTH), tl.arange(0, MOST_REQUESTS)
    cached = tl.load(cached_lengths + request).to(tl.int64)
    before = tl.sum(tl.load(cached_lengths + requests, mask=requests < request, other=0).to(tl.int64))
    own_mask = mask + WIDTH * (before + WIDTH * request) + node * (cached + WIDTH)
    start = part.to(tl.int64) * BLOCK
    while start < cached:
        columns = start + tl.arange(0, BLOCK)
        tl.store(own_mask + columns, columns >= 0, mask=columns < cached)
        start += tl.num_programs(2) * BLOCK
    if part == 0:
        parents, sees, ancestor = tl.load(all_parents + request * WIDTH + nodes), nodes == 0, node
        while ancestor > 0:
            sees = sees | (nodes == ancestor)
            ancestor = _only(parents, nodes == ancestor).to(tl.int32)
        tl.store(own_mask + cached + nodes, sees)
        tl.store(positions + request * WIDTH + node, cached + tl.sum(sees.to(tl.int32)) - 1)
        child = tl.min(tl.where((parents == node) & (nodes > node), nodes, WIDTH))
        sibling = tl.min(
            tl.where((parents == _only(parents, nodes == node)) & (nodes > node) & (node > 0), nodes, WIDTH)
        )
        tl.store(links + request * WIDTH + node, tl.where(child < WIDTH, child, -1))
        tl.store(links + siblings_offset + request * WIDTH + node, tl.where(sibling < WIDTH, sibling, -1))


def lay_out_trees(trees: Tensor, cached_lengths: Tensor, positions: Tensor, links: Tensor, mask: Tensor) -> None:
    _, requests, width = trees.shape
    _lay_out_trees[requests, width, _MASK_PROGRAMS](
        trees[1], cached_lengths, positions, links, links.stride(0), mask, width, _sizes.MOST_TREES, _MASK_BLOCK
    )


@_compiled_once
def _walk_trees(
    trees,
    parents_offset,
    drawn,
    chains,
    chains_stride,
    chain_slots,
    cached_lengths,
    cache_slots,
    paths,
    path_slots,
    tokens_out,
    counts,
    ends,
    all_notes,
    WIDTH: tl.constexpr,
):
    request, requests, nodes = tl.program_id(0), tl.num_programs(0), tl.arange(0, WIDTH)
    own = request * WIDTH + nodes
    tokens, parents = tl.load(trees + own), tl.load(trees + parents_offset + own)
    was_drawn = (nodes > 0) & (tokens == tl.load(drawn + request * WIDTH + parents))
    path, is_on_path, length = nodes, nodes == 0, tl.full([], 1, tl.int32)
    node = tl.min(tl.where(was_drawn & (parents == 0), nodes, WIDTH))
    while node < WIDTH:
        path, is_on_path = tl.where(nodes == length, node, path), is_on_path | (nodes == node)
        length += 1
        node = tl.min(tl.where(was_drawn & (parents == node), nodes, WIDTH))
    emitted = tl.load(drawn + request * WIDTH + path)
    tl.store(paths + own, request * WIDTH + path)
    tl.store(path_slots + own, tl.load(cache_slots + request * WIDTH + path))
    tl.store(tokens_out + own, emitted)
    tl.store(counts + request, length - 1)
    tl.store(counts + requests + request, length)
    tl.store(counts + 2 * requests + request, 0)
    tl.store(ends + request, _only(emitted, nodes == length - 1))
    tl.store(ends + requests + request, tl.load(cached_lengths + request) + length)
    chain = tl.load(chains + request * chains_stride + nodes, mask=(nodes < length) & (nodes < chain_slots), other=-1)
    right_slots = tl.min(tl.where(chain == emitted, WIDTH, nodes))
    accepted = tl.where(nodes == 0, right_slots, 1).to(tl.float32)
    tl.store(all_notes + (request * _MOST_WIDTH + nodes) * _NODE_NOTES + _ACCEPTED, accepted, mask=is_on_path)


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
    _walk_trees[(trees.shape[1],)](
        *(trees, trees.stride(0), drawn, chains, chains.stride(0), chains.shape[1], cached_lengths, cache_slots),
        *(paths, path_slots, tokens, counts, ends, notes, trees.shape[2]),
        num_warps=1,
    )
