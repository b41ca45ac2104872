"""What passes between an adapter and the controller. Drafts are counted without anchor or bonus token."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, kw_only=True, slots=True)
class StepShape:
    """What the host knows before a step is launched. It holds no confidence, by design."""

    requests: int
    anchors: int
    """Requests that decode: each sends one anchor token through the target."""
    blocks: int
    """Requests that hold drafts."""
    max_drafts: int
    """The most drafts that this step may verify."""
    prefill_tokens: int = 0
    context_tokens: int = 0
    """Tokens already in the KV cache, summed over the requests."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Plan:
    budget: int
    """Drafts to verify, over the whole batch."""
    length: int | None = None
    """Where the batch cannot be ragged: the one verify length of every request."""
    cap_only: bool = False
    """Run whole blocks through the target, and let the budget limit only what is accepted."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Outcome:
    """The rounds of one step, after verification. A round with nothing proposed is a plain one."""

    proposed: NDArray[np.integer]  # [rounds]
    verify_lens: NDArray[np.integer]  # [rounds]
    accepted: NDArray[np.integer]  # [rounds]
    confidence_logits: NDArray[np.floating] | None = None  # [rounds, block_size], before calibration
