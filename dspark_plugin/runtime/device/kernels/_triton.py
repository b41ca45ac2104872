"""The kernels in Triton. Their twins in `_on_host.py` say what each does.

No argument is specialised on its value or its alignment, so each kernel is compiled once, by the check at start.
"""

# mypy: disable-error-code="no-untyped-def"
import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from dspark_plugin.runtime import planning
from dspark_plugin.runtime.device.kernels import _sizes
from dspark_plugin.scheduler import confidence

_LONGEST_MATCH = tl.constexpr(_sizes.LONGEST_MATCH)
_REMEMBERED_MATCH = tl.constexpr(_sizes.REMEMBERED_MATCH)
_PAGE_TOKENS = tl.constexpr(_sizes.PAGE_TOKENS)
_POSITION_BITS = tl.constexpr(_sizes.POSITION_BITS)
_STOP_TOKENS = tl.constexpr(_sizes.STOP_TOKENS)
_CONFIDENCE_EPS = tl.constexpr(_sizes.CONFIDENCE_EPS)
_DRAFTER = tl.constexpr(confidence.DRAFTER)
_KIND, _DRAFTED, _FIRST_SHIFT = map(tl.constexpr, (planning.KIND, planning.DRAFTED, planning.FIRST_SHIFT))
_NOTES_PER_LOOKUP = tl.constexpr(planning.NoteColumns.PER_LOOKUP)
_COLUMNS = planning.NoteColumns(0, 0)
_CHOSEN, _FIRST_DRAFT, _DRAWN_SLOTS = map(tl.constexpr, (_COLUMNS.chosen, _COLUMNS.first_draft, _COLUMNS.drawn_slots))
_CHOSEN_MATCH, _CHOSEN_LENGTH = map(tl.constexpr, (_COLUMNS.chosen_match, _COLUMNS.chosen_length))
_FIRST_LOOKUP = tl.constexpr(_COLUMNS.first_lookup)
_MOST_PAGES = 64
_MOST_TOKENS_IN_A_ROUND = 128
_VOCAB_BLOCK = 8192


def _compiled_once(kernel: Callable[..., None]) -> Any:
    parameters = inspect.signature(kernel).parameters.values()
    return triton.jit(kernel, do_not_specialize=[each.name for each in parameters if each.annotation is each.empty])


@triton.jit
def _text_of(history, history_stride, rows, lengths, request, BY_ROW: tl.constexpr, MISSING: tl.constexpr):
    """The request's row, a pointer to its text, and the position of its last token."""
    row = tl.load(rows + request).to(tl.int64)
    length = tl.load(lengths + row) if BY_ROW else tl.load(lengths + request)
    return row, history + row * history_stride, tl.maximum(length.to(tl.int64) + MISSING, 1) - 1


