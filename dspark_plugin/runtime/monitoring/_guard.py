"""Keeping a controller's errors away from requests."""

import logging
import time
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from dspark_plugin.scheduler import Controller, Options, Outcome, Plan, StepShape

logger = logging.getLogger(__name__)

Watchers = dict[str, Callable[[Outcome], None]]


class GuardedController:
    """All that an adapter asks of the controller. Each error is counted, and the first is logged."""

    def __init__(self, controller: Controller, watchers: Watchers | None = None) -> None:
        """`watchers` are shown each outcome after the controller."""
        self.controller = controller
        self.watchers = watchers or {}
        self.errors = self._taken = 0
        self._blind = self._logged = False
        self.planning_seconds = 0.0
        """The host's time in all plans so far."""

    @property
    def options(self) -> Options:
        return self.controller.options

    @property
    def calibrations(self) -> tuple[NDArray[np.floating], NDArray[np.floating] | None]:
        """The drafter's table, and that of copies if the launch has them. Both are stored, so this cannot fail."""
        sources = self.controller.sources
        return sources.drafter.calibration.table, sources.copies.calibration.table if sources.copies else None

    def plan(self, shape: StepShape) -> Plan | None:
        """None stands for stock behaviour: verify every draft."""
        if self._blind:
            return None
        try:
            started = time.perf_counter()
            plan = self.controller.plan(shape)
            self.planning_seconds += time.perf_counter() - started
            if not 0 <= plan.budget <= max(shape.max_drafts, plan.reach * shape.blocks):
                raise ValueError(f"{plan} does not fit {shape}")
        except Exception:
            self._note_error()
            return None
        return plan

    def shifts(self, shape: StepShape, plan: Plan | None) -> NDArray[np.floating] | None:
        """[anchors, 2]: each request's log-odds for its drafts and its copy. None if the device is to add none."""
        if plan is None or not (plan.reach or (plan.draft and plan.length is None)):
            return None
        try:
            return self.controller.sources.shifts(shape.ids, shape.each_context)
        except Exception:
            self._note_error()
            return None

    def steer(self, options: Options) -> bool:
        """Returns whether the controller took them."""
        try:
            self.controller.steer(options)
        except Exception:
            self._note_error()
            return False
        return True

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
