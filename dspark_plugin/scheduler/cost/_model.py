"""How long a step takes, by requests, tokens and context."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dspark_plugin.scheduler import _tuning as tuning

_FAR = 2.0**30
_GUESSED_STEP = 0.01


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

    @cached_property
    def _points(self) -> NDArray[np.float64]:
        """With one more point far out on the last slope."""
        rise = (self.seconds[-1] - self.seconds[-2]) / (self.at[-1] - self.at[-2]) if len(self.at) > 1 else 0.0
        return np.array([[*self.at, self.at[-1] + _FAR], [*self.seconds, self.seconds[-1] + rise * _FAR]])

    def __call__(self, size: ArrayLike) -> NDArray[np.float64]:
        return np.interp(np.asarray(size), self._points[0], self._points[1])


@dataclass(frozen=True, kw_only=True)
class CostModel:
    """Seconds for one step, monotone in every argument:

        fixed + requests(R) + verify(bucket(tokens)) + kv · context + draft(R) + draft_kv · context + ragged

    A request and a token are priced apart, because one more draft token of a request that is already in
    the batch reads no more KV cache.
    """

    fixed_seconds: float = 0.0
    requests: Curve = Curve()
    verify: Curve = Curve()
    draft: Curve = Curve()
    kv_seconds_per_token: float = 0.0
    draft_kv_seconds_per_token: float = 0.0
    ragged_seconds: float = 0.0
    """What a step pays for trimming its blocks at all."""
    buckets: tuple[int, ...] = ()
    """Token counts that the engine pads a step up to, ascending. Larger steps are not padded."""

    def __post_init__(self) -> None:
        for name in ("fixed_seconds", "kv_seconds_per_token", "draft_kv_seconds_per_token", "ragged_seconds"):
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
        self, *, requests: Any, tokens: ArrayLike, context_tokens: Any, drafts: Any = True, trims: Any = False
    ) -> NDArray[np.float64]:
        """The step's time. The arguments broadcast, and `context_tokens` is summed over the requests."""
        rest = self.fixed_seconds + self.requests(requests) + self.kv_seconds_per_token * context_tokens
        rest = rest + drafts * self.draft_seconds(requests=requests, context_tokens=context_tokens)
        return rest + trims * self.ragged_seconds + self.verify(self.padded(tokens) if self.buckets else tokens)

    def draft_seconds(self, *, requests: Any, context_tokens: Any) -> NDArray[np.float64]:
        return self.draft(requests) + self.draft_kv_seconds_per_token * context_tokens

    @property
    def prices_drafts(self) -> bool:
        return self.draft.seconds[-1] > 0 or self.draft_kv_seconds_per_token > 0

    def with_assumed_draft(self) -> Self:
        """For a table of whole steps: take the draft pass to be a fixed share of the smallest."""
        if self.prices_drafts:
            return self
        smallest = float(self.seconds(requests=1, tokens=1, context_tokens=0))
        draft = min(tuning.GUESSED_DRAFT_SHARE * smallest, self.fixed_seconds)
        return replace(self, fixed_seconds=self.fixed_seconds - draft, draft=Curve((0,), (draft,)))


def guessed_cost() -> CostModel:
    """For a start with nothing measured. Only its shape matters, since the first timed step rescales it."""
    step = CostModel(
        fixed_seconds=_GUESSED_STEP, verify=Curve((0, 1), (0.0, _GUESSED_STEP * tuning.GUESSED_TOKEN_SHARE))
    )
    return step.with_assumed_draft()
