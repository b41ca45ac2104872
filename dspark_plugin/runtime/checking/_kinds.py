"""The kinds of step that the plugin adds to an engine, and what is left to the controller once one is turned off."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

from dspark_plugin.runtime import serving
from dspark_plugin.runtime.serving import Drill
from dspark_plugin.scheduler import Drafting, Options

SEEDED, PLAIN, TRIMMED, COPIES, WIDE, RESTING = "seeded", "plain", "trimmed", "copies", "wide", "resting"
# Triton compiles a kernel apart for an integer that is 1, a multiple of 16, or neither. So the budgets are all three.
_TRIMS = Drill(0.9, most_drafts=16), Drill(0.7), Drill(most_drafts=1)


@dataclass(frozen=True)
class StepKind:
    name: str
    drills: tuple[Drill, ...]
    """Its steps, in order."""
    tokens: int
    """The most that a request has in one of them, anchor included."""


@dataclass(frozen=True, kw_only=True)
class Abilities:
    """What a launch can do. But for the first and the last, these are arguments of its controller."""

    block_size: int
    ragged: bool
    drafting: Drafting
    lengths: tuple[int, ...] = ()
    may_rest: bool = False
    copy_size: int = 0
    wide: bool = False
    """A copy may be longer than a block."""

    @property
    def for_controller(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("ragged", "drafting", "lengths", "may_rest", "copy_size")}

    def kinds(self, options: Options) -> Iterator[StepKind]:
        """Those that these options can lead to. Each comes after any that it builds on."""
        block, whole, may_skip = self.block_size, self.block_size + 1, self.drafting is not Drafting.ALWAYS
        only_plain = options.policy == "plain" and not options.control
        yield StepKind(SEEDED, (serving.WHOLE,) * 2, whole)
        if may_skip and 0 in self._lengths:
            # The drafter then catches up. With one length, it may also run in a step that is as narrow as a plain one.
            yield StepKind(PLAIN, (serving.PLAIN, serving.PLAIN, serving.WHOLE if self.ragged else Drill(0.0)), 1)
        if only_plain:
            return
        if self.ragged:
            yield StepKind(TRIMMED, (*_TRIMS, Drill(0.0)), whole)
        else:
            for length in self._lengths:
                if 0 < length < block:
                    yield StepKind(_length_name(length), (Drill(length / block),) * 3, length + 1)
        if self.copy_size:
            yield StepKind(COPIES, (Drill(copy=True), Drill(copy=True, draft=False), Drill(copy=True)), whole)
        if self.wide:
            wide = Drill(copy=True, wide=True)
            trims = [replace(drill, copy=True, wide=True) for drill in _TRIMS] * self.ragged
            yield StepKind(WIDE, (wide, replace(wide, draft=False), wide, *trims), self.copy_size + 1)
        if self.may_rest and self.ragged and may_skip and (options.policy == "auto" or options.control):
            yield StepKind(RESTING, (Drill(0.7, rests=True), Drill(rests=True), Drill(rests=True, copy=True)), whole)

    def without(self, names: Collection[str]) -> Self:
        copy_size = 0 if COPIES in names else self.copy_size
        wide = self.wide and bool(copy_size) and WIDE not in names
        lengths = self.lengths
        if not self.ragged:
            kept = tuple(n for n in self._lengths if _length_name(n) not in names and (wide or n <= self.block_size))
            lengths = lengths if kept == self._lengths else kept
        return replace(
            self,
            drafting=Drafting.ALWAYS if PLAIN in names else self.drafting,
            lengths=lengths,
            may_rest=self.may_rest and RESTING not in names,
            copy_size=copy_size,
            wide=wide,
        )

    @property
    def _lengths(self) -> tuple[int, ...]:
        """With none listed, a batch may verify any length."""
        any_length = range(max(self.block_size, self.copy_size * self.wide) + 1)
        return self.lengths if self.lengths and not self.ragged else tuple(any_length)


def _length_name(length: int) -> str:
    return f"length {length}" if length else PLAIN