@_compiled_once
def _search_pages(
    history,
    history_stride,
    rows,
    lengths,
    drafts,
    drafts_stride,
    draft_count,
    cursors,
    best,
    best_stride,
    BY_ROW: tl.constexpr,
    MISSING: tl.constexpr,
    BLOCK: tl.constexpr,
):
    request, page, pages = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    row, text, last = _text_of(history, history_stride, rows, lengths, request, BY_ROW, MISSING)
    distance = tl.load(cursors + 2 * row).to(tl.int64)
    searches = tl.abs(tl.load(cursors + 2 * row + 1).to(tl.int64))
    held_end = last - distance

    back = tl.arange(0, _LONGEST_MATCH)
    may_go_on = (distance > 0) & (held_end >= _LONGEST_MATCH - 1)
    at_cursor = tl.load(text + held_end - back, mask=may_go_on & (back >= 0), other=-1)
    at_end = tl.load(text + last - back, mask=may_go_on & (back >= 0), other=-2)
    goes_on = tl.sum((at_cursor == at_end).to(tl.int32)) == _LONGEST_MATCH

    all_pages = tl.cdiv(last, _PAGE_TOKENS)
    in_turn = 1 + (searches * (pages - 2) + tl.maximum(page - 2, 0)) % tl.maximum(all_pages - 1, 1)
    top = last - _PAGE_TOKENS * tl.where((all_pages <= pages) | (page == 0), page, in_turn)
    top = tl.where((all_pages > pages) & (page == 1), held_end + _PAGE_TOKENS // 2, top)
    ends = top - 1 - tl.arange(0, _PAGE_TOKENS)

    # Only the first pass reads the whole page. Each later one reads just the positions that still match.
    is_searched = (ends >= 0) & (ends < last) & (goes_on == 0)
    still_matches = is_searched
    matched = tl.zeros([_PAGE_TOKENS], tl.int64)
    for behind in tl.static_range(_LONGEST_MATCH):
        still_matches = still_matches & (ends >= behind)
        wanted = tl.load(text + tl.maximum(last - behind, 0))
        still_matches = still_matches & (tl.load(text + ends - behind, mask=still_matches, other=0) == wanted)
        matched += still_matches.to(tl.int64)
    rank = tl.max(tl.where(matched > 0, (matched << _POSITION_BITS) + ends, 0))
    tl.store(best + request * pages + page, tl.where(goes_on, (_LONGEST_MATCH << _POSITION_BITS) + held_end, rank))

    # Each draft makes a match one token longer, or ends it. A new one may then begin among the drafts.
    for taken in tl.static_range(1, BLOCK + 1):
        if taken <= draft_count:
            draft = tl.load(drafts + request * drafts_stride + taken - 1)
            is_in_text = is_searched & (ends + taken <= last)
            agrees = is_in_text & (tl.load(text + ends + taken, mask=is_in_text, other=0) == draft)
            matched = tl.where(agrees, tl.minimum(matched + 1, _LONGEST_MATCH), 0)
            own_rank = tl.max(tl.where(agrees, (matched << _POSITION_BITS) + ends + taken, 0))
            tl.store(best + taken * best_stride + request * pages + page, own_rank)


def search_pages(
    history: Tensor,
    rows: Tensor,
    lengths: Tensor,
    by_row: bool,
    missing: int,
    drafts: Tensor,
    cursors: Tensor,
    best: Tensor,
    pages: int,
) -> None:
    _search_pages[len(rows), pages](
        *(history, history.stride(0), rows, lengths, drafts, drafts.stride(0), drafts.shape[1]),
        *(cursors, best, best.stride(0), by_row, missing, len(best) - 1),
    )


@_compiled_once
def _copy_best_match(
    history,
    history_stride,
    rows,
    lengths,
    drafts,
    drafts_stride,
    cursors,
    best,
    best_stride,
    pages,
    matched_out,
    all_rows,
    tokens_out,
    BY_ROW: tl.constexpr,
    MISSING: tl.constexpr,
    SLOTS: tl.constexpr,
    PADDED_SLOTS: tl.constexpr,
    MOST_PAGES: tl.constexpr,
):
    request, taken = tl.program_id(0), tl.program_id(1)
    row, text, last = _text_of(history, history_stride, rows, lengths, request, BY_ROW, MISSING)
    page = tl.arange(0, MOST_PAGES)
    rank = tl.max(tl.load(best + taken * best_stride + request * pages + page, mask=page < pages, other=0))
    matched = rank >> _POSITION_BITS
    end = rank - (matched << _POSITION_BITS)
    slot = tl.arange(0, PADDED_SLOTS)
    places, is_copied = end + 1 + slot % tl.maximum(last + taken - end, 1), (slot < SLOTS) & (matched > 0)
    of_text = tl.load(text + places, mask=is_copied & (places <= last), other=0)
    own_drafts = drafts + request * drafts_stride - last - 1
    of_drafts = tl.load(own_drafts + places, mask=is_copied & (places > last), other=0).to(tl.int32)
    proposal = taken * all_rows + request
    tl.store(tokens_out + proposal * SLOTS + slot, of_text + of_drafts, mask=slot < SLOTS)
    tl.store(matched_out + proposal, matched.to(tl.int32))
    searches = tl.load(cursors + 2 * row + 1)
    tl.debug_barrier()
    if taken == 0:
        tl.store(cursors + 2 * row + 1, searches + 1)
        if matched >= _REMEMBERED_MATCH:
            tl.store(cursors + 2 * row, (last - end).to(tl.int32))


def copy_best_match(
    history: Tensor,
    rows: Tensor,
    lengths: Tensor,
    by_row: bool,
    missing: int,
    drafts: Tensor,
    cursors: Tensor,
    best: Tensor,
    pages: int,
    matched: Tensor,
    tokens: Tensor,
) -> None:
    slots = tokens.shape[2]
    _copy_best_match[len(rows), 1 + drafts.shape[1]](
        *(history, history.stride(0), rows, lengths, drafts, drafts.stride(0), cursors, best, best.stride(0), pages),
        *(matched, matched.stride(0), tokens, by_row, missing, slots, triton.next_power_of_2(slots), _MOST_PAGES),
        num_warps=1,
    )


@triton.jit
def _calibrated(logits, source, kind, tables, inputs, slot, KINDS: tl.constexpr, SLOTS: tl.constexpr):
    table = tables + (source * KINDS + kind) * 2 * SLOTS
    scale = tl.load(table + slot, mask=(slot >= 0) & (slot < SLOTS), other=0.0)
    bias = tl.load(table + SLOTS + slot, mask=(slot >= 0) & (slot < SLOTS), other=0.0)
    confidences = tl.sigmoid(logits * scale + bias + tl.load(inputs + _FIRST_SHIFT + source))
    return tl.where(confidences == confidences, confidences, 0.0)


@triton.jit
def _lookup_logits(matched, slot):
    return tl.log(tl.maximum(matched + slot, 0).to(tl.float32) / 2)


@triton.jit
def _at(values, slot, wanted):
    return tl.sum(tl.where(slot == wanted, values, 0))


@triton.jit
def _worth(confidences, slot, slots, slot_price):
    survivals = tl.cumprod(confidences, 0)
    return tl.sum(tl.where(slot == 0, survivals, tl.where(slot < slots, tl.maximum(survivals - slot_price, 0.0), 0.0)))


@triton.jit
def _proposed(proposal, is_read, slot, stops, vocab_size, SLOTS: tl.constexpr):
    """A lookup's tokens at those slots of its proposal, and the first of them that holds a stop token."""
    is_read = is_read & (slot >= 0) & (slot < SLOTS)
    tokens = tl.minimum(tl.maximum(tl.load(proposal + slot, mask=is_read, other=0), 0), vocab_size - 1)
    is_stop = is_read & (tl.sum((tokens[:, None] == stops[None, :]).to(tl.int32), 1) > 0)
    return tokens, tl.min(tl.where(is_stop, slot, SLOTS))


@_compiled_once
def _choose_blocks(
    draft_tokens,
    draft_tokens_stride,
    draft_confidences,
    draft_confidences_stride,
    are_logits,
    has_drafts,
    drafter_slots,
    all_matched,
    proposals,
    all_rows,
    running_lookups,
    lookup_slots,
    stop_tokens,
    vocab_size,
    tables,
    request_inputs,
    slot_price,
    rows,
    tokens_out,
    tokens_stride,
    tokens_width,
    chances_out,
    chances_stride,
    chances_width,
    chances_by_row,
    all_notes,
    notes_stride,
    BLOCK: tl.constexpr,
    LOOKUPS: tl.constexpr,
    KINDS: tl.constexpr,
    SLOTS: tl.constexpr,
    PADDED_SLOTS: tl.constexpr,
):
    request, slot = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_SLOTS)
    row = tl.load(rows + request).to(tl.int64)
    inputs = request_inputs + request * (_FIRST_SHIFT + LOOKUPS + 1)
    notes = all_notes + row * notes_stride
    kind = tl.load(inputs + _KIND).to(tl.int32)
    # Triton's interpreter cannot broadcast the result of comparing two scalar floats, so integers are compared.
    drafted = tl.load(inputs + _DRAFTED).to(tl.int32) * has_drafts > 0

    is_drafted = drafted & (slot < drafter_slots)
    drafts = tl.load(draft_tokens + request * draft_tokens_stride + slot, mask=is_drafted, other=0).to(tl.int64)
    raw = tl.load(draft_confidences + request * draft_confidences_stride + slot, mask=is_drafted, other=0.0)
    # Both comparisons are false for NaN, which must reach the notes so that the watchdog sees it.
    clipped = tl.where(
        raw < _CONFIDENCE_EPS, _CONFIDENCE_EPS, tl.where(raw > 1 - _CONFIDENCE_EPS, 1 - _CONFIDENCE_EPS, raw)
    )
    logits = tl.where(is_drafted, tl.where(are_logits != 0, raw, tl.log(clipped / (1 - clipped))), 0.0)
    draft_chances = tl.where(is_drafted, _calibrated(logits, LOOKUPS, kind, tables, inputs, slot, KINDS, SLOTS), 0.0)
    tl.store(notes + slot, logits, mask=slot < BLOCK)
    tl.store(notes + BLOCK + _FIRST_DRAFT, _at(drafts, slot, 0).to(tl.float32))

    stops = tl.load(stop_tokens + row * _STOP_TOKENS + tl.arange(0, _STOP_TOKENS))
    for number in tl.static_range(LOOKUPS):
        runs, first = (running_lookups >> number) & 1 != 0, number * (BLOCK + 1) * all_rows + request
        own_matched = tl.where(runs, tl.load(all_matched + first), 0)
        own_tokens, own_length = _proposed(proposals + first * SLOTS, runs, slot, stops, vocab_size, SLOTS)
        own_notes = notes + BLOCK + _FIRST_LOOKUP + _NOTES_PER_LOOKUP * number
        tl.store(own_notes, own_matched.to(tl.float32))
        tl.store(own_notes + 1, _at(own_tokens, slot, 0).to(tl.float32))
        tl.store(own_notes + 2, tl.where(own_matched > 0, own_length, 0).to(tl.float32))

    drawn, chosen = tl.where(drafted, drafter_slots, 0), tl.full([], _DRAFTER, tl.int32)
    last_slot = drawn
    for taken in tl.static_range(BLOCK + 1):
        is_open = (chosen == _DRAFTER) & (taken <= last_slot) & (lookup_slots > 0)
        drafters_chance = _at(draft_chances, slot, taken)
        chance_throughout = drafters_chance + tl.zeros([PADDED_SLOTS], tl.float32)
        drafters_worth = _worth(chance_throughout, slot, drafter_slots - taken, slot_price)
        best_worth, as_rivals = tl.full([], -1.0, tl.float32), 1.0 if taken > 0 else 0.0
        for number in tl.static_range(LOOKUPS):
            fills = is_open & ((running_lookups >> number) & 1 != 0)
            own_matched = tl.load(all_matched + (number * (BLOCK + 1) + taken) * all_rows + request)
            own_logits = _lookup_logits(own_matched, slot)
            confidences = _calibrated(own_logits, number, kind, tables, inputs, slot, KINDS, SLOTS)
            worth = _worth(confidences, slot, lookup_slots - taken, slot_price)
            to_beat = drafters_worth * (1 - _at(confidences, slot, 0) * as_rivals)
            beats_drafter = (worth * (1 - drafters_chance * as_rivals) > to_beat) | (taken >= last_slot)
            wins = fills & beats_drafter & (worth > best_worth)
            best_worth = tl.where(wins, worth, best_worth)
            chosen, drawn = tl.where(wins, number, chosen), tl.where(wins, taken, drawn)

    is_joined, source = chosen != _DRAFTER, tl.maximum(chosen, 0)
    proposal, own_slot = (source * (BLOCK + 1) + drawn) * all_rows + request, slot - drawn
    matched = tl.where(is_joined, tl.load(all_matched + proposal), 0)
    _, length = _proposed(proposals + proposal * SLOTS, is_joined, slot, stops, vocab_size, SLOTS)
    length = tl.where(matched > 0, length, 0)
    proposed, _ = _proposed(proposals + proposal * SLOTS, is_joined, own_slot, stops, vocab_size, SLOTS)
    chances = _calibrated(_lookup_logits(matched, own_slot), source, kind, tables, inputs, own_slot, KINDS, SLOTS)
    tokens = tl.where(slot < drawn, drafts, tl.where(own_slot < length, proposed, 0).to(tl.int64))
    chances = tl.where(slot < drawn, draft_chances, tl.where(own_slot < length, chances, 0.0))
    tl.store(notes + BLOCK + _CHOSEN, chosen.to(tl.float32))
    tl.store(notes + BLOCK + _DRAWN_SLOTS, drawn.to(tl.float32))
    tl.store(notes + BLOCK + _CHOSEN_MATCH, matched.to(tl.float32))
    tl.store(notes + BLOCK + _CHOSEN_LENGTH, length.to(tl.float32))
    tl.debug_barrier()  # the tokens may be written over the drafter's own
    tl.store(tokens_out + request * tokens_stride + slot, tokens, mask=slot < tokens_width)
    own_chances = chances_out + tl.where(chances_by_row != 0, row, request) * chances_stride
    tl.store(own_chances + slot, chances, mask=slot < chances_width)


