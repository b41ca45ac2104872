"""How much of each block the reference decoder verifies."""

from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from dspark_plugin.scheduler import (
    Controller,
    Options,
    Outcome,
    Plan,
    StepShape,
    allocate,
    early_stop,
    survival,
    threshold,
)
from dspark_plugin.scheduler.confidence import COPY_SIZE, Calibration
from dspark_plugin.scheduler.cost import CostModel, Graphs, LiveCost

Lengths = NDArray[np.intp]  # [requests]
Choice = tuple[NDArray[np.bool_], Lengths, Lengths]
"""Which requests take their copy, the drafts to verify, and the most that may be accepted."""


class Policy(Protocol):
    def cut(self, shape: StepShape, confidence_logits: NDArray[np.float64]) -> tuple[Lengths, Lengths]:
        """For each request: the drafts to verify, and the most that may be accepted."""

    def choose(
        self, shape: StepShape, confidence_logits: NDArray[np.float64], matched: Lengths, copy_lengths: Lengths
    ) -> Choice:
        """The same where each request has a copy too, after a match of so many tokens."""
        return np.zeros(shape.requests, bool), *self.cut(shape, confidence_logits)

    def observe(self, outcome: Outcome) -> None:
        """Take in the verified round."""
        return None

    @property
    def copies(self) -> bool:
        return False


@dataclass(frozen=True)
class Controlled(Policy):
    """The engines' policies, through the engines' controller."""

    controller: Controller

    def cut(self, shape: StepShape, confidence_logits: NDArray[np.float64]) -> tuple[Lengths, Lengths]:
        plan = self.controller.plan(shape)
        lengths = allocate(survival(self.controller.calibration.confidences(confidence_logits)), plan.budget)
        return np.full_like(lengths, confidence_logits.shape[1]) if plan.cap_only else lengths, lengths

    def choose(
        self, shape: StepShape, confidence_logits: NDArray[np.float64], matched: Lengths, copy_lengths: Lengths
    ) -> Choice:
        if not self.copies:
            return super().choose(shape, confidence_logits, matched, copy_lengths)
        plan = self.controller.plan(replace(shape, reach=max(COPY_SIZE, confidence_logits.shape[1])))
        copied, confidences = self.controller.sources.blocks(
            shape, plan, confidence_logits, matched, None, copy_lengths
        )
        lengths = allocate(survival(confidences), plan.budget, np.where(copied, copy_lengths, confidences.shape[1]))
        return copied, lengths, lengths

    def observe(self, outcome: Outcome) -> None:
        self.controller.observe(outcome)

    @property
    def copies(self) -> bool:
        return self.controller.sources.copies is not None


class WholeCopies(Controlled):
    """The controller's choice of source, with every block verified whole: what drafts give if verifying is free."""

    def choose(
        self, shape: StepShape, confidence_logits: NDArray[np.float64], matched: Lengths, copy_lengths: Lengths
    ) -> Choice:
        block_size = confidence_logits.shape[1]
        plan = Plan(budget=0, copy=True, reach=max(COPY_SIZE, block_size))
        copied, _ = self.controller.sources.blocks(shape, plan, confidence_logits, matched)
        lengths = np.where(copied, copy_lengths, block_size)
        return copied, lengths, lengths

    @classmethod
    def learning(cls, block_size: int) -> Self:
        cost, identity = LiveCost(None, block_size=block_size, graphs=Graphs()), Calibration.identity(block_size)
        size = max(COPY_SIZE, block_size)
        return cls(Controller(options=Options(), calibration=identity, cost=cost, ragged=True, copy_size=size))

    def observe(self, outcome: Outcome) -> None:
        self.controller.sources.count_step(outcome)
        self.controller.sources.learn(outcome, 0.0, learns=True)


@dataclass(frozen=True)
class Threshold(Policy):
    calibration: Calibration
    at_least: float

    def cut(self, shape: StepShape, confidence_logits: NDArray[np.float64]) -> tuple[Lengths, Lengths]:
        lengths = threshold(self.calibration.confidences(confidence_logits), self.at_least)
        return lengths, lengths


@dataclass(frozen=True)
class EarlyStop(Policy):
    calibration: Calibration
    cost: CostModel

    def cut(self, shape: StepShape, confidence_logits: NDArray[np.float64]) -> tuple[Lengths, Lengths]:
        def steps_per_second(tokens: int) -> float:
            return 1 / float(
                self.cost.seconds(requests=shape.requests, tokens=tokens, context_tokens=shape.context_tokens)
            )

        lengths = early_stop(survival(self.calibration.confidences(confidence_logits)), steps_per_second)
        return lengths, lengths
