"""Which slots each request of a step offers for verification, and which sources filled them.

These are pure functions of hashable values, and are cached. In a steady step, each is one look in its cache.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import lru_cache
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from dspark_plugin.runtime.planning._batch import Block, Request
from dspark_plugin.scheduler import DraftPass, Plan
from dspark_plugin.scheduler.confidence import Kind

_CACHED_STEPS = 8


@dataclass(frozen=True, kw_only=True, slots=True, eq=False)
class Roster:
    """The requests of a step."""

    requests: tuple[Request, ...]
    ids: list[Hashable]
    rows: dict[Hashable, int]
    kinds: NDArray[np.intp]
    sampled: float
    """The share of the requests."""
    decodes: tuple[bool, ...]
    decoding_ids: list[Hashable]
    declining_ids: frozenset[Hashable]
    dormant_ids: frozenset[Hashable]
    """Both are of those that decode."""
    all_dormant: frozenset[Hashable]
    prefill_tokens: int


@lru_cache(_CACHED_STEPS)
def roster_of(requests: tuple[Request, ...], new_tokens: tuple[int, ...] | None) -> Roster:
    ids, kinds = [request.id for request in requests], [request.kind for request in requests]
    new_tokens = new_tokens or (1,) * len(ids)
    decodes = tuple([tokens == 1 for tokens in new_tokens])
    return Roster(
        requests=requests,
        ids=ids,
        rows=dict(zip(ids, range(len(ids)), strict=True)),
        kinds=np.array(kinds, np.intp),
        sampled=kinds.count(Kind.SAMPLED) / len(ids),
        decodes=decodes,
        decoding_ids=list(compress(ids, decodes)),
        declining_ids=frozenset([request.id for request in compress(requests, decodes) if request.declines_drafts]),
        dormant_ids=frozenset([request.id for request in compress(requests, decodes) if request.is_dormant]),
        all_dormant=frozenset([request.id for request in requests if request.is_dormant]),
        prefill_tokens=sum(new_tokens) - sum(decodes),
    )


@lru_cache(_CACHED_STEPS)
def blocks_made_by(
    roster: Roster,
    draft: bool,
    light_pass: DraftPass | None,
    resting: frozenset[Hashable],
    lookups: tuple[str, ...],
    fills: bool,
) -> tuple[Block, ...]:
    drafted, undrafted = Block(True, light_pass, lookups, True), Block(False, None, lookups, fills)
    return tuple([drafted if draft and request not in resting else undrafted for request in roster.ids])


def blocks_of(roster: Roster, plan: Plan) -> tuple[Block, ...]:
    return blocks_made_by(roster, plan.draft, plan.light_pass, plan.resting, plan.lookups, plan.lookup_slots > 0)


@dataclass(frozen=True, kw_only=True, slots=True, eq=False)
class Offer:
    """Each array has an entry for each request."""

    roster: Roster
    slots: NDArray[np.intp]
    """Those that may be verified."""
    placeholders: NDArray[np.intp]
    """Slots that the engine has scheduled for a request with no block yet, to give it its neighbours' length."""
    drafter_slots: NDArray[np.intp]
    light_pass: DraftPass | None
    """That of any of the blocks. They are nearly always of one step."""
    searched: dict[str, NDArray[np.bool_]]
    """By the name of each lookup that ran for any of the requests."""
    blocks: int
    """The number of requests that offer slots."""
    undrafted: int
    """Of those, the number for which the drafter did not run."""
    total_slots: int
    most_slots: int


@lru_cache(_CACHED_STEPS)
def offer_of(
    roster: Roster, held_slots: tuple[int, ...], blocks: tuple[Block | None, ...], block_size: int, takes_drafts: bool
) -> Offer:
    """Without `takes_drafts`, no request offers any slot."""
    takes = np.array([takes_drafts and not request.declines_drafts for request in roster.requests])
    held = np.array(held_slots, np.intp) * takes
    slots = held * [block is not None and block.is_filled for block in blocks]
    drafted = np.array([block is not None and block.drafted for block in blocks]) & (slots > 0)
    searched = {
        name: takes & [block is not None and name in block.lookups for block in blocks]
        for name in dict.fromkeys([name for block in dict.fromkeys(blocks) if block for name in block.lookups])
    }
    light_passes = [block and block.light_pass for block in blocks]
    return Offer(
        roster=roster,
        slots=slots,
        placeholders=np.minimum(held, block_size) * [block is None for block in blocks],
        drafter_slots=drafted * [each.slots if each else block_size for each in light_passes],
        light_pass=next(filter(None, light_passes), None),
        searched={name: rows for name, rows in searched.items() if rows.any()},
        blocks=int(np.count_nonzero(slots)),
        undrafted=int(np.count_nonzero(slots) - np.count_nonzero(drafted)),
        total_slots=int(slots.sum()),
        most_slots=int(slots.max()),
    )


@lru_cache(_CACHED_STEPS)
def slots_to_run(offer: Offer, most_drafts: int | None, most_placeholders: int | None) -> tuple[tuple[int, ...], bool]:
    """For each request, the most slots that go through the target, and whether any of them are placeholders."""
    slots, placeholders = offer.slots, offer.placeholders
    if most_drafts is not None:
        slots = np.minimum(slots, most_drafts)
    if most_placeholders is not None:
        placeholders = np.minimum(placeholders, min(most_placeholders, offer.most_slots))
    return tuple((slots + placeholders).tolist()), bool(placeholders.any())
