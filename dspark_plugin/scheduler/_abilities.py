"""The kinds of step that a launch can take. They are settled at start, and hold while it serves."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

from dspark_plugin.scheduler.confidence import COPY


class Drafting(enum.Enum):
    """When an engine runs the drafter."""

    ALWAYS = enum.auto()
    """In every step, because it cannot leave the draft pass out."""
    AT_START = enum.auto()
    """At the start of the step that verifies the drafts, as SGLang does."""
    AT_END = enum.auto()
    """At the end of the step before, as vLLM does."""


class DraftPass(NamedTuple):
    """A light pass of the drafter: one that does less than the engine's own."""

    slots: int
    shortlisted: bool
    """Its heads cover only the shortlist, and not the whole vocabulary."""


class TreeSize(NamedTuple):
    nodes: int
    """Not counting the anchor."""
    requests: tuple[int, ...]
    """The batch sizes that a step with such trees is padded to, in ascending order. No larger batch can take one."""

    def tokens(self, requests: int) -> int:
        """Those of a step, with its padding. It is 0 if the batch is too large."""
        return next((size for size in self.requests if size >= requests), 0) * (self.nodes + 1)


@dataclass(frozen=True, kw_only=True)
class Abilities:
    block_size: int
    ragged: bool
    """The requests of one step may verify different numbers of drafts."""
    drafting: Drafting = Drafting.ALWAYS
    has_drafter: bool = True
    """If not, only lookups draft. A block is then just the width of a step that is not wide."""
    lengths: tuple[int, ...] = ()
    """If the batch cannot be ragged and only some verify lengths have graphs, those lengths, in ascending order."""
    may_rest: bool = False
    """Single requests can be left out of the draft pass."""
    copy_size: int = 0
    """The most slots that a lookup may fill, or 0 if the launch runs no lookups."""
    may_widen: bool = True
    """A lookup may fill more slots than the drafter does, if the `copy_size` has room for that."""
    lookups: tuple[str, ...] = (COPY,)
    """The names of the draft sources that need no model. They run only if there is a `copy_size`."""
    wide_buckets: tuple[int, ...] = ()
    """Token counts of the ragged graphs for wide steps, in which a request may hold more drafts than a block."""
    light_passes: tuple[DraftPass, ...] = ()
    trees: tuple[TreeSize, ...] = ()
    drafts_stepwise: bool = False
    """Each slot takes a pass of the drafter, as with MTP and EAGLE. So a short pass saves time at any load."""
    vocab_size: int = 0
    """That of the shortlist's heads, if any pass has them."""
    may_drop_upkeep: bool = False
    """A step whose requests are all dormant can leave the drafter's cache unwritten."""

    @property
    def has_shortlist(self) -> bool:
        return DraftPass(self.block_size, shortlisted=True) in self.light_passes

    @property
    def may_skip_drafter(self) -> bool:
        return self.drafting is not Drafting.ALWAYS

    @property
    def usable_lookups(self) -> tuple[str, ...]:
        return self.lookups if self.copy_size else ()

    @property
    def max_lookup_slots(self) -> int:
        return self.copy_size if self.may_widen else min(self.copy_size, self.block_size)

    @property
    def max_draft_length(self) -> int:
        return max(self.block_size, self.copy_size)
