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
from dspark_plugin.scheduler.confidence import DRAFTER, choose_sources, lookup_logits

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
    cursors: Tensor,
    best: Tensor,
    pages: int,
) -> None:
    """Search so many pages of each text. The highest of a request's `pages` entries of `best` ranks its best match.

    A text with more pages has its newest searched, the one around its cursor, and some of the others in turn.
    """
    ranks, cursor_table = best.numpy(), cursors.numpy()
    for request, row, text in _texts(history, rows, lengths, by_row, missing):
        (distance, searches), last = cursor_table[row].tolist(), len(text) - 1
        held_end = last - distance
        goes_on = 0 < distance <= last + 1 - LONGEST_MATCH
        if goes_on and (text[held_end + 1 - LONGEST_MATCH : held_end + 1] == text[-LONGEST_MATCH:]).all():
            rank = LONGEST_MATCH << POSITION_BITS | held_end
        elif (all_pages := -(-last // PAGE_TOKENS)) <= pages:
            rank = _best_rank(text, [(0, last)])
        else:
            in_turn = (1 + (searches * (pages - 2) + page) % (all_pages - 1) for page in range(pages - 2))
            tops = last, held_end + PAGE_TOKENS // 2, *(last - page * PAGE_TOKENS for page in in_turn)
            rank = _best_rank(text, [(max(top - PAGE_TOKENS, 0), min(top, last)) for top in tops if top > 0])
        ranks[request * pages : (request + 1) * pages] = rank


def copy_best_match(
    history: Tensor,
    rows: Tensor,
    lengths: Tensor,
    by_row: bool,
    missing: int,
    cursors: Tensor,
    best: Tensor,
    pages: int,
    matched: Tensor,
    tokens: Tensor,
) -> None:
    """After `search_pages`: write each best match's length and what followed it, and move the request's cursor."""
    ranks = best.numpy()[: len(rows) * pages].reshape(-1, pages).max(axis=1).tolist()
    cursor_table, lengths_out, tokens_out = cursors.numpy(), matched.numpy(), tokens.numpy()
    for request, row, text in _texts(history, rows, lengths, by_row, missing):
        length, end = divmod(ranks[request], 2**POSITION_BITS)
        lengths_out[request] = length
        tokens_out[request] = _following(text, end, tokens_out.shape[1]) if length else 0
        cursor_table[row, 1] += 1
        if length >= REMEMBERED_MATCH:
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

    `running_lookups` has a bit for each lookup that has proposed. Slots past the drafter's hold a lookup's tokens even
    if the drafter is chosen, with no chance. From a stop token on, a lookup's slots hold token 0, with no chance.
    """
    requests, width, drafter_slots = len(rows), tokens.shape[1], draft_tokens.shape[1]
    own_rows, inputs, tables = rows.numpy(), request_inputs.numpy(), scales_and_biases.numpy()
    kinds, drafted = inputs[:, KIND].astype(np.intp), (inputs[:, DRAFTED] > 0) & has_drafts
    columns = NoteColumns.of_width(notes.shape[1], len(tables) - 1)
    noted = np.zeros((requests, columns.width), np.float32)

    def calibrated(source: int, logits: NDArray[np.floating]) -> NDArray[np.floating]:
        table = tables[source, kinds, :, : logits.shape[1]]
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
            lengths = matched.numpy()[number, :requests]
            proposed = np.minimum(np.maximum(proposals.numpy()[number, :requests], 0), vocab_size - 1)
            goes_on = (proposed[:, :, None] != stop_tokens.numpy()[own_rows, None]).all(axis=2) & (lengths[:, None] > 0)
            before_a_stop = np.logical_and.accumulate(goes_on, axis=1)
            first = columns.first_lookup + number * columns.PER_LOOKUP
            noted.T[first : first + columns.PER_LOOKUP] = lengths, proposed[:, 0], before_a_stop.sum(axis=1)
            if lookup_slots:
                # A source is judged by its whole proposal, since the answer's end would cut any other too.
                confidences = calibrated(number, lookup_logits(lengths, proposed.shape[1]).astype(np.float32))
                whole_chances[number] = confidences[:, :lookup_slots]
                filled[number] = proposed * before_a_stop, confidences * before_a_stop
    chosen = noted[:, columns.chosen] = choose_sources(draft_chances, drafted, whole_chances, slot_price)

    block_tokens = np.zeros((requests, proposals.shape[2]), np.int64)
    block_chances = np.zeros(block_tokens.shape, np.float32)
    for place, (number, (proposed, confidences)) in enumerate(filled.items()):
        wins = (chosen == number)[:, None]
        block_tokens = np.where(wins, proposed, block_tokens) if place else proposed.astype(np.int64)
        block_chances = np.where(wins, confidences, block_chances)
    drafter_wins = (chosen == DRAFTER)[:, None]
    np.copyto(block_tokens[:, :drafter_slots], drafts, where=drafter_wins)
    np.copyto(block_chances[:, :drafter_slots], draft_chances, where=drafter_wins)
    tokens.numpy()[:] = block_tokens[:, :width]
    chances.numpy()[own_rows if chances_by_row else slice(requests)] = block_chances[:, : chances.shape[1]]
    notes.numpy()[own_rows, : columns.width] = noted


def write_tokens(history: Tensor, rows: Tensor, starts: Tensor, offset: int, tokens: Tensor) -> None:
    """Write each request's [any] tokens into its row of the history, from its start plus the offset."""
    places = starts.numpy()[:, None] + offset + np.arange(tokens.shape[1])
    history.numpy()[rows.numpy()[:, None], places] = tokens.numpy()


def make_certain(logits: Tensor, tokens: Tensor, chosen: Tensor, rows: Tensor, drafter_slots: int) -> None:
    """Put all of a slot's law on its token, in [requests, slots, vocabulary] `logits`, unless the drafter drew it."""
    for request, source in enumerate(chosen.numpy()[rows.numpy()].tolist()):
        first = drafter_slots if source == DRAFTER else 0
        if first < tokens.shape[1]:
            logits[request, first:].fill_(-np.inf).scatter_(1, tokens[request, first:, None], 0)


def hide_matched_drafts(
    inputs: Tensor,
    starts: Tensor,
    rows: Tensor,
    temperatures: Tensor,
    slots_with_a_law: Tensor,
    chosen: Tensor,
    drafts_to_reject: Tensor,
    temperatures_to_match: Tensor,
) -> None:
    """Split the sampling requests between rejection sampling and matching, which takes seeded ones and lookups' blocks.

    `inputs` are each request's anchor and drafts, from its entry of `starts` on. `slots_with_a_law` are by row, and
    are those that the drafter drew, or 0 for a seeded request. Rejection sampling gets the inputs with -1 for any
    that it has no law for. Matching gets each row's temperature, or 0 if the request is not its own.
    """
    bounds, hidden = starts.tolist(), drafts_to_reject.numpy()
    hidden[:] = inputs.numpy()
    for request, row in enumerate(rows.tolist()):
        temperature, slots = temperatures.numpy()[row], slots_with_a_law.numpy()[row]
        is_matched = not slots or chosen.numpy()[row] != DRAFTER
        temperatures_to_match.numpy()[row] = temperature * is_matched
        if temperature:
            hidden[bounds[request] + 1 + (0 if is_matched else slots) : bounds[request + 1]] = -1


def accept_matches(
    inputs: Tensor, starts: Tensor, rows: Tensor, temperatures: Tensor, drawn: Tensor, tokens: Tensor, counts: Tensor
) -> None:
    """For each request with a temperature, accept drafts while each is the token that was `drawn` at its place.

    Its [slots + 1] `tokens` and their count are written over those of rejection sampling.
    """
    bounds = starts.tolist()
    for request, row in enumerate(rows.tolist()):
        own = slice(bounds[request], bounds[request + 1])
        if temperatures.numpy()[row] and own.stop > own.start:
            draws, drafts = drawn.numpy()[own], inputs.numpy()[own][1:]
            tokens.numpy()[request, : len(draws)] = draws
            counts.numpy()[request] = 1 + (draws[:-1] == drafts).cumprod().sum()
