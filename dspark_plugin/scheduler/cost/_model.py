"""How long a step takes, by requests, tokens and context."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dspark_plugin.scheduler import _tuning as tuning
from dspark_plugin.scheduler.cost._graphs import Graphs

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
class CostModel(Graphs):
    """Seconds for one step, which never fall as it grows:

        fixed + requests(R) + verify(padded tokens) + kv · context + attention · pairs + eager + ragged
              + sampling · tokens of requests that sample
              + draft(requests that draft · share of their slots filled) · (1 − shortlist_saving, if it is in use)
              + draft_kv · their context + draft_eager + draft_sampling · those that sample
              + tree, if the drafts branch

    Each lookup that runs adds `lookup_seconds` to that.

    A request and a token are priced apart, because one more draft token of a request that is already in
    the batch reads no more KV cache. It does attend to that context, and makes a pair with each token of it.
    """

    fixed_seconds: float = 0.0
    requests: Curve = Curve()
    verify: Curve = Curve()
    draft: Curve = Curve()
    kv_seconds_per_token: float = 0.0
    draft_kv_seconds_per_token: float = 0.0
    attention_seconds_per_pair: float = 0.0
    ragged_seconds: float = 0.0
    """What a step pays for trimming its blocks at all."""
    eager_seconds: float = 0.0
    draft_eager_seconds: float = 0.0
    """What each model's pass pays once it is too large for its graphs."""
    sampling_seconds_per_token: float = 0.0
    draft_sampling_seconds_per_request: float = 0.0
    """What sampling adds to greedy decoding: the filters and the draw, over the whole vocabulary."""
    lookup_seconds: float = 0.0
    """What one lookup, such as the search for copies, adds to a step."""
    tree_seconds: float = 0.0
    """What a step pays for building trees, attending within them and keeping their accepted paths."""
    shortlist_saving: float = tuning.GUESSED_SHORTLIST_SAVING

    def __post_init__(self) -> None:
        for name in (each.name for each in fields(self) if each.type is float):
            if not 0 <= getattr(self, name) < np.inf:
                raise ValueError(f"{name!r} must be finite and not negative")
        if self.shortlist_saving > tuning.MAX_SHORTLIST_SAVING:
            raise ValueError(f"'shortlist_saving' must be at most {tuning.MAX_SHORTLIST_SAVING}")

    def seconds(
        self,
        *,
        requests: Any,
        tokens: ArrayLike,
        context_tokens: Any,
        drafts: Any = True,
        trims: Any = False,
        sampled: Any = 0.0,
        slot_share: float = 1.0,
    ) -> NDArray[np.float64]:
        """The arguments broadcast. `context_tokens` is summed over the requests, of which `drafts` and `sampled` are
        shares.
        """
        return self.seconds_as_run(
            requests, context_tokens, drafts, trims, *self.as_run(tokens, requests), sampled, slot_share
        )

    def seconds_as_run(
        self,
        requests: Any,
        context_tokens: Any,
        drafts: Any,
        trims: Any,
        padded: Any,
        eager: Any,
        sampled: Any = 0.0,
        slot_share: Any = 1.0,
        shortlisted: Any = 0.0,
    ) -> NDArray[np.float64]:
        rest = self.fixed_seconds + self.requests(requests) + self.kv_seconds_per_token * context_tokens
        rest = rest + self.draft_seconds(
            requests=drafts * requests,
            context_tokens=drafts * context_tokens,
            sampled=sampled,
            slot_share=slot_share,
            shortlisted=shortlisted,
        )
        each = self.attention_seconds_per_pair * context_tokens / requests + self.sampling_seconds_per_token * sampled
        return rest + trims * self.ragged_seconds + eager * self.eager_seconds + each * padded + self.verify(padded)

    def draft_seconds(
        self, *, requests: Any, context_tokens: Any, sampled: Any = 0.0, slot_share: Any = 1.0, shortlisted: Any = 0.0
    ) -> NDArray[np.float64]:
        """A pass that fills half of its slots has the rows of half as many whole blocks."""
        blocks = requests * slot_share
        rest = self.draft_kv_seconds_per_token * context_tokens + self.drafts_eagerly(blocks) * self.draft_eager_seconds
        rest = rest + self.draft_sampling_seconds_per_request * sampled * blocks
        return (requests > 0) * (1 - self.shortlist_saving * shortlisted) * self.draft(blocks) + rest

    @cached_property
    def shortlisted(self) -> Self:
        """For a drafter whose every pass uses the shortlist."""
        seconds = tuple([(1 - self.shortlist_saving) * each for each in self.draft.seconds])
        return replace(self, draft=Curve(self.draft.at, seconds), shortlist_saving=0.0)

    @property
    def prices_sampling(self) -> bool:
        return self.sampling_seconds_per_token + self.draft_sampling_seconds_per_request > 0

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
