"""A made-up engine's side of the planner."""

import numpy as np

from dspark_plugin.runtime.planning import Batch, NoteColumns, Request, Verified
from dspark_plugin.scheduler import allocate
from dspark_plugin.scheduler.confidence import DRAFTER


def batch_of(ids, context=100):
    return Batch(tuple(map(Request, ids)), [context] * len(ids))


def verified(step, abilities, rng, **more):
    """Every request has a round, with random confidences, matches and acceptances."""
    requests, slots = len(step.ids), np.array(step.slots)
    lengths = allocate(rng.random((requests, abilities.max_draft_length)).cumprod(axis=1), step.plan.budget, slots)
    columns = NoteColumns(abilities.block_size, len(abilities.usable_lookups))
    notes = np.zeros((requests, columns.width), np.float32)
    notes[:, : abilities.block_size] = rng.normal(1, 1, (requests, abilities.block_size))
    notes[:, columns.chosen] = np.where((step.offer.drafter_slots > 0) & (rng.random(requests) < 0.7), DRAFTER, 0)
    notes[:, columns.drawn_slots] = step.offer.drafter_slots * (notes[:, columns.chosen] == DRAFTER)
    notes[:, columns.first_lookup :] = (16, 0, abilities.copy_size) * len(abilities.usable_lookups)
    given = {
        "ids": list(step.ids),
        "accepted": rng.integers(lengths + 1),
        "first_tokens": rng.integers(2, size=requests),
        "contexts": [100] * requests,
        "room": [1000] * requests,
        "lengths": lengths,
        "notes": notes if step.has_notes else None,
    }
    return Verified(**given | more)
