"""A controller that takes the steps that it is told to, so that each kind can be tested in a real server."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np

from dspark_plugin.scheduler import Controller, Plan, StepShape

DRILLS = {
    "plain steps": (None,),
    "trimmed blocks": (0.5,),
    "whole blocks": (1.0,),
    "all three in turn": (None, 1.0, 0.5, 1.0),
}
"""The shares of its drafts that each step verifies, over and over. None drafts nothing."""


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
        if share is None:
            return self._plan(shape, 0.0, draft=not self._freedom.may_skip)
        if self._freedom.lengths:
            share = min(
                (length / self._block_size for length in self._freedom.lengths), key=lambda own: abs(own - share)
            )
        # Where blocks are trimmed, one request in three also stays out of the draft pass.
        resting = frozenset(shape.ids[2::3] if share < 1 and self._freedom.may_rest else ())
        shape = shape if self._drafts_ahead else shape.without_blocks(len(resting))
        return self._plan(shape, share, draft=True, resting=resting)
