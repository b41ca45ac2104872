"""How much of each block the reference decoder verifies."""

import sys
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from dspark_plugin.runtime.device import LOOKUPS
from dspark_plugin.runtime.planning import Planner
from dspark_plugin.scheduler import (
    Abilities,
    Controller,
    Options,
    Plan,
    StepShape,
    TreeSize,
    allocate,
    early_stop,
    survival,
    threshold,
)
from dspark_plugin.scheduler.confidence import COPY_SIZE, Calibration
from dspark_plugin.scheduler.cost import CostModel, Graphs, LiveCost

Lengths = NDArray[np.intp]  # [requests]
Chances = NDArray[np.floating]  # [requests, slots]


def _abilities(block_size: int, options: Options) -> Abilities:
    copy_size = max(COPY_SIZE, block_size) * options.copies
    return Abilities(block_size=block_size, ragged=True, copy_size=copy_size, lookups=tuple(LOOKUPS))


@dataclass(frozen=True)
class Policy:
    """As it stands, one of the engines' policies: their planner sets a budget, which is spent on the best slots."""

    planner: Planner

    @classmethod
    def of(cls, options: Options, calibration: Calibration, cost: CostModel | None) -> "Policy":
        return Policy(_planner(options, calibration, cost))

    def cut(self, plan: Plan, chances: Chances, offered: Lengths, context_tokens: int) -> Lengths:
        """For each request, the most drafts that may be accepted. `offered` are the slots that its block fills."""
        return allocate(survival(chances), plan.budget, offered)


def _planner(options: Options, calibration: Calibration, cost: CostModel | None) -> Planner:
    abilities = _abilities(len(calibration.scale), options)
    return Planner(abilities, Controller(options=options, calibration=calibration, cost=cost, abilities=abilities))


def whole_blocks(calibration: Calibration) -> Planner:
    """For a policy that has no budget, and cuts by the current block's own chances."""
    return _planner(Options(policy="fixed"), calibration, None)


class _WholeProposals(Controller):
    def plan(self, shape: StepShape) -> Plan:
        slots, tree = self.abilities.copy_size, next(iter(self.abilities.trees), None)
        return Plan(budget=shape.blocks * slots, lookups=self.abilities.usable_lookups, lookup_slots=slots, tree=tree)


class WholeCopies(Policy):
    """The controller's choice of source, with every block verified whole: what drafts give if verifying is free."""

    @classmethod
    def learning(cls, block_size: int, *, tree_nodes: int = 0, copy: bool = True) -> Self:
        """With `tree_nodes`, every round verifies a tree of that size."""
        trees = (TreeSize(tree_nodes, (sys.maxsize,)),) * bool(tree_nodes)
        abilities = replace(_abilities(block_size, Options(copy=copy)), trees=trees)
        cost = LiveCost(None, block_size=block_size, graphs=Graphs())
        identity = Calibration.identity(block_size)
        return cls(
            Planner(abilities, _WholeProposals(options=Options(), calibration=identity, cost=cost, abilities=abilities))
        )


@dataclass(frozen=True)
class Threshold(Policy):
    at_least: float

    def cut(self, plan: Plan, chances: Chances, offered: Lengths, context_tokens: int) -> Lengths:
        return threshold(chances, self.at_least)


@dataclass(frozen=True)
class EarlyStop(Policy):
    cost: CostModel

    def cut(self, plan: Plan, chances: Chances, offered: Lengths, context_tokens: int) -> Lengths:
        def steps_per_second(tokens: int) -> float:
            return 1 / float(self.cost.seconds(requests=len(chances), tokens=tokens, context_tokens=context_tokens))

        return early_stop(survival(chances), steps_per_second)
