"""The kinds of step that the plugin adds to an engine, and what is left to the controller once one is turned off."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from dspark_plugin.runtime import serving
from dspark_plugin.runtime.serving import Drill
from dspark_plugin.scheduler import Abilities, Drafting, DraftPass, Options

SEEDED, PLAIN, TRIMMED, COPIES, WIDE, RESTING = "seeded", "plain", "trimmed", "copies", "wide", "resting"
SHORTLIST, SHORT, TREES = "shortlist", "short", "trees"
# Triton compiles a kernel apart for an integer that is 1, a multiple of 16, or neither. So the budgets are all three.
_TRIMS = Drill(0.9, most_drafts=16), Drill(0.7), Drill(most_drafts=1)


@dataclass(frozen=True)
class StepKind:
    name: str
    drills: tuple[Drill, ...]
    """Its steps, in order."""
    tokens: int
    """The most that a request has in one of them, anchor included."""


def kinds_of(abilities: Abilities, options: Options) -> Iterator[StepKind]:
    """Those that these options can lead to. Each comes after any that it builds on."""
    block_size, ragged, lengths = abilities.block_size, abilities.ragged, _lengths(abilities)
    whole = block_size + 1
    yield StepKind(SEEDED, (serving.WHOLE,) * 2, whole)
    if abilities.may_skip_drafter and 0 in lengths:
        # The drafter then catches up. With one length, it may also run in a step that is as narrow as a plain one.
        yield StepKind(PLAIN, (serving.PLAIN, serving.PLAIN, serving.WHOLE if ragged else Drill(0.0)), 1)
    if options.never_drafts:
        return
    if ragged:
        yield StepKind(TRIMMED, (*_TRIMS, Drill(0.0)), whole)
    else:
        for length in lengths:
            if 0 < length < block_size:
                yield StepKind(_length_name(length), (Drill(length / block_size),) * 3, length + 1)
    if abilities.copy_size:
        yield StepKind(COPIES, (Drill(copy=True), Drill(copy=True, draft=False), Drill(copy=True)), whole)
    if abilities.max_lookup_slots > block_size:
        wide = Drill(copy=True, wide=True)
        trims = [replace(drill, copy=True, wide=True) for drill in _TRIMS] * ragged
        yield StepKind(WIDE, (wide, replace(wide, draft=False), wide, *trims), abilities.copy_size + 1)
    if abilities.may_rest and ragged and abilities.may_skip_drafter and options.may_choose:
        yield StepKind(RESTING, (Drill(0.7, rests=True), Drill(rests=True), Drill(rests=True, copy=True)), whole)
    if abilities.has_shortlist:
        shortlisted = Drill(light_pass=DraftPass(block_size, shortlisted=True))
        yield StepKind(SHORTLIST, (shortlisted, replace(shortlisted, rests=True)), whole)
    if short := [Drill(light_pass=each) for each in abilities.light_passes if each.slots < block_size]:
        yield StepKind(SHORT, (*short, replace(short[0], copy=True)), whole)
    if abilities.trees:
        # The second step's tree is made up. Each later step shows whether the one before kept the right path.
        smallest, *_ = trees = [Drill(copy=True, wide=True, tree_nodes=size.nodes) for size in abilities.trees]
        light_pass = DraftPass(block_size, shortlisted=True) if abilities.has_shortlist else None
        drills = replace(smallest, light_pass=light_pass), trees[-1], smallest, serving.WHOLE
        yield StepKind(TREES, drills, abilities.trees[-1].nodes + 1)


def without(abilities: Abilities, turned_off: Collection[str]) -> Abilities:
    left = replace(
        abilities,
        drafting=Drafting.ALWAYS if PLAIN in turned_off else abilities.drafting,
        may_rest=abilities.may_rest and RESTING not in turned_off,
        copy_size=0 if COPIES in turned_off else abilities.copy_size,
        may_widen=abilities.may_widen and WIDE not in turned_off,
        may_drop_upkeep=abilities.may_drop_upkeep and PLAIN not in turned_off,
        trees=() if {TREES, PLAIN} & {*turned_off} else abilities.trees,
        light_passes=tuple(
            each
            for each in abilities.light_passes
            if not (SHORTLIST in turned_off and each.shortlisted)
            and not (SHORT in turned_off and each.slots < abilities.block_size)
        ),
    )
    longest = max(left.block_size, left.max_lookup_slots)
    lengths = tuple(each for each in _lengths(abilities) if _length_name(each) not in turned_off and each <= longest)
    return left if abilities.ragged or lengths == _lengths(abilities) else replace(left, lengths=lengths)


def _lengths(abilities: Abilities) -> tuple[int, ...]:
    """With none listed, a batch may verify any length."""
    any_length = range(max(abilities.block_size, abilities.max_lookup_slots) + 1)
    return abilities.lengths if abilities.lengths and not abilities.ragged else tuple(any_length)


def _length_name(length: int) -> str:
    return f"length {length}" if length else PLAIN
