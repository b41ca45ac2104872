"""A step as the planner offers it and the controller plans it. Drafts are counted without anchor or bonus token."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from dspark_plugin.scheduler import _tuning as tuning
from dspark_plugin.scheduler._abilities import DraftPass, TreeSize
from dspark_plugin.scheduler.cost import Load, StepSample, Timing


@dataclass(frozen=True, kw_only=True, slots=True)
class StepShape:
    """What the host knows before a step is launched. It holds no confidence, so no budget can depend on one."""

    requests: int
    ids: Sequence[Hashable]
    """Of the requests that decode. An id says only which request is which."""
    blocks: int
    """The number of requests that hold drafts."""
    max_drafts: int
    """The most drafts that this step may verify."""
    prefill_tokens: int = 0
    context_tokens: int = 0
    """Tokens already in the KV cache, summed over the requests."""
    contexts: Sequence[int] | None = None
    """The same for each of `ids`. By default all have the mean."""
    sampled: float = 0.0
    """The share of the requests that are not greedy."""
    max_lookup_slots: int = 0
    """The most slots that a lookup may fill in the next blocks. It may always fill as many as the drafter."""
    may_branch: bool = False
    """Every request of this step can verify a tree."""
    undrafted: int = 0
    """Of the `blocks`, the number for which the drafter did not run."""
    declining: frozenset[Hashable] = frozenset()
    """Of the `ids`, those that have asked for no drafts."""
    dormant: frozenset[Hashable] = frozenset()
    """Of the `ids`, those that the drafter cannot draft for, since its cache is not kept for them."""
    joined_tokens: int = 0
    joined_cached_tokens: int = 0
    """The prompts of the requests that are new in this step, and what the prefix cache had of them."""
    shortlist_loss: float = 1.0
    """The share of the accepted length that drafting from the shortlist is estimated to lose."""
    seconds_between_steps: float = 0.0
    """What the engine spends outside its decode steps for each of them, however many tokens they give."""
    spare_tokens: int = 0
    """Of the steps to come: the drafts that each can verify in the padding that its prefill will leave."""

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

    @property
    def sizes(self) -> tuple[int, ...]:
        """Two steps with the same sizes and contexts have the same budgets, at the same prices."""
        return self.requests, self.blocks, self.max_drafts, self.prefill_tokens, self.undrafted, self.spare_tokens

    def mostly_prefills(self, drafts: Any) -> Any:
        """With so many drafts verified, the step's time says little about decoding. It takes an array too."""
        return self.prefill_tokens >= tuning.MOST_PREFILL_SHARE * (len(self.ids) + drafts + self.prefill_tokens)

    @classmethod
    def decoding(
        cls, ids: Sequence[Hashable], block_size: int, context_tokens: int | Sequence[int], sampled: float = 0.0
    ) -> Self:
        """A step in which every request holds a whole block, and none prefills. Contexts may come summed."""
        return cls(
            requests=len(ids),
            ids=ids,
            blocks=len(ids),
            max_drafts=len(ids) * block_size,
            context_tokens=sum(context_tokens) if isinstance(context_tokens, Sequence) else context_tokens,
            contexts=context_tokens if isinstance(context_tokens, Sequence) else None,
            sampled=sampled,
        )

    def steady(self, block_size: int) -> Self:
        """The steps to come, in which each of this step's decoding requests holds a block of that size.

        If none decodes yet, they are the steps of one request that is not yet known.
        """
        ids = self.ids or [None]
        context_tokens = (self.context_tokens + self.prefill_tokens * (not self.ids)) * len(ids) // self.requests
        steady = self.decoding(ids, block_size, self.contexts or context_tokens, self.sampled)
        if self.seconds_between_steps or self.spare_tokens:
            return replace(steady, seconds_between_steps=self.seconds_between_steps, spare_tokens=self.spare_tokens)
        return steady

    def with_blocks_of(self, plan: "Plan") -> Self:
        """For a step in which every request holds a block: the same step, with the blocks that this plan makes."""
        if not plan.lookup_slots:
            return self.without_blocks(len(plan.resting))
        undrafted = len(plan.resting) if plan.draft else self.blocks
        return replace(self, max_drafts=self.blocks * plan.lookup_slots, undrafted=undrafted)

    def without_blocks(self, count: int) -> Self:
        """For a step in which every request holds a block: the same step, if so many requests hold none."""
        blocks = self.blocks - count
        return replace(self, blocks=blocks, max_drafts=self.max_drafts // self.blocks * blocks) if count else self


class ExpectedGain(NamedTuple):
    """Of a step, before any correction."""

    drafts: bool
    """The drafter made any of its blocks."""
    gain_per_round: float


@dataclass(frozen=True, kw_only=True, slots=True)
class Plan:
    """How much a step verifies, and how the next blocks are made.

    The next blocks are this step's own, except in an engine that drafts at a step's end.
    """

    budget: int
    """The drafts to verify, over the whole batch."""
    length: int | None = None
    """Where the batch cannot be ragged, the one verify length of every request."""
    cap_only: bool = False
    """Run whole blocks through the target, and let the budget limit only what is accepted."""
    draft: bool = True
    """Run the drafter."""
    light_pass: DraftPass | None = None
    """With none, its pass is the engine's own."""
    resting: frozenset[Hashable] = frozenset()
    """The requests that are left out of its pass."""
    lookups: tuple[str, ...] = ()
    """The lookups that search each request's text."""
    lookup_slots: int = 0
    """The slots of a block that a lookup may fill. With 0, lookups are only scored for what they would have gained."""
    tree: TreeSize | None = None
    """Each request verifies a tree of this size. Its block is then made only to be compared with that."""
    slot_price: float = 0.0
    """What one more verified slot costs, as a share of a token."""
    max_requests: int | None = None
    """Admit no request while this many are running."""
    admits_dormant: bool = False
    """The drafter's cache will not be kept for requests that arrive from now on."""
    forecast: ExpectedGain | None = field(default=None, compare=False)

    def verifying(self, share: float, shape: StepShape, *, ragged: bool) -> Self:
        """This plan, with the budget nearest to that share of the step's drafts."""
        # With one length for the batch, the budget moves by one draft for each request.
        stride = 1 if ragged else max(shape.blocks, 1)
        strides = math.floor(min(share, 1) * math.ceil(shape.max_drafts / stride) + 0.5)
        return replace(self, budget=min(strides * stride, shape.max_drafts), length=None if ragged else strides)


def untimed_sample(
    shape: StepShape,
    plan: Plan,
    *,
    blocks: int,
    as_planned: bool = True,
    slot_share: float = 1.0,
    shortlisted: bool = False,
) -> StepSample:
    """What a step's time will be a sample of. The drafter ran for so many `blocks`, and filled that share of each."""
    anchors = len(shape.ids)
    drafts = shape.max_drafts if plan.cap_only else plan.budget
    requests, tokens = shape.requests, anchors + drafts + shape.prefill_tokens
    timing = Timing.DECODE if as_planned else Timing.OTHER
    if shape.prefill_tokens and shape.mostly_prefills(drafts):
        requests, tokens, timing = anchors, anchors + drafts, Timing.PREFILL
    is_uneven = drafts < shape.max_drafts or shape.blocks < anchors
    if plan.tree:
        tokens, is_uneven = plan.tree.tokens(anchors), False
    return StepSample(
        requests=requests,
        tokens=tokens,
        prompt_tokens=0 if timing is Timing.PREFILL else max(anchors + shape.prefill_tokens - requests, 0),
        context_tokens=shape.context_tokens * requests // shape.requests,
        drafted=blocks / max(anchors, 1),
        sampled=shape.sampled,
        slot_share=slot_share,
        shortlisted=shortlisted,
        branched=plan.tree is not None,
        trimmed=plan.length is None and blocks + drafts > 0 and is_uneven,
        seconds=0.0,
        timing=timing,
    )
