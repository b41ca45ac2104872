"""What an engine tells the planner before a step."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from dspark_plugin.scheduler import DraftPass
from dspark_plugin.scheduler.confidence import Kind

_OPT_OUT_KEY = "dspark"
_DORMANT = "dspark-dormant:"


def dormant_salt(cache_salt: str | None) -> str:
    """A dormant request leaves holes in the drafter's cache. With this salt, only other dormant ones can hit them."""
    return _DORMANT + (cache_salt or "")


def declines_drafts(extra_arguments: Mapping[str, Any] | None) -> bool:
    """Whether a request has opted out. An engine's schema may have turned its false into a number or a word."""
    return extra_arguments is not None and str(extra_arguments.get(_OPT_OUT_KEY)).lower() in ("false", "0", "0.0")


class Block(NamedTuple):
    """How a request's block was made."""

    drafted: bool
    light_pass: DraftPass | None
    lookups: tuple[str, ...]
    is_filled: bool
    """If not, no source wrote its slots, though lookups may have been scored."""


@dataclass(slots=True, eq=False)
class Request:
    """The planner's record of a request. An adapter makes one when the request joins, and keeps it with the request."""

    id: Hashable
    kind: int = Kind.GREEDY.value
    declines_drafts: bool = False
    is_dormant: bool = False
    """The drafter's cache is not kept for it."""
    prompt: Sequence[int] = ()
    answer: Sequence[int] = ()
    """The engine's own list, which grows as the request takes its tokens."""
    cached_tokens: int | None = None
    """Of the prompt, what the prefix cache had. The planner clears this once it has counted the request."""
    own_tokens: frozenset[int] | None = None
    """Its own part of the shortlist, once that has been needed."""
    block: Block | None = None
    """In an engine that drafts at a step's end, the block that it holds. It has none before its first step."""

    @classmethod
    def of(
        cls,
        id: Hashable,
        *,
        greedy: bool,
        constrained: bool,
        extra_arguments: Mapping[str, Any] | None,
        cache_salt: str | None = None,
        **text: Any,
    ) -> Self:
        """`text` is the `prompt`, the `answer` and the `cached_tokens`."""
        kind, is_dormant = Kind.of(greedy=greedy, constrained=constrained), (cache_salt or "").startswith(_DORMANT)
        return cls(id, kind.value, declines_drafts(extra_arguments), is_dormant, **text)


class Batch(NamedTuple):
    """Each sequence has an entry for each request."""

    requests: tuple[Request, ...]
    contexts: Sequence[int]
    """The tokens that are already in the KV cache."""
    follows_on: bool = True
    """If not, the engine may have idled since its last step."""
    new_tokens: tuple[int, ...] | None = None
    """The tokens of this step that are no drafts. By default each request decodes, and so has 1."""
    held_slots: tuple[int, ...] | None = None
    """In an engine that drafts at a step's end, the slots that it has scheduled for verification."""
    prefill_passes: int = 0
    """Those that only prefilled, since the engine's last step that decoded."""


class SharedStep(NamedTuple):
    """The part of a plan that data-parallel ranks must agree on."""

    requests: int
    """Those that decode on the rank whose plan it is."""
    length: int
    draft: bool


class StepLimits(NamedTuple):
    """What the engine cannot do in this one step. A plan keeps within them."""

    max_drafts: int | None = None
    max_lookup_slots: int = 0
    """For each request, in the next blocks. A lookup may always fill as many slots as the drafter."""
    may_branch: bool = False
    may_exclude_requests: bool = True
    """If not, one request that declines drafts leaves the whole batch without them."""
    may_pad: bool = True
    """If not, a step in the ragged graphs of a block's width must verify whole blocks."""
    has_plain_graphs: bool = False
    """A plain step does not take those ragged graphs."""
    shared: SharedStep | None = None
    """What this step must do, because other ranks take it too."""
