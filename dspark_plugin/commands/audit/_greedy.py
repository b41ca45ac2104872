"""Greedy answers must be equal, but for ties so near that floating point decides them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from dspark_plugin.commands.audit._clients import Scored

_LEAST_TOLERANCE = 1e-3
_GRIDS = 2.0 ** -np.arange(2, 7)  # the spacing of bfloat16 and float16 at the size of a best logit


@dataclass(frozen=True, kw_only=True)
class Difference:
    prompt: int
    """Counted from 1, as is `position` in the answer."""
    position: int
    kind: Literal["near-tie", "fault"]
    token: int | None
    reference_token: int | None
    """Either is None where that answer had ended."""
    gap: float | None
    """How far the token's log-probability is below the best one's, by the reference."""


def tolerance(decoded: Sequence[float], scored: Sequence[Scored]) -> float:
    """From the reference alone: how its decoding differs from its own prefill, and how coarse its logits are."""
    noise = max((abs(logprob - each.logprob) for logprob, each in zip(decoded, scored, strict=True)), default=0.0)
    gaps = np.array([-np.diff(list(each.top.values())[:2]) for each in scored]).ravel()
    grid = next((grid for grid in _GRIDS if (np.abs(gaps / grid - np.round(gaps / grid)) < 0.02).mean() > 0.9), 0.0)
    # A tie is between two logits, and a token that is half likely shows half the error of each.
    return max(4 * noise, 2.01 * float(grid), _LEAST_TOLERANCE)


def compare(prompt: int, answer: Sequence[Scored], reference: Sequence[int], within: float) -> Difference | None:
    """`answer` is scored by the reference, so it is still checked after a tie has taken the two apart."""
    tokens = [each.token for each in answer]
    if tokens == list(reference):
        return None
    parted = next((at for at, (a, b) in enumerate(zip(tokens, reference, strict=False)) if a != b), None)
    if parted is None:
        at = min(len(tokens), len(reference))
        token, wanted = (each[at] if at < len(each) else None for each in (tokens, reference))
        return Difference(prompt=prompt, position=at + 1, kind="fault", token=token, reference_token=wanted, gap=None)
    wrong = next((at for at in range(parted, len(answer)) if not answer[at].shortfall <= within), None)
    at = parted if wrong is None else wrong
    return Difference(
        prompt=prompt,
        position=at + 1,
        kind="near-tie" if wrong is None else "fault",
        token=tokens[at],
        reference_token=reference[at] if at == parted else next(iter(answer[at].top)),
        gap=min(answer[at].shortfall, 1e4),
    )
