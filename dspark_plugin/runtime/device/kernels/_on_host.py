"""The kernels' twins, for tensors on the CPU."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit
from torch import Tensor

from dspark_plugin.runtime.device.kernels._sizes import (
    CONFIDENCE_EPS,
    LONGEST_MATCH,
    PAGE_TOKENS,
    POSITION_BITS,
    REMEMBERED_MATCH,
)
from dspark_plugin.runtime.planning import DRAFTED, FIRST_SHIFT, KIND, NoteColumns
from dspark_plugin.scheduler.confidence import join_sources, lookup_logits

Text = NDArray[np.integer]


def find_copy(text: Sequence[int] | Text, slots: int) -> tuple[list[int], int]:
    """By a search of the whole text: the tokens of its copy, and the length of the match that they follow."""
    tokens = np.asarray(text)
    matched, end = divmod(_best_rank(tokens, [(0, len(tokens) - 1)]), 2**POSITION_BITS)
    return (_following(tokens, end, slots).tolist() if matched else [0] * slots), matched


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
    """Search so many pages of each text: for its last tokens, and for those followed by each prefix of its `drafts`.

    `best` has a row for each number of drafts. The highest of a request's `pages` entries there ranks its best match.
    A text with more pages has its newest searched, the one around its cursor, and some of the others in turn.
    """
    ranks, cursor_table = best.numpy(), cursors.numpy()
    for request, row, text in _texts(history, rows, lengths, by_row, missing):
        (distance, searches), last = cursor_table[row].tolist(), len(text) - 1
        own_ranks = ranks[: 1 + drafts.shape[1], request * pages : (request + 1) * pages]
        held_end = last - distance
        goes_on = 0 < distance <= last + 1 - LONGEST_MATCH
        if goes_on and (text[held_end + 1 - LONGEST_MATCH : held_end + 1] == text[-LONGEST_MATCH:]).all():
            own_ranks[0], own_ranks[1:] = LONGEST_MATCH << POSITION_BITS | held_end, 0
            continue
        spans = [(0, last)]
        if (all_pages := -(-last // PAGE_TOKENS)) > pages:
            in_turn = (1 + (searches * (pages - 2) + page) % (all_pages - 1) for page in range(pages - 2))
            tops = last, held_end + PAGE_TOKENS // 2, *(last - page * PAGE_TOKENS for page in in_turn)
            spans = [(max(top - PAGE_TOKENS, 0), min(top, last)) for top in tops if top > 0]
        drafted_text = np.concatenate([text, drafts.numpy()[request]])
        for taken in range(len(own_ranks)):
            own_spans = [(start + taken, min(stop + taken, len(text))) for start, stop in spans]
            own_ranks[taken] = _best_rank(drafted_text[: len(text) + taken], own_spans)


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
    """After `search_pages`: write each best match's length and what followed it, and move the request's cursor.

    `matched` and `tokens` have a row for each number of drafts too.
    """
    ranks = best.numpy()[: 1 + drafts.shape[1], : len(rows) * pages].reshape(-1, len(rows), pages).max(axis=2).T
    cursor_table, lengths_out, tokens_out = cursors.numpy(), matched.numpy(), tokens.numpy()
    for request, row, text in _texts(history, rows, lengths, by_row, missing):
        drafted_text = np.concatenate([text, drafts.numpy()[request]])
        cursor_table[row, 1] += 1
        for taken, rank in enumerate(ranks[request].tolist()):
            length, end = divmod(rank, 2**POSITION_BITS)
            lengths_out[taken, request] = length
            own_text = drafted_text[: len(text) + taken]
            tokens_out[taken, request] = _following(own_text, end, tokens_out.shape[2]) if length else 0
            if length >= REMEMBERED_MATCH and not taken:
                cursor_table[row, 0] = len(text) - 1 - end


def _texts(
    history: Tensor, rows: Tensor, lengths: Tensor, by_row: bool, missing: int
) -> Iterator[tuple[int, int, Text]]:
    table, stated = history.numpy(), lengths.numpy()
    for request, row in enumerate(rows.tolist()):
        yield request, row, table[row, : max(stated[row if by_row else request] + missing, 1)]


def _best_rank(text: Text, spans: Sequence[tuple[int, int]]) -> int:
    """Of the matches that end within any of these spans of positions. With no match it is 0."""
    ends = np.concatenate([start + (text[start:stop] == text[-1]).nonzero()[0] for start, stop in spans])
    if not len(ends):
        return 0
    back = np.arange(min(LONGEST_MATCH, len(text)))
    places = ends[:, None] - back
    agrees = (text[np.maximum(places, 0)] == text[-1 - back]) & (places >= 0)
    return int((agrees.cumprod(axis=1).sum(axis=1) << POSITION_BITS | ends).max())


def _following(text: Text, end: int, slots: int) -> Text:
    """A copy that reaches the end of the text goes on with itself."""
    return text[end + 1 + np.arange(slots) % (len(text) - 1 - end)]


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
    """Calibrate each source's proposal, fill each block from the best, and take the notes.

    A block holds the drafter's tokens up to the slot at which a lookup takes over. `matched` and `proposals` have each
    lookup's proposal after each number of drafts, and `running_lookups` has a bit for each lookup that has proposed.
    From a stop token on, a lookup's slots hold token 0, with no chance.
    """
    requests, drafter_slots, slots = len(rows), draft_tokens.shape[1], proposals.shape[3]
    own_rows, inputs, tables = rows.numpy(), request_inputs.numpy(), scales_and_biases.numpy()
    kinds, drafted = inputs[:, KIND].astype(np.intp), (inputs[:, DRAFTED] > 0) & has_drafts
    columns, each_request = NoteColumns.of_width(notes.shape[1], len(tables) - 1), np.arange(requests)
    noted = np.zeros((requests, columns.width), np.float32)

    def calibrated(source: int, logits: NDArray[np.floating]) -> NDArray[np.floating]:
        table = tables[source, kinds, :, : logits.shape[-1]]
        return np.fmax(expit(logits * table[:, 0] + table[:, 1] + inputs[:, FIRST_SHIFT + source, None]), 0)

    logits = np.where(drafted[:, None], draft_confidences.numpy()[:requests], 0 if are_logits else 0.5)
    if not are_logits:
        clipped = np.minimum(np.maximum(logits, CONFIDENCE_EPS), 1 - CONFIDENCE_EPS)
        logits = np.log(clipped / (1 - clipped))
    drafts = draft_tokens.numpy()[:requests] * drafted[:, None]
    draft_chances = calibrated(len(tables) - 1, logits) * drafted[:, None]
    noted[:, :drafter_slots], noted[:, columns.first_draft] = logits, drafts[:, 0]

    filled, whole_chances = {}, {}
    for number in range(len(tables) - 1):
        if running_lookups >> number & 1:
            lengths = matched.numpy()[number, : 1 + drafter_slots * has_drafts, :requests]
            proposed = proposals.numpy()[number, : len(lengths), :requests].clip(0, vocab_size - 1)
            goes_on = (proposed[..., None] != stop_tokens.numpy()[own_rows, None]).all(axis=3) & (
                lengths[..., None] > 0
            )
            before_a_stop = np.logical_and.accumulate(goes_on, axis=2)
            first = columns.first_lookup + number * columns.PER_LOOKUP
            noted.T[first : first + columns.PER_LOOKUP] = lengths[0], proposed[0, :, 0], before_a_stop[0].sum(axis=1)
            if lookup_slots:
                # A source is judged by its whole proposal, since the answer's end would cut any other too.
                confidences = calibrated(number, lookup_logits(lengths, slots).astype(np.float32))
                whole_chances[number] = confidences[..., :lookup_slots]
                filled[number] = lengths, before_a_stop, proposed * before_a_stop, confidences * before_a_stop
    drawn, chosen = join_sources(draft_chances, drafted, whole_chances, slot_price)
    noted[:, columns.drawn_slots], noted[:, columns.chosen] = drawn, chosen

    block_tokens, block_chances = np.zeros((requests, slots), np.int64), np.zeros((requests, slots), np.float32)
    past_the_drafts = np.arange(slots) - drawn[:, None]
    for number, (lengths, before_a_stop, proposed, confidences) in filled.items():
        wins, own = chosen == number, (drawn[:, None], each_request[:, None], past_the_drafts)
        block_tokens[wins], block_chances[wins] = proposed[own][wins], confidences[own][wins]
        noted[wins, columns.chosen_match] = lengths[drawn, each_request][wins]
        noted[wins, columns.chosen_length] = before_a_stop[drawn, each_request][wins].sum(axis=1)
    np.copyto(block_tokens[:, :drafter_slots], drafts, where=past_the_drafts[:, :drafter_slots] < 0)
    np.copyto(block_chances[:, :drafter_slots], draft_chances, where=past_the_drafts[:, :drafter_slots] < 0)
    tokens.numpy()[:] = block_tokens[:, : tokens.shape[1]]
    chances.numpy()[own_rows if chances_by_row else slice(requests)] = block_chances[:, : chances.shape[1]]
    notes.numpy()[own_rows, : columns.width] = noted


def write_tokens(history: Tensor, rows: Tensor, starts: Tensor, offset: int, tokens: Tensor) -> None:
    """Write each request's [any] tokens into its row of the history, from its start plus the offset."""
    places = starts.numpy()[:, None] + offset + np.arange(tokens.shape[1])
    history.numpy()[rows.numpy()[:, None], places] = tokens.numpy()


