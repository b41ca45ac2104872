"""What an engine really runs for a step: the graph that it pads the step up to, or none."""

from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray


@dataclass(frozen=True, kw_only=True)
class Graphs:
    """All sizes ascend. An engine without graphs has none, and then no step is padded or falls off their end."""

    buckets: tuple[int, ...] = ()
    """Token counts of the graphs that take requests of any lengths."""
    bucket_requests: int | None = None
    """The most requests that those hold."""
    widths: dict[int, tuple[int, ...]] = field(default_factory=dict)
    """Request counts of the graphs for batches whose requests all have so many tokens, anchor included."""
    draft_requests: int | None = None
    """The most requests that the drafter's graphs hold."""

    def with_graphs(self, graphs: "Graphs") -> Self:
        return replace(self, **{each.name: getattr(graphs, each.name) for each in fields(Graphs)})

    @cached_property
    def _sizes(self) -> dict[int, NDArray[np.int64]]:
        """By width, with the buckets under 0. Each ends in a 0, on which a search past the largest lands."""
        return {
            width: np.array([*counts, 0]) * max(width, 1) for width, counts in [(0, self.buckets), *self.widths.items()]
        }

    def graph_tokens(self, tokens: ArrayLike, requests: Any = 0) -> NDArray[np.int64]:
        """The size of the graph that takes a step, or 0 if none does."""
        tokens, found = np.asarray(tokens), np.zeros((), np.int64)
        for width, sizes in self._sizes.items():
            if width:
                own = sizes[sizes[:-1].searchsorted(width * requests)]
                found = np.where((tokens == width * requests) & (own > 0), own, found)
            else:
                found = sizes[sizes[:-1].searchsorted(tokens)] * (requests <= (self.bucket_requests or np.inf))
        return found

    def as_run(self, tokens: ArrayLike, requests: Any = 0) -> tuple[Any, Any]:
        """A step's tokens with their padding, and whether the step is past the graphs' end."""
        if not (self.buckets or self.widths):
            return np.asarray(tokens), False
        in_graph = self.graph_tokens(tokens, requests)
        return np.maximum(tokens, in_graph), in_graph == 0

    def padded(self, tokens: ArrayLike, requests: Any = 0) -> NDArray[np.int64]:
        return self.as_run(tokens, requests)[0]

    def drafts_eagerly(self, requests: Any) -> Any:
        return requests > (self.draft_requests or np.inf)
