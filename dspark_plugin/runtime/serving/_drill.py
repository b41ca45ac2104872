"""A controller that takes the steps that it is told to. The check at start and `dspark doctor --serve` both use it."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from dspark_plugin.runtime.serving._graphs import TREE_NODES
from dspark_plugin.scheduler import Abilities, Controller, Drafting, DraftPass, Options, Plan, StepShape
from dspark_plugin.scheduler.confidence import Calibration


@dataclass(frozen=True)
class Drill:
    """One step. The engine takes as much of it as it is able to."""

    share: float = 1.0
    """Of the drafts, the part that is verified."""
    most_drafts: int | None = None
    """A limit on their number, where a batch may be ragged."""
    draft: bool = True
    copy: bool = False
    wide: bool = False
    """A copy may be longer than the drafter's block."""
    rests: bool = False
    """One request in three stays out of the draft pass."""
    light_pass: DraftPass | None = None
    tree_nodes: int = 0
    """Verify trees of this size."""


PLAIN, WHOLE = Drill(0.0, draft=False), Drill()
_TRIMMED, _WIDE = Drill(0.5, rests=True), Drill(copy=True, wide=True)

DRILLS: dict[str, tuple[Drill, ...]] = {
    "plain steps": (PLAIN,),
    "trimmed blocks": (_TRIMMED,),
    "whole blocks": (WHOLE,),
    "all three in turn": (PLAIN, WHOLE, _TRIMMED, WHOLE),
    "copies": (
        _WIDE,
        replace(_WIDE, share=0.5, draft=False),
        replace(_WIDE, share=0.25, rests=True),
        PLAIN,
        replace(_WIDE, draft=False),
    ),
    "trees": (*(replace(_WIDE, tree_nodes=nodes) for nodes in TREE_NODES), PLAIN, _TRIMMED),
}
"""The doctor's. Each is taken over and over."""


def choose_drill(path: Path, drill: str) -> None:
    """The file holds one byte, which the server maps into its memory."""
    with path.open("r+b" if path.exists() else "wb") as file:
        file.write(bytes([list(DRILLS).index(drill)]))


def drills_chosen_in(path: Path) -> Callable[[], Drill]:
    chosen, cycles = np.memmap(path, np.uint8, "r"), [itertools.cycle(drills) for drills in DRILLS.values()]
    return lambda: next(cycles[chosen[0]])


class DrilledController(Controller):
    def __init__(
        self, next_drill: Callable[[], Drill], *, options: Options, calibration: Calibration, abilities: Abilities
    ) -> None:
        super().__init__(options=options, calibration=calibration, cost=None, abilities=abilities)
        self._next_drill = next_drill

    def plan(self, shape: StepShape) -> Plan:
        drill, allowed = self._next_drill(), self._allowed
        if drill == PLAIN:
            return self._finished(Plan(budget=0, draft=not allowed.may_skip_drafter), 0.0, shape)
        blocks = Plan(budget=0)
        if drill.copy and self._lookups:
            slots = max(shape.max_lookup_slots * drill.wide, allowed.block_size)
            draft = drill.draft or not allowed.may_skip_drafter
            blocks = Plan(budget=0, draft=draft, lookups=allowed.lookups, lookup_slots=slots)
        if blocks.draft and drill.light_pass in allowed.light_passes:
            blocks = replace(blocks, light_pass=drill.light_pass)
        trees = (size for size in allowed.trees if size.nodes == drill.tree_nodes and size.tokens(shape.anchors))
        if shape.may_branch and (size := next(trees, None)):
            blocks = replace(blocks, tree=size)
        if drill.rests and blocks.draft and allowed.may_rest and allowed.ragged and allowed.may_skip_drafter:
            blocks = replace(blocks, resting=frozenset(shape.ids[2::3]))
        if self.abilities.drafting is not Drafting.AT_END:
            shape = shape.with_blocks_of(blocks)
        share = drill.share and self._with_graph(drill.share, shape)
        if drill.most_drafts is not None and allowed.ragged:
            share = min(share, drill.most_drafts / max(shape.max_drafts, 1))
        return self._finished(blocks, share, shape)