def choose_blocks(
    draft_tokens: Tensor,
    draft_confidences: Tensor,
    are_logits: bool,
    has_drafts: bool,
    matched: Tensor,
    proposals: Tensor,
    running_lookups: int,
    lookup_slots: int,
    stop_tokens: Tensor,
    vocab_size: int,
    scales_and_biases: Tensor,
    request_inputs: Tensor,
    slot_price: float,
    rows: Tensor,
    tokens: Tensor,
    chances: Tensor,
    chances_by_row: bool,
    notes: Tensor,
) -> None:
    sources, kinds, _, slots = scales_and_biases.shape
    block_size = planning.NoteColumns.of_width(notes.shape[1], sources - 1).chosen
    _choose_blocks[(len(rows),)](
        *(draft_tokens, draft_tokens.stride(0), draft_confidences, draft_confidences.stride(0)),
        *(int(are_logits), int(has_drafts), draft_tokens.shape[1]),
        *(matched, proposals, matched.shape[2], running_lookups, lookup_slots, stop_tokens, vocab_size),
        *(scales_and_biases, request_inputs, slot_price, rows),
        *(tokens, tokens.stride(0), tokens.shape[1]),
        *(chances, chances.stride(0), chances.shape[1], int(chances_by_row), notes, notes.stride(0)),
        *(block_size, sources - 1, kinds, slots, triton.next_power_of_2(slots)),
        num_warps=1,
    )


