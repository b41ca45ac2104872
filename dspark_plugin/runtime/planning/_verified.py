"""What an engine tells the planner after a step, and the outcome that the controller learns from it."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dspark_plugin.runtime.planning._notes import NoteColumns
from dspark_plugin.runtime.planning._step_plan import StepPlan
from dspark_plugin.scheduler import Abilities, Outcome, Proposals
from dspark_plugin.scheduler.confidence import ACCEPTED
from dspark_plugin.scheduler.cost import StepSample


class Verified(NamedTuple):
    """The requests that had a round in a step, in any order. Each sequence has an entry for each of them."""

    ids: list[Hashable]
    accepted: ArrayLike
    first_tokens: ArrayLike
    """The first token that came out of the round."""
    contexts: ArrayLike
    """The tokens before the round, prompt included."""
    room: ArrayLike
    """The tokens that the limit on the answer's length still allowed."""
    lengths: ArrayLike | None = None
    """The drafts that the budget allowed. By default they are the plan's `slots`."""
    notes: NDArray[np.float32] | None = None
    tree_notes: NDArray[np.float32] | None = None
    """[rounds, 1 + MOST_NODES, NODE_NOTES]. In the anchor's row, `ACCEPTED` counts the right slots of the chain."""
    last_tokens: Mapping[int, int] = {}
    """By place in `ids`, the tokens that a request took if it ended here. One whose output was dropped took 0."""
    overruns: int = 0
    """The number of other requests that had already ended, and were run all the same."""
    timed: Sequence[StepSample] = ()
    replayed: bool = False
    ran_whole_blocks: bool = False
    """Every slot went through the target, and the `lengths` limited only what was accepted."""
    failed: bool = False
    """The plugin's work on the device failed, in this step or in one that overlaps it."""


def outcome_of(step: StepPlan, verified: Verified, abilities: Abilities) -> Outcome:
    offer = step.offer
    assert offer is not None
    is_in_order = verified.ids == offer.roster.ids
    rows = slice(None) if is_in_order else np.array([*map(offer.roster.rows.__getitem__, verified.ids)], np.intp)
    slots = offer.slots[rows]
    lengths = np.asarray(step.slots)[rows] if verified.lengths is None else np.asarray(verified.lengths, np.intp)
    lengths = np.minimum(lengths, slots)
    notes, block_size = verified.notes, abilities.block_size
    if step.plan.tree:
        lengths = 0 * lengths  # no chain was verified
    has_logits = notes is not None and offer.undrafted < offer.blocks
    outcome = Outcome(
        ids=verified.ids,
        proposed=slots,
        verify_lens=slots if verified.ran_whole_blocks else lengths,
        caps=lengths if verified.ran_whole_blocks else None,
        accepted=np.minimum(np.asarray(verified.accepted, np.intp), lengths),
        confidence_logits=notes[:, :block_size].astype(np.float64) if has_logits else None,  # type: ignore[index]
        kinds=offer.roster.kinds[rows],
        contexts=np.asarray(verified.contexts, np.intp),
        room=np.asarray(verified.room, np.intp),
        overruns=verified.overruns,
        timed=verified.timed,
        replayed=verified.replayed,
        light_pass=offer.light_pass,
        dropped_upkeep=step.drops_upkeep,
        forecast=step.plan.forecast,
    )
    if notes is not None and offer.searched:
        columns = NoteColumns(0, len(abilities.usable_lookups))
        counts, first_tokens = notes[:, block_size:].astype(np.intp).T, np.asarray(verified.first_tokens)
        lookups = {}
        for name, searched in offer.searched.items():
            number, searched = abilities.lookups.index(name), searched[rows]
            matched, first_token, length = counts[columns.first_lookup + number * columns.PER_LOOKUP :][:3]
            is_chosen, drawn_slots = (counts[columns.chosen] == number) & searched, counts[columns.drawn_slots]
            lookups[name] = Proposals(
                searched=searched,
                matched=matched * searched,
                lengths=length,
                chosen=is_chosen & (drawn_slots == 0),
                first_was_right=first_token == first_tokens,
                joined_at=drawn_slots * is_chosen,
                joined_match=counts[columns.chosen_match],
                joined_lengths=counts[columns.chosen_length],
            )
        outcome = outcome.with_lookups(lookups, offer.drafter_slots[rows], counts[columns.first_draft] == first_tokens)
    elif offer.light_pass and offer.light_pass.slots < block_size:
        outcome = outcome.with_short_blocks(offer.drafter_slots[rows])
    if step.plan.tree and (trees := verified.tree_notes) is not None:
        outcome = outcome.with_trees(step.plan.tree.nodes, trees[:, 1:], trees[:, 0, ACCEPTED].astype(np.intp))
    return outcome.as_taken(verified.last_tokens)
