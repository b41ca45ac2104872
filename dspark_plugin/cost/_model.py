"""How long a step takes, by requests, tokens and context."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike, NDArray


@dataclass(frozen=True)
class Curve:
    """A piecewise-linear cost that never falls: flat before its first point, on its last slope past the end."""

    at: tuple[float, ...] = (0,)
    seconds: tuple[float, ...] = (0.0,)

    def __post_init__(self) -> None:
        if not self.at or len(self.at) != len(self.seconds):
            raise ValueError("'at' and 'seconds' must have the same length, of at least 1")
        if not np.isfinite([self.at, self.seconds]).all():
            raise ValueError("'at' and 'seconds' must be finite")
        if any(a >= b for a, b in pairwise(self.at)):
            raise ValueError("'at' must rise from each value to the next")
        if any(a > b for a, b in pairwise((0.0, *self.seconds))):
            raise ValueError("'seconds' must not be negative, nor fall from one value to the next")

    def __call__(self, size: ArrayLike) -> NDArray[np.float64]:
        size = np.asarray(size, dtype=np.float64)
        seconds = np.interp(size, self.at, self.seconds)
        if len(self.at) > 1:
            slope = (self.seconds[-1] - self.seconds[-2]) / (self.at[-1] - self.at[-2])
            seconds = seconds + slope * np.maximum(size - self.at[-1], 0)
        return seconds


@dataclass(frozen=True, kw_only=True)
class CostModel:
    """Seconds for one step, monotone in every argument:

        fixed + requests(R) + verify(bucket(tokens)) + kv · context + draft(R) + draft_kv · context

    A request and a token are priced apart, because one more draft token of a request that is already in
    the batch reads no more KV cache.
    """

    fixed_seconds: float = 0.0
    requests: Curve = Curve()
    verify: Curve = Curve()
    draft: Curve = Curve()
    kv_seconds_per_token: float = 0.0
    draft_kv_seconds_per_token: float = 0.0
    buckets: tuple[int, ...] = ()
    """Token counts that the engine pads a step up to, ascending. Larger steps are not padded."""

    def __post_init__(self) -> None:
        for name in ("fixed_seconds", "kv_seconds_per_token", "draft_kv_seconds_per_token"):
            if not 0 <= getattr(self, name) < np.inf:
                raise ValueError(f"{name!r} must be finite and not negative")

    @cached_property
    def _bucket_array(self) -> NDArray[np.int64]:
        return np.array([*self.buckets, 0])

    def padded(self, tokens: ArrayLike) -> NDArray[np.int64]:
        tokens = np.asarray(tokens)
        # Past the last bucket the index lands on the final 0, and the count itself wins.
        return np.maximum(tokens, self._bucket_array[np.searchsorted(self._bucket_array[:-1], tokens)])

    def seconds(
        self, *, requests: int, tokens: ArrayLike, context_tokens: int, drafts: bool = True
    ) -> NDArray[np.float64]:
        """The step's time for each count in `tokens`. `context_tokens` is summed over the requests."""
        rest = self.fixed_seconds + self.requests(requests) + self.kv_seconds_per_token * context_tokens
        if drafts:
            rest = rest + self.draft(requests) + self.draft_kv_seconds_per_token * context_tokens
        return rest + self.verify(self.padded(tokens))
