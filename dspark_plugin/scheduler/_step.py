"""What passes between an adapter and the controller. Drafts are counted without anchor or bonus token."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from dspark_plugin.scheduler import _tuning as tuning
from dspark_plugin.scheduler.confidence import Trace
from dspark_plugin.scheduler.cost import StepSample, Timing


@dataclass(frozen=True, kw_only=True, slots=True)
class StepShape:
    """What the host knows before a step is launched. It holds no confidence, by design."""

    requests: int
    ids: Sequence[Hashable]
    """Of the requests that decode. An id says only which request is which."""
    blocks: int
    """Requests that hold drafts."""
    max_drafts: int
    """The most drafts that this step may verify."""
    prefill_tokens: int = 0
    context_tokens: int = 0
    """Tokens already in the KV cache, summed over the requests."""
    contexts: Sequence[int] | None = None
    """The same for each of `ids`. By default all have the mean."""

    @property
    def anchors(self) -> int:
        """Each request that decodes sends one anchor token through the target."""
        return len(self.ids)

    @property
    def each_context(self) -> Sequence[int]:
        return self.contexts or [self.context_tokens // self.requests] * self.anchors

    @classmethod
    def decoding(cls, ids: Sequence[Hashable], block_size: int, context_tokens: int | Sequence[int]) -> Self:
        """A step in which every request holds a whole block, and none prefills. Contexts may come summed."""
        contexts, total = (
            (context_tokens, sum(context_tokens)) if isinstance(context_tokens, Sequence) else (None, context_tokens)
        )
        count = len(ids)
        return cls(
            requests=count,
            ids=ids,
            blocks=count,
            max_drafts=count * block_size,
            context_tokens=total,
            contexts=contexts,
        )

    def ahead(self, block_size: int) -> Self:
        """Such a step of this one's decoding requests. With none, it is of one request that is not yet known."""
        ids = self.ids or [None]
        prefilled = (self.context_tokens + self.prefill_tokens * (not self.ids)) * len(ids) // self.requests
        return self.decoding(ids, block_size, self.contexts or prefilled)

    def without_blocks(self, count: int) -> Self:
        """Of a step that `decoding` made: the same, if so many requests do not draft."""
        blocks = self.blocks - count
        return replace(self, blocks=blocks, max_drafts=self.max_drafts // self.blocks * blocks) if count else self


@dataclass(frozen=True, kw_only=True, slots=True)
class Plan:
    budget: int
    """Drafts to verify, over the whole batch."""
    length: int | None = None
    """Where the batch cannot be ragged: the one verify length of every request."""
    cap_only: bool = False
    """Run whole blocks through the target, and let the budget limit only what is accepted."""
    draft: bool = True
    """Run the drafter: for this step or, in an engine that drafts at a step's end, for the next."""
    resting: frozenset[Hashable] = frozenset()
    """Requests that are left out of that draft pass."""
    max_requests: int | None = None
    """Admit no request while this many are running."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Outcome:
    """The rounds of one step, after verification. A round with nothing proposed is a plain one."""

    ids: Sequence[Hashable]  # [rounds]
    proposed: NDArray[np.integer]  # [rounds]
    verify_lens: NDArray[np.integer]  # [rounds]
    accepted: NDArray[np.integer]  # [rounds]
    confidence_logits: NDArray[np.floating] | None = None  # [rounds, block_size], before calibration
    kinds: NDArray[np.integer] | None = None  # [rounds]; by default all are greedy
    caps: NDArray[np.integer] | None = None  # [rounds]; the most that could be accepted, if not `verify_lens`
    contexts: NDArray[np.integer] | None = None  # [rounds]; tokens before the round, prompt included
    timed: Sequence[StepSample] = ()
    """Steps whose times have come in, this one or earlier ones."""
    overruns: int = 0
    """Requests that had already ended. An engine that plans ahead runs each for one more step, which is no round."""
    replayed: bool = False
    """The target's pass was a replayed graph."""
    failed: bool = False
    """The plugin's work on the device failed, so confidences may be missing or stale."""

    @property
    def label_lens(self) -> NDArray[np.integer]:
        """The slots that could have been accepted."""
        return self.verify_lens if self.caps is None else self.caps

    def drafted(self) -> Trace | None:
        """The rounds that had a block, if any did and its confidences are known."""
        if self.confidence_logits is None or not (count := np.count_nonzero(self.proposed)):
            return None
        rows = slice(None) if count == len(self.proposed) else self.proposed > 0
        return Trace(
            logits=self.confidence_logits[rows],
            verify_lens=self.label_lens[rows],
            accepted=self.accepted[rows],
            kinds=np.zeros(count, dtype=np.intp) if self.kinds is None else self.kinds[rows],
        )


def untimed_sample(shape: StepShape, plan: Plan | None, *, blocks: int, as_planned: bool = True) -> StepSample:
    """What a step's time will be a sample of. `blocks` were drafted for it."""
    drafts = shape.max_drafts if plan is None or plan.cap_only else plan.budget
    requests, tokens = shape.requests, shape.anchors + drafts + shape.prefill_tokens
    timing = Timing.DECODE if as_planned else Timing.OTHER
    if shape.prefill_tokens >= tuning.MOST_PREFILL_SHARE * tokens:
        requests, tokens, timing = shape.anchors, shape.anchors + drafts, Timing.PREFILL
    ragged = plan is not None and plan.length is None
    return StepSample(
        requests=requests,
        tokens=tokens,
        context_tokens=shape.context_tokens * requests // shape.requests,
        drafted=blocks / max(shape.anchors, 1),
        trimmed=ragged and blocks > 0 and (drafts < shape.max_drafts or blocks < shape.anchors),
        seconds=0.0,
        timing=timing,
    )
