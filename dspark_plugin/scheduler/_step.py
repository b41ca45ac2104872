"""A step as an adapter offers it and the controller plans it. Drafts are counted without anchor or bonus token."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from dspark_plugin.scheduler import _tuning as tuning
from dspark_plugin.scheduler.cost import Load, StepSample, Timing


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
    sampled: float = 0.0
    """The share of the requests that are not greedy."""
    reach: int = 0
    """The most slots that the next blocks may have, if copies are to pass the drafter's."""
    undrafted: int = 0
    """Of the `blocks`, those for which the drafter did not run."""
    declining: frozenset[Hashable] = frozenset()
    """Of the `ids`, those that have asked for no drafts. The adapter sees to that; the plan only spares the work."""

    @property
    def anchors(self) -> int:
        """Each request that decodes sends one anchor token through the target."""
        return len(self.ids)

    @property
    def load(self) -> Load:
        return Load(self.requests, self.context_tokens, self.sampled)

    @property
    def each_context(self) -> Sequence[int]:
        return self.contexts or [self.context_tokens // self.requests] * self.anchors

    def mostly_prefills(self, drafts: int) -> bool:
        """With so many drafts verified, the step's time says little about decoding."""
        return self.prefill_tokens >= tuning.MOST_PREFILL_SHARE * (self.anchors + drafts + self.prefill_tokens)

    @classmethod
    def decoding(
        cls, ids: Sequence[Hashable], block_size: int, context_tokens: int | Sequence[int], sampled: float = 0.0
    ) -> Self:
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
            sampled=sampled,
        )

    def ahead(self, block_size: int) -> Self:
        """Such a step of this one's decoding requests. With none, it is of one request that is not yet known."""
        ids = self.ids or [None]
        prefilled = (self.context_tokens + self.prefill_tokens * (not self.ids)) * len(ids) // self.requests
        return self.decoding(ids, block_size, self.contexts or prefilled, self.sampled)

    def under(self, plan: "Plan") -> Self:
        """Of a step that `decoding` made: the same, with the blocks that this plan gives it."""
        if not plan.reach:
            return self.without_blocks(len(plan.resting))
        undrafted = len(plan.resting) if plan.draft else self.blocks
        return replace(self, max_drafts=self.blocks * plan.reach, undrafted=undrafted)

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
    copy: bool = False
    """Look for a copy for every request, at the same point."""
    reach: int = 0
    """The slots of each block that may be a copy. With none, copies are only noted for what they would have gained."""
    price: float = 0.0
    """The share of a token that one more verified slot costs."""
    max_requests: int | None = None
    """Admit no request while this many are running."""


def untimed_sample(shape: StepShape, plan: Plan | None, *, blocks: int, as_planned: bool = True) -> StepSample:
    """What a step's time will be a sample of. The drafter ran for so many `blocks`."""
    drafts = shape.max_drafts if plan is None or plan.cap_only else plan.budget
    requests, tokens = shape.requests, shape.anchors + drafts + shape.prefill_tokens
    timing = Timing.DECODE if as_planned else Timing.OTHER
    if shape.mostly_prefills(drafts):
        requests, tokens, timing = shape.anchors, shape.anchors + drafts, Timing.PREFILL
    ragged = plan is not None and plan.length is None
    return StepSample(
        requests=requests,
        tokens=tokens,
        context_tokens=shape.context_tokens * requests // shape.requests,
        drafted=blocks / max(shape.anchors, 1),
        sampled=shape.sampled,
        trimmed=ragged and blocks + drafts > 0 and (drafts < shape.max_drafts or shape.blocks < shape.anchors),
        seconds=0.0,
        timing=timing,
    )
