"""What the controller is told of a verified step. It holds no token."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from operator import attrgetter
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dspark_plugin.scheduler._abilities import DraftPass
from dspark_plugin.scheduler._step import ExpectedGain
from dspark_plugin.scheduler.confidence import ACCEPTED, Kind, Trace, lookup_logits
from dspark_plugin.scheduler.cost import StepSample

Counts = NDArray[np.integer]  # [rounds]
Flags = NDArray[np.bool_]  # [rounds]

_NO_LIMIT = np.iinfo(np.int32).max


@dataclass(frozen=True, kw_only=True, slots=True)
class Proposals:
    """What one lookup proposed in each round of a step."""

    searched: Flags
    matched: Counts
    """The length of the match that the proposal follows, or 0 if there was none."""
    lengths: Counts
    """Its slots before its first stop token."""
    chosen: Flags
    """The round's block was this proposal."""
    first_was_right: Flags
    """Its first token came next. That needs no verifying, so it is also known of a proposal that was not chosen."""
    joined_at: Counts | int = 0
    """The slot at which the lookup took the block over from the drafter, with another proposal, or else 0."""
    joined_match: Counts | int = 0
    joined_lengths: Counts | int = 0
    """Where it did, these are that proposal's `matched` and `lengths`."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Outcome:
    """The rounds of one step, after verification. A round with nothing proposed is a plain one."""

    ids: Sequence[Hashable]
    proposed: Counts
    verify_lens: Counts
    accepted: Counts
    """By the target, whether or not the answer had room for them."""
    confidence_logits: NDArray[np.floating] | None = None
    """[rounds, block_size]: the drafter's, before calibration."""
    kinds: Counts | None = None
    """By default all are greedy."""
    caps: Counts | None = None
    """The most that could be accepted, if that is not `verify_lens`."""
    contexts: Counts | None = None
    """The tokens before the round, prompt included."""
    room: Counts | None = None
    """The tokens that the answer had left, by its limit on length or because it ended in this round."""
    lookups: Mapping[str, Proposals] = field(default_factory=dict)
    """By name, for those that ran."""
    drafter_slots: Counts | None = None
    """The slots that the drafter filled, or 0 where it did not run. By default they are the `proposed`."""
    first_draft_was_right: Flags | None = None
    """It is given only with lookups."""
    tree_nodes: int = 0
    """If the step verified trees, their size. The fields above are then of the chain that each round would have had,
    as far as the round's tokens show its fate."""
    tree_notes: NDArray[np.float32] | None = None
    """[rounds, MOST_NODES, NODE_NOTES]: the nodes of the largest tree, of which the first were verified."""
    forecast: ExpectedGain | None = None
    timed: Sequence[StepSample] = ()
    """Steps whose times have come in: this one or earlier ones."""
    overruns: int = 0
    """The number of requests that took nothing from this step, and so had no round in it.

    An engine that plans ahead runs each request for a step past its end. It may also throw a request's output away.
    """
    ends_a_request: bool = False
    light_pass: DraftPass | None = None
    dropped_upkeep: bool = False
    replayed: bool = False
    """The target's pass was a replayed graph."""

    @classmethod
    def join(cls, steps: Sequence[Self]) -> Self:
        """The rounds of several steps that have the same `layout`, as if they were of one step."""
        if len(steps) == 1:
            return steps[0]
        return cls(
            ids=[request for step in steps for request in step.ids],
            lookups={name: Proposals(**_joined([step.lookups[name] for step in steps])) for name in steps[0].lookups},
            tree_nodes=steps[0].tree_nodes,
            **_joined(steps),
        )

    @property
    def layout(self) -> tuple[object, ...]:
        """Which of the optional fields this step has."""
        optional = self.confidence_logits, self.kinds, self.caps, self.contexts, self.room, self.drafter_slots
        return *map(type, optional), self.tree_nodes, *self.lookups

    def with_lookups(self, lookups: Mapping[str, Proposals], drafter_slots: Counts, first_was_right: Flags) -> Self:
        """Until now, `proposed` was the slots on offer. The source that was chosen may have filled only some."""
        filled = drafter_slots
        for proposals in lookups.values():
            filled = np.maximum(filled, proposals.lengths * proposals.chosen)
            filled = np.where(proposals.joined_at, proposals.joined_at + proposals.joined_lengths, filled)
        return replace(
            self,
            proposed=np.maximum(np.minimum(filled, self.proposed), self.verify_lens),
            lookups=lookups,
            drafter_slots=drafter_slots,
            first_draft_was_right=first_was_right,
        )

    def with_trees(self, nodes: int, notes: NDArray[np.float32], chain_was_right: Counts) -> Self:
        """`chain_was_right` counts the first slots of each chain that hold the tokens which the round emitted."""
        known = np.minimum(self.proposed, np.count_nonzero(notes[..., ACCEPTED], axis=1) + 1)
        accepted = np.minimum(chain_was_right, known)
        return replace(self, verify_lens=known, accepted=accepted, tree_nodes=nodes, tree_notes=notes)

    def with_short_blocks(self, drafter_slots: Counts) -> Self:
        """The same for a step with no lookups, in which the drafter filled fewer slots than were on offer."""
        return replace(self, proposed=np.maximum(drafter_slots, self.verify_lens), drafter_slots=drafter_slots)

    def as_taken(self, last_tokens: Mapping[int, int]) -> Self:
        """Once the engine has handed out the tokens. `last_tokens` has, by row, how many each request took that ended.

        A request whose output was thrown away took none.
        """
        if not last_tokens:
            return self
        room = np.full(len(self.ids), _NO_LIMIT) if self.room is None else self.room.copy()
        rows = list(last_tokens)
        room[rows] = np.minimum(room[rows], list(last_tokens.values()))
        ended, kept = replace(self, room=room, ends_a_request=True), room > 0
        if kept.all():
            return ended
        return replace(
            ended,
            ids=list(compress(self.ids, kept)),
            lookups={name: Proposals(**_selected(proposals, kept)) for name, proposals in self.lookups.items()},
            overruns=self.overruns + int(np.count_nonzero(~kept)),
            **_selected(ended, kept),
        )

    @property
    def useful_slots(self) -> Counts | None:
        """The slots before the answer's last token. A draft of that token gains nothing, as every round gives one."""
        return None if self.room is None else self.room - 1

    @property
    def gained(self) -> Counts:
        """The accepted drafts that each added a token to the answer."""
        return self.accepted if self.room is None else np.minimum(self.accepted, self.room - 1)

    @property
    def delivered(self) -> int:
        """The tokens that reach the requests."""
        return len(self.accepted) + int(self.really_gained.sum())

    @property
    def really_gained(self) -> Counts:
        """The `gained` of what was verified, which may have been a tree."""
        if self.tree_notes is None:
            return self.gained
        accepted = np.count_nonzero(self.tree_notes[..., ACCEPTED], axis=1)
        return accepted if self.room is None else np.minimum(accepted, self.room - 1)

    @property
    def budgets(self) -> Counts:
        """The slots that could have been accepted."""
        return self.verify_lens if self.caps is None else self.caps

    @property
    def label_lens(self) -> Counts:
        """Of those, the slots that say something of their source. None does past an answer's end, or a proposal's."""
        slots = self.budgets if self.room is None else np.minimum(self.budgets, self.room)
        for proposals in self.lookups.values():
            slots = np.minimum(slots, proposals.lengths, out=slots.copy(), where=proposals.chosen)
            joined_at = proposals.joined_at
            np.minimum(slots, joined_at + proposals.joined_lengths, out=slots, where=joined_at > 0)
        return slots

    @property
    def has_drafts(self) -> Flags:
        """The drafter ran for that round."""
        return (self.proposed if self.drafter_slots is None else self.drafter_slots) > 0

    def looked_up(self, slots: Counts) -> Counts:
        """Of each round's first `slots`, those that a lookup filled. It fills any that lie past the drafter's."""
        return np.maximum(slots - self._drafter_slots_in_block(), 0)

    def drafter_labels(self) -> tuple[Counts, Counts]:
        """For each round, the drafter's slots whose fate is known, and those of them that were right."""
        if self.first_draft_was_right is None:
            known = self.label_lens if self.drafter_slots is None else np.minimum(self.label_lens, self.drafter_slots)
            return known, np.minimum(self.accepted, known)
        verified = np.minimum(self.label_lens, self._drafter_slots_in_block())
        # A sampled draft is accepted more often than it equals the token that came, so only a greedy one is scored so.
        scored = (verified == 0) & self.has_drafts & (self.each_kind == Kind.GREEDY.value)
        return verified + scored, np.minimum(self.accepted, verified) + (scored & self.first_draft_was_right)

    def drafter_rounds(self) -> Trace | None:
        """The rounds for which the drafter ran, if there are any and its confidences are known."""
        if self.confidence_logits is None or not (count := np.count_nonzero(self.has_drafts)):
            return None
        rows = slice(None) if count == len(self.proposed) else self.has_drafts
        known, right = self.drafter_labels()
        return Trace(self.confidence_logits[rows], known[rows], right[rows], self.each_kind[rows])

    def lookup_labels(self, name: str) -> tuple[Counts, Counts]:
        """For each round, that lookup's slots whose fate is known, and those of them that were right."""
        proposals = self.lookups[name]
        verified, found = self.label_lens * proposals.chosen, proposals.matched > 0
        right = np.where(verified, np.minimum(self.accepted, verified), proposals.first_was_right)
        return np.maximum(verified, 1) * found, right * found

    def lookup_rounds(self, name: str, slots: int) -> Trace:
        """The rounds in which that lookup searched."""
        proposals = self.lookups[name]
        rows, (known, right) = proposals.searched, self.lookup_labels(name)
        return Trace(lookup_logits(proposals.matched[rows], slots), known[rows], right[rows], self.each_kind[rows])

    @property
    def each_kind(self) -> Counts:
        return np.zeros(len(self.proposed), dtype=np.intp) if self.kinds is None else self.kinds

    @property
    def each_context(self) -> Counts:
        return np.zeros(len(self.proposed), dtype=np.intp) if self.contexts is None else self.contexts

    def _drafter_slots_in_block(self) -> Counts:
        assert self.drafter_slots is not None
        slots = self.drafter_slots
        for proposals in self.lookups.values():
            slots = np.where(proposals.joined_at, proposals.joined_at, slots * ~proposals.chosen)
        return slots


def _arrays(record: Any) -> list[str]:
    return [name for name in record.__slots__ if name != "ids" and isinstance(getattr(record, name), np.ndarray)]


def _selected(record: Any, rows: Flags) -> dict[str, Any]:
    return {name: getattr(record, name)[rows] for name in _arrays(record)}


def _joined(records: Sequence[Any]) -> dict[str, Any]:
    return {name: np.concatenate(list(map(attrgetter(name), records))) for name in _arrays(records[0])}
