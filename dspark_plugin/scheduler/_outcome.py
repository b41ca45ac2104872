"""What an adapter tells the controller of a verified step. It holds no token."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dspark_plugin.scheduler.confidence import Kind, Trace, copy_logits
from dspark_plugin.scheduler.cost import StepSample

Counts = NDArray[np.integer]  # [rounds]
Flags = NDArray[np.bool_]  # [rounds]

_NO_LIMIT = np.iinfo(np.int32).max


@dataclass(frozen=True, kw_only=True, slots=True)
class Copies:
    """For each round of a step in which copies were looked for."""

    block_size: int
    drafted: Flags
    looked: Flags
    matched: Counts
    """The length of the match, or 0."""
    chosen: Flags
    """The block was the copy. If not, any slots past the drafter's still hold the copy's."""
    copy_hit: Flags
    draft_hit: Flags
    """That source's first token came next. This needs no verifying, so the source that was not chosen has it too."""
    lengths: Counts | None = None
    """The copy's slots before its first stop token. By default it has no such token."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Outcome:
    """The rounds of one step, after verification. A round with nothing proposed is a plain one."""

    ids: Sequence[Hashable]
    proposed: Counts
    verify_lens: Counts
    accepted: Counts  # by the target, whether or not the answer had room for them
    confidence_logits: NDArray[np.floating] | None = None  # [rounds, block_size]; the drafter's, before calibration
    kinds: Counts | None = None  # by default all are greedy
    caps: Counts | None = None  # the most that could be accepted, if not `verify_lens`
    contexts: Counts | None = None  # tokens before the round, prompt included
    room: Counts | None = None  # tokens that the answer had left, by its limit on length or because it ended here
    copies: Copies | None = None
    timed: Sequence[StepSample] = ()
    """Steps whose times have come in, this one or earlier ones."""
    overruns: int = 0
    """Requests that took nothing from this step, which is no round of theirs.

    An engine that plans ahead runs each request for a step past its end. It may also throw a request's output away.
    """
    replayed: bool = False
    """The target's pass was a replayed graph."""
    failed: bool = False
    """The plugin's work on the device failed, so confidences may be missing or stale."""

    @classmethod
    def join(cls, steps: Sequence[Self]) -> Self:
        """The rounds of several steps with the same `parts`, as if of one."""
        if len(steps) == 1:
            return steps[0]
        copies = [step.copies for step in steps if step.copies]
        return cls(
            ids=[request for step in steps for request in step.ids],
            copies=Copies(block_size=copies[0].block_size, **_joined(copies)) if copies else None,
            **_joined(steps),
        )

    @property
    def parts(self) -> list[str]:
        """The arrays that this step has. Only a step with `copies` has those of them."""
        return _arrays(self) + _arrays(self.copies) if self.copies else _arrays(self)

    def with_copies(self, copies: Copies) -> Self:
        """Until now `proposed` was the slots that were offered, of which only some may have been filled."""
        copied = _at_most(self.proposed, copies.lengths) * (copies.chosen & (copies.matched > 0))
        filled = np.maximum(copied, copies.drafted * copies.block_size)
        return replace(self, copies=copies, proposed=np.maximum(np.minimum(filled, self.proposed), self.verify_lens))

    def as_taken(self, last_tokens: Mapping[int, int]) -> Self:
        """Once the engine has handed out the tokens. `last_tokens` has, by row, how many each request took that ended.

        A request whose output was thrown away took none.
        """
        if not last_tokens:
            return self
        room = np.full(len(self.ids), _NO_LIMIT) if self.room is None else self.room.copy()
        rows = list(last_tokens)
        room[rows] = np.minimum(room[rows], list(last_tokens.values()))
        cut, kept = replace(self, room=room), room > 0
        if kept.all():
            return cut
        return replace(
            cut,
            ids=list(compress(self.ids, kept)),
            copies=self.copies and replace(self.copies, **_selected(self.copies, kept)),
            overruns=self.overruns + int(np.count_nonzero(~kept)),
            **_selected(cut, kept),
        )

    @property
    def useful_slots(self) -> Counts | None:
        """The slots before the answer's last token. A draft of that token gains nothing: every round gives one."""
        return None if self.room is None else self.room - 1

    @property
    def gained(self) -> Counts:
        """The accepted drafts that each added a token to the answer."""
        return _at_most(self.accepted, self.useful_slots)

    @property
    def delivered(self) -> int:
        """The tokens that reach the requests."""
        return len(self.accepted) + int(self.gained.sum())

    @property
    def budgets(self) -> Counts:
        """The slots that could have been accepted."""
        return self.verify_lens if self.caps is None else self.caps

    @property
    def label_lens(self) -> Counts:
        """Of those, the ones that say something of their source. Past an answer's end or a copy's, none does."""
        slots = _at_most(self.budgets, self.room)
        if self.copies is None or self.copies.lengths is None:
            return slots
        return np.where(self.copies.chosen, np.minimum(slots, self.copies.lengths), slots)

    @property
    def has_drafts(self) -> Flags:
        """The drafter ran for that round."""
        return self.proposed > 0 if self.copies is None else self.copies.drafted

    def of_copies(self, slots: Counts) -> Counts:
        """Of each round's first `slots`, those that held a copy."""
        assert self.copies is not None
        return np.maximum(slots - self.copies.block_size * (self.copies.drafted & ~self.copies.chosen), 0)

    def drafter_labels(self) -> tuple[Counts, Counts]:
        """The drafter's slots whose fate is known, and those of them that were right."""
        if (copies := self.copies) is None:
            return (known := self.label_lens), np.minimum(self.accepted, known)
        own = np.minimum(self.label_lens, copies.block_size) * (copies.drafted & ~copies.chosen)
        # A sampled draft would be accepted more often than it is the token that came.
        unverified = (own == 0) & copies.drafted & (self._kinds == Kind.GREEDY)
        return own + unverified, np.minimum(self.accepted, own) + (unverified & copies.draft_hit)

    def drafted(self) -> Trace | None:
        """The rounds for which the drafter ran, if any and its confidences are known."""
        if self.confidence_logits is None or not (count := np.count_nonzero(self.has_drafts)):
            return None
        rows = slice(None) if count == len(self.proposed) else self.has_drafts
        known, right = self.drafter_labels()
        return Trace(self.confidence_logits[rows], known[rows], right[rows], self._kinds[rows])

    def copy_labels(self) -> tuple[Counts, Counts]:
        copies = self.copies
        assert copies is not None
        own, found = self.label_lens * copies.chosen, copies.matched > 0
        return np.maximum(own, 1) * found, np.where(own, np.minimum(self.accepted, own), copies.copy_hit) * found

    def copied(self, size: int) -> Trace | None:
        """The rounds for which a copy was looked for, if any."""
        if self.copies is None or not (rows := self.copies.looked).any():
            return None
        known, right = self.copy_labels()
        return Trace(copy_logits(self.copies.matched[rows], size), known[rows], right[rows], self._kinds[rows])

    @property
    def _kinds(self) -> Counts:
        return np.zeros(len(self.proposed), dtype=np.intp) if self.kinds is None else self.kinds


def _at_most(counts: Counts, limits: Counts | None) -> Counts:
    return counts if limits is None else np.minimum(counts, limits)


def _selected(record: Any, rows: Flags) -> dict[str, Any]:
    return {name: getattr(record, name)[rows] for name in _arrays(record)}


def _arrays(record: Any) -> list[str]:
    return [name for name in record.__slots__ if name != "ids" and isinstance(getattr(record, name), np.ndarray)]


def _joined(records: Sequence[Any]) -> dict[str, Any]:
    return {name: np.concatenate([getattr(each, name) for each in records]) for name in _arrays(records[0])}
