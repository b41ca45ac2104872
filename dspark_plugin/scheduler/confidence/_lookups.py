"""The chances of a lookup's proposal, and the choice of the source that fills a block.

A lookup is a draft source with no model. The built-in one proposes a copy: what followed the longest earlier match of a
request's last tokens, in its own text.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

COPY = "copy"
"""The name of the built-in lookup."""
DRAFTER = -1
"""Among the numbers of the lookups, this stands for the drafter."""


def lookup_logits(matched: NDArray[np.integer], slots: int) -> NDArray[np.float64]:
    """[..., slots], before calibration. A match of n tokens goes on with odds of n to 2, so no match has no chance.

    A slot is reached only if those before it were right, and each of those has made the match one token longer.
    """
    with np.errstate(divide="ignore"):
        return np.log((matched[..., None] + np.arange(slots)) / 2)


def choose_sources(
    drafts: NDArray[Any],
    drafted: NDArray[np.bool_],
    lookups: Mapping[int, NDArray[Any]],
    slot_price: Any,
    *,
    as_rivals: bool = False,
) -> NDArray[np.intp]:
    """[rows]: the number of the lookup whose proposal is worth most, or `DRAFTER`. A tie goes to the drafter.

    `drafts` and each of `lookups` are [rows, that source's slots] calibrated confidences. The drafter's later
    confidences have read its sampled tokens, and a choice by those would bias the output. So its first stands for all.

    With `as_rivals`, a lookup and the drafter are taken to differ in their next token, so that one can be right only
    if the other is wrong. Where they agree, the lookup can still take over a slot later.
    """
    chosen, best = np.full(len(drafts), DRAFTER), np.full(len(drafts), -1)
    drafters = _worth(drafts[:, :1].repeat(drafts.shape[1], axis=1), slot_price)
    for number, confidences in lookups.items():
        worth = _worth(confidences, slot_price)
        beats_drafter = worth * (1 - drafts[:, 0] * as_rivals) > drafters * (1 - confidences[:, 0] * as_rivals)
        wins = (beats_drafter | ~drafted) & (worth > best)
        chosen[wins], best = number, np.where(wins, worth, best)
    return chosen


def join_sources(
    drafts: NDArray[Any], drafted: NDArray[np.bool_], lookups: Mapping[int, NDArray[Any]], slot_price: Any
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """[rows] twice: the drafter's slots in each block, and the lookup that fills the rest, or `DRAFTER` if none does.

    Each of `lookups` is [1 + drafter's slots, rows, block's slots], for its proposal after each number of drafts. The
    choice is made slot by slot, from the tokens before that slot alone. So sampled drafts keep their law.
    """
    drawn, chosen = drafted * drafts.shape[1], np.full(len(drafts), DRAFTER)
    for taken in range(1 + drawn.max() if lookups else 0):
        after = {number: own[taken, :, : max(own.shape[2] - taken, 1)] for number, own in lookups.items()}
        rest = drafts[:, min(taken, drafts.shape[1] - 1) :]
        choice = choose_sources(rest, taken < drawn, after, slot_price, as_rivals=taken > 0)
        takes_over = (chosen == DRAFTER) & (choice != DRAFTER)
        drawn[takes_over], chosen[takes_over] = taken, choice[takes_over]
    return drawn, chosen


def _worth(confidences: NDArray[Any], slot_price: Any) -> NDArray[Any]:
    """The tokens that a block gains, less the price of each slot after the first that is worth verifying."""
    return confidences[:, 0] + np.maximum(confidences.cumprod(axis=1)[:, 1:] - slot_price, 0).sum(axis=1)
