"""A controller that takes the steps that it is told to, so that each kind can be tested in a real server."""

import itertools
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dspark_plugin.scheduler import Controller, Plan, StepShape

DRILLS: dict[str, tuple[float | tuple[float, bool] | None, ...]] = {
    "plain steps": (None,),
    "trimmed blocks": (0.5,),
    "whole blocks": (1.0,),
    "all three in turn": (None, 1.0, 0.5, 1.0),
    "copies": ((1.0, True), (0.5, False), (0.25, True), None, (1.0, False)),
}
"""The shares of its drafts that each step verifies, over and over. None drafts nothing.

With copies, a share comes with whether the drafter runs too.
"""


def choose_drill(path: Path, drill: str) -> None:
    """The file holds one byte, which the server maps into its memory."""
    with path.open("r+b" if path.exists() else "wb") as file:
        file.write(bytes([list(DRILLS).index(drill)]))


class DrilledController(Controller):
    def __init__(self, drill_file: Path, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._chosen = np.memmap(drill_file, np.uint8, "r")
        self._drills = [itertools.cycle(shares) for shares in DRILLS.values()]

    def plan(self, shape: StepShape) -> Plan:
        share = next(self._drills[self._chosen[0]])
        always_drafts, blocks = not self._freedom.may_skip, Plan(budget=0)
        if share is None:
            return self._plan(shape, 0.0, Plan(budget=0, draft=always_drafts))
        if isinstance(share, tuple):
            share, draft = share
            if self._copies:
                reach = max(shape.reach, self._block_size)
                blocks = Plan(budget=0, draft=draft or always_drafts, copy=True, reach=reach)
        # Where blocks are trimmed, one request in three also stays out of the draft pass.
        if share < 1 and self._freedom.may_rest and blocks.draft:
            blocks = replace(blocks, resting=frozenset(shape.ids[2::3]))
        shape = shape if self._drafts_ahead else shape.under(blocks)
        return self._plan(shape, self._in_a_graph(shape, share), blocks)
