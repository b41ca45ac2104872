"""What an adapter tells the controller of a verified step. It holds no token."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dspark_plugin.scheduler.confidence import Kind, Trace, copy_logits
from dspark_plugin.scheduler.cost import StepSample

Counts = NDArray[np.integer]  # [rounds]
Flags = NDArray[np.bool_]  # [rounds]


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


@dataclass(frozen=True, kw_only=True, slots=True)
class Outcome:
    """The rounds of one step, after verification. A round with nothing proposed is a plain one."""

    ids: Sequence[Hashable]
    proposed: Counts
    verify_lens: Counts
    accepted: Counts
    confidence_logits: NDArray[np.floating] | None = None  # [rounds, block_size]; the drafter's, before calibration
    kinds: Counts | None = None  # by default all are greedy
    caps: Counts | None = None  # the most that could be accepted, if not `verify_lens`
    contexts: Counts | None = None  # tokens before the round, prompt included
    room: Counts | None = None  # tokens that the request's limit on length still allowed
    copies: Copies | None = None
    timed: Sequence[StepSample] = ()
    """Steps whose times have come in, this one or earlier ones."""
    overruns: int = 0
    """Requests that had already ended. An engine that plans ahead runs each for one more step, which is no round."""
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
        filled = np.where(copies.chosen & (copies.matched > 0), self.proposed, copies.drafted * copies.block_size)
        return replace(self, copies=copies, proposed=np.maximum(np.minimum(filled, self.proposed), self.verify_lens))

    @property
    def delivered(self) -> int:
        """The tokens that reach the requests. A block that passes a limit on length is cut there."""
        tokens = self.accepted + 1
        return int((tokens if self.room is None else np.minimum(tokens, self.room)).sum())

    @property
    def label_lens(self) -> Counts:
        """The slots that could have been accepted."""
        return self.verify_lens if self.caps is None else self.caps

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
            return self.label_lens, self.accepted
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
        return np.maximum(own, 1) * found, np.where(own, self.accepted, copies.copy_hit) * found

    def copied(self, size: int) -> Trace | None:
        """The rounds for which a copy was looked for, if any."""
        if self.copies is None or not (rows := self.copies.looked).any():
            return None
        known, right = self.copy_labels()
        return Trace(copy_logits(self.copies.matched[rows], size), known[rows], right[rows], self._kinds[rows])

    @property
    def _kinds(self) -> Counts:
        return np.zeros(len(self.proposed), dtype=np.intp) if self.kinds is None else self.kinds


def _arrays(record: Any) -> list[str]:
    return [name for name in record.__slots__ if name != "ids" and isinstance(getattr(record, name), np.ndarray)]


def _joined(records: Sequence[Any]) -> dict[str, Any]:
    return {name: np.concatenate([getattr(each, name) for each in records]) for name in _arrays(records[0])}
