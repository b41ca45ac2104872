"""Keeping a controller's errors away from requests."""

import logging
from collections.abc import Callable

from dspark_plugin.scheduler import Controller, Outcome, Plan, StepShape

logger = logging.getLogger(__name__)

Watchers = dict[str, Callable[[Outcome], None]]


class GuardedController:
    """Each error is counted, and the first is logged."""

    def __init__(self, controller: Controller, watchers: Watchers | None = None) -> None:
        """`watchers` are shown each outcome after the controller."""
        self.controller = controller
        self.watchers = watchers or {}
        self.errors = self._taken = 0
        self._blind = self._logged = False

    def plan(self, shape: StepShape) -> Plan | None:
        """None stands for stock behaviour: verify every draft."""
        if self._blind:
            return None
        try:
            plan = self.controller.plan(shape)
            if not 0 <= plan.budget <= max(shape.max_drafts, plan.reach * shape.blocks):
                raise ValueError(f"{plan} does not fit {shape}")
        except Exception:
            self._note_error()
            return None
        return plan

    def observe(self, outcome: Outcome) -> None:
        self._blind = True  # a controller that cannot observe would go on with what it last knew
        if outcome.failed:  # the worker has logged why
            self.errors += 1
            return
        try:
            self.controller.observe(outcome)
            self._blind = False
            for watcher in self.watchers.values():
                watcher(outcome)
        except Exception:
            self._note_error()

    def take_errors(self) -> int:
        """The errors since this was last asked."""
        fresh, self._taken = self.errors - self._taken, self.errors
        return fresh

    def _note_error(self) -> None:
        self.errors += 1
        if not self._logged:
            self._logged = True
            logger.exception(
                "The DSpark controller failed. Output stays exact: a step with no plan verifies every draft. "
                "Further errors are only counted, in dspark_controller_errors_total."
            )
