"""From the confidences of the current blocks to a verify length for each request.

Nothing here rounds or casts, so arrays of `fractions.Fraction` work, and exactness can be enumerated.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


def survival(confidences: ArrayLike) -> NDArray[Any]:
    """[requests, block_size]: the chance that each slot is accepted along with all before it."""
    return np.asarray(confidences).cumprod(axis=-1)


def within(chances: NDArray[Any], slots: NDArray[np.integer] | None) -> NDArray[Any]:
    """[requests, block_size] chances, with zero past each request's first `slots`."""
    return chances if slots is None else chances * (np.arange(chances.shape[1]) < slots[:, None])


def allocate(survivals: ArrayLike, budget: int, offered: ArrayLike | None = None) -> NDArray[np.intp]:
    """[requests] verify lengths that spend `budget` on the slots with the highest survival.

    `offered` is the number of drafts that each request holds; by default, a whole block.
    The output keeps the target's distribution only if `budget` was chosen without these survivals.
    """
    if budget < 0:
        raise ValueError(f"budget must not be negative, got {budget}")
    survivals = _as_blocks(survivals)
    requests, _ = _best_first(survivals, offered)
    return np.bincount(requests[:budget], minlength=len(survivals))


def early_stop(
    survivals: ArrayLike, steps_per_second: Callable[[int], Any], offered: ArrayLike | None = None
) -> NDArray[np.intp]:
    """Algorithm 1: admit slots best first, and stop at the first that does not raise tokens a second.

    `steps_per_second` takes the step's token count, anchors included. Stopping, where a global search
    would look further, is what keeps a slot's fate independent of its own token.
    """
    survivals = _as_blocks(survivals)
    requests, chances = _best_first(survivals, offered)
    anchors = expected_tokens = len(survivals)
    best = expected_tokens * steps_per_second(anchors)
    admitted = 0
    for chance in chances:
        rate = (expected_tokens + chance) * steps_per_second(anchors + admitted + 1)
        if not (chance > 0 and rate > best):
            break
        best, expected_tokens, admitted = rate, expected_tokens + chance, admitted + 1
    return np.bincount(requests[:admitted], minlength=len(survivals))


def threshold(confidences: ArrayLike, at_least: Any) -> NDArray[np.intp]:
    """[requests] verify lengths that end each block before its first confidence below `at_least`."""
    return np.logical_and.accumulate(_as_blocks(confidences) >= at_least, axis=1).sum(axis=1)


def _as_blocks(survivals: ArrayLike) -> NDArray[Any]:
    blocks = np.asarray(survivals)
    if blocks.ndim != 2:
        raise ValueError(f"expected the shape [requests, block_size], got {blocks.shape}")
    return blocks


def _best_first(survivals: NDArray[Any], offered: ArrayLike | None) -> tuple[NDArray[np.intp], NDArray[Any]]:
    """The request and the survival of every offered slot, in the order of admission."""
    # Listed by depth, so that the stable sort gives a tie to the shallower slot.
    slots, requests = np.indices(survivals.T.shape).reshape(2, -1)
    if offered is not None:
        held = slots < np.asarray(offered)[requests]
        slots, requests = slots[held], requests[held]
    chances = survivals[requests, slots]
    order = np.argsort(-chances, kind="stable")
    return requests[order], chances[order]