@_compiled_once
def _write_tokens(history, history_stride, rows, starts, offset, tokens, tokens_stride, count, MOST: tl.constexpr):
    request, slot = tl.program_id(0), tl.arange(0, MOST)
    own = history + tl.load(rows + request).to(tl.int64) * history_stride + tl.load(starts + request) + offset
    written = tl.load(tokens + request * tokens_stride + slot, mask=slot < count, other=0)
    tl.store(own + slot, written.to(tl.int32), mask=slot < count)


def write_tokens(history: Tensor, rows: Tensor, starts: Tensor, offset: int, tokens: Tensor) -> None:
    _write_tokens[(len(rows),)](
        history,
        history.stride(0),
        rows,
        starts,
        offset,
        tokens,
        tokens.stride(0),
        tokens.shape[1],
        _MOST_TOKENS_IN_A_ROUND,
    )


@_compiled_once
def _make_certain(
    logits,
    request_stride,
    slot_stride,
    vocab_size,
    tokens,
    tokens_stride,
    drawn_slots,
    drawn_stride,
    rows,
    VOCAB_BLOCK: tl.constexpr,
):
    request, slot = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    if slot >= tl.load(drawn_slots + tl.load(rows + request).to(tl.int64) * drawn_stride).to(tl.int64):
        vocab = tl.program_id(2) * VOCAB_BLOCK + tl.arange(0, VOCAB_BLOCK)
        law = tl.where(vocab == tl.load(tokens + request * tokens_stride + slot), 0.0, float("-inf"))
        own = logits + request * request_stride + slot * slot_stride
        tl.store(own + vocab, law.to(logits.dtype.element_ty), mask=vocab < vocab_size)