def make_certain(logits: Tensor, tokens: Tensor, drawn_slots: Tensor, rows: Tensor) -> None:
    """Put all of a slot's law on its token, in [requests, slots, vocabulary] `logits`, unless the drafter drew it."""
    for request, first in enumerate(drawn_slots.numpy()[rows.numpy()].astype(int).tolist()):
        if first < tokens.shape[1]:
            logits[request, first:].fill_(-np.inf).scatter_(1, tokens[request, first:, None], 0)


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
    """Split the sampling requests' drafts between rejection sampling and matching, which takes those with no law.

    `inputs` are each request's anchor and drafts, from its entry of `starts` on. `slots_with_a_law` are by row, are 0
    for a seeded request, and are cut here to the `drawn_slots`. Rejection sampling gets the inputs with -1 past those.
    Matching gets each row's temperature, or 0 if it has nothing to do for the request.
    """
    bounds, hidden = starts.tolist(), drafts_to_reject.numpy()
    hidden[:] = inputs.numpy()
    for request, row in enumerate(rows.tolist()):
        temperature = temperatures.numpy()[row]
        slots = slots_with_a_law.numpy()[row] = min(slots_with_a_law.numpy()[row], int(drawn_slots.numpy()[row]))
        lawless = hidden[bounds[request] + 1 + slots : bounds[request + 1]]
        temperatures_to_match.numpy()[row] = temperature * (not slots or len(lawless) > 0)
        if temperature:
            lawless[:] = -1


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
    """For each request with a temperature, accept drafts while each is the token that was `drawn` at its place.

    `tokens` and `counts` hold what rejection sampling gave. With no law for any slot, they are written over. Otherwise
    they are extended, if all slots with a law were accepted and the token after them is the next draft.
    """
    bounds = starts.tolist()
    for request, row in enumerate(rows.tolist()):
        own, slots = slice(bounds[request], bounds[request + 1]), slots_with_a_law.numpy()[row]
        draws, drafts, first = drawn.numpy()[own], inputs.numpy()[own][1:], slots + bool(slots)
        if not temperatures.numpy()[row] or first >= len(draws):
            continue
        if not slots or (counts.numpy()[request] == first and tokens.numpy()[request, slots] == drafts[slots]):
            tokens.numpy()[request, first : len(draws)] = draws[first:]
            counts.numpy()[request] = first + 1 + (draws[first:-1] == drafts[first:]).cumprod().sum()
