"""The one mutable object that an adapter calls on each step."""

import logging
import math

import numpy as np

from dspark_plugin._options import Options
from dspark_plugin.confidence._calibration import Calibration
from dspark_plugin.cost._model import CostModel
from dspark_plugin.scheduler._allocation import survival
from dspark_plugin.scheduler._budget import best_budget
from dspark_plugin.scheduler._forecast import Forecast
from dspark_plugin.scheduler._step import Outcome, Plan, StepShape

logger = logging.getLogger(__name__)


class Controller:
    """Chooses each step's verify budget.

    `plan` takes no confidences and `observe` only verified rounds, so no budget can depend on the
    block that it cuts. That is why the output keeps the target's distribution.
    """

    def __init__(self, *, options: Options, calibration: Calibration, cost: CostModel | None, ragged: bool) -> None:
        """`cost` may be None under `fixed`. Unless `ragged`, every request gets the same length."""
        self.calibration = calibration
        self.cost = cost
        self._options = options
        self._ragged = ragged
        self._forecast = Forecast(len(calibration.scale), ragged=ragged)

    def plan(self, shape: StepShape) -> Plan:
        if not (shape.blocks and shape.max_drafts):
            return Plan(budget=0, length=None if self._ragged else 0)
        # Choice i is i drafts in all or, with one length for the batch, i drafts for each request.
        stride = 1 if self._ragged else shape.blocks
        last = math.ceil(shape.max_drafts / stride)
        budgets = np.minimum(np.arange(last + 1) * stride, shape.max_drafts)
        if self._options.policy == "fixed":
            choice = math.floor(self._options.budget_fraction * last + 0.5)
        else:
            assert self.cost is not None
            choice = best_budget(shape, budgets, self._forecast.gains(shape.blocks, budgets), self.cost)
        return Plan(
            budget=int(budgets[choice]),
            length=None if self._ragged else choice,
            cap_only=self._options.policy == "cap-accept",
        )

    def observe(self, outcome: Outcome) -> None:
        """Take in a verified step. It may arrive some steps late."""
        if outcome.confidence_logits is not None:
            logits = outcome.confidence_logits[outcome.proposed > 0]
            self._forecast.update(survival(self.calibration.confidences(logits)))


class GuardedController:
    """Keeps a controller's errors away from requests: each is counted, and the first is logged."""

    def __init__(self, controller: Controller) -> None:
        self.controller = controller
        self.errors = 0

    def plan(self, shape: StepShape) -> Plan | None:
        """None stands for stock behaviour: verify every draft."""
        try:
            plan = self.controller.plan(shape)
            if not 0 <= plan.budget <= shape.max_drafts:
                raise ValueError(f"{plan} does not fit {shape}")
        except Exception:
            self._note_error()
            return None
        return plan

    def observe(self, outcome: Outcome) -> None:
        try:
            self.controller.observe(outcome)
        except Exception:
            self._note_error()

    def _note_error(self) -> None:
        self.errors += 1
        if self.errors == 1:
            logger.exception(
                "The DSpark controller failed. Output stays exact: a step with no plan verifies every draft. "
                "Further errors are only counted, in dspark_controller_errors_total."
            )