def make_certain(logits: Tensor, tokens: Tensor, drawn_slots: Tensor, rows: Tensor) -> None:
    requests, slots, vocab_size = logits.shape
    _make_certain[requests, slots, triton.cdiv(vocab_size, _VOCAB_BLOCK)](
        *(logits, logits.stride(0), logits.stride(1), vocab_size, tokens, tokens.stride(0)),
        *(drawn_slots, drawn_slots.stride(0), rows, _VOCAB_BLOCK),
    )


@_compiled_once
def _hide_matched_drafts(
    inputs,
    starts,
    rows,
    temperatures,
    slots_with_a_law,
    drawn_slots,
    drawn_stride,
    drafts_to_reject,
    temperatures_to_match,
    MOST: tl.constexpr,
):
    request, slot = tl.program_id(0), tl.arange(0, MOST)
    row, start = tl.load(rows + request).to(tl.int64), tl.load(starts + request)
    length = tl.load(starts + request + 1) - start
    is_own = slot < length
    temperature = tl.load(temperatures + row)
    slots = tl.minimum(tl.load(slots_with_a_law + row), tl.load(drawn_slots + row * drawn_stride).to(tl.int32))
    tl.store(slots_with_a_law + row, slots)
    tl.store(temperatures_to_match + row, tl.where((slots == 0) | (slots + 1 < length), temperature, 0.0))
    is_hidden = slot > tl.where(temperature != 0, slots, MOST)
    own_inputs = tl.load(inputs + start + slot, mask=is_own, other=0)
    tl.store(drafts_to_reject + start + slot, tl.where(is_hidden, -1, own_inputs), mask=is_own)


