"""The room that padding leaves for drafts in steps which also prefill.

A busy vLLM server has a prompt in most steps. Such a step is padded up to its graph wherever it happens to end, so it
has room for drafts even if the decoding requests alone would fill a graph exactly.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

from dspark_plugin.scheduler import _tuning as tuning
from dspark_plugin.scheduler._step import StepShape


class SparePadding:
    def __init__(self) -> None:
        self._tokens = 0.0
        """In the mean of recent steps, beyond the padding that each would have had without its prefill."""

    def count_step(self, shape: StepShape, buckets: Sequence[int]) -> None:
        """`buckets` are the token counts of the graphs."""
        added = 0
        if shape.prefill_tokens and shape.ids:
            added = _padding(shape.anchors + shape.prefill_tokens, buckets) - _padding(shape.anchors, buckets)
        self._tokens += (added - self._tokens) / tuning.PREFILL_MEMORY_STEPS

    def given_to(self, shape: StepShape) -> StepShape:
        """For pricing the steps to come. A step that is about to run is priced by its own size."""
        return replace(shape, spare_tokens=int(self._tokens)) if self._tokens >= 1 else shape


def _padding(tokens: int, buckets: Sequence[int]) -> int:
    """`Graphs.padded` knows this too, but takes many NumPy calls, and this runs in most steps of a busy server."""
    place = bisect_left(buckets, tokens)
    return buckets[place] - tokens if place < len(buckets) else 0