def hide_matched_drafts(
    inputs: Tensor,
    starts: Tensor,
    rows: Tensor,
    temperatures: Tensor,
    slots_with_a_law: Tensor,
    drawn_slots: Tensor,
    drafts_to_reject: Tensor,
    temperatures_to_match: Tensor,
) -> None:
    _hide_matched_drafts[(len(rows),)](
        *(inputs, starts, rows, temperatures, slots_with_a_law, drawn_slots, drawn_slots.stride(0)),
        *(drafts_to_reject, temperatures_to_match, _MOST_TOKENS_IN_A_ROUND),
    )


@_compiled_once
def _accept_matches(
    inputs, starts, rows, temperatures, slots_with_a_law, drawn, tokens, tokens_stride, counts, MOST: tl.constexpr
):
    request, slot = tl.program_id(0), tl.arange(0, MOST)
    row, start = tl.load(rows + request), tl.load(starts + request)
    length, slots = tl.load(starts + request + 1) - start, tl.load(slots_with_a_law + row)
    first, own_tokens = tl.where(slots > 0, slots + 1, 0), tokens + request * tokens_stride
    if (tl.load(temperatures + row) != 0) & (first < length):
        goes_on = (tl.load(counts + request) == first) & (
            tl.load(own_tokens + slots) == tl.load(inputs + start + first)
        )
        tl.debug_barrier()
        if (slots == 0) | goes_on:
            draws = tl.load(drawn + start + slot, mask=slot < length, other=0)
            drafts = tl.load(inputs + start + 1 + slot, mask=slot + 1 < length, other=-1)
            tl.store(own_tokens + slot, draws, mask=(slot >= first) & (slot < length))
            tl.store(counts + request, 1 + tl.min(tl.where((draws == drafts) | (slot < first), MOST, slot)))


def accept_matches(
    inputs: Tensor,
    starts: Tensor,
    rows: Tensor,
    temperatures: Tensor,
    slots_with_a_law: Tensor,
    drawn: Tensor,
    tokens: Tensor,
    counts: Tensor,
) -> None:
    _accept_matches[(len(rows),)](
        *(inputs, starts, rows, temperatures, slots_with_a_law, drawn),
        *(tokens, tokens.stride(0), counts, _MOST_TOKENS_IN_A_ROUND),
    )
