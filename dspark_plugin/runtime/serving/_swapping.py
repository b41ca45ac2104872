"""Putting another drafter into a running server, and going back if it does worse."""

import logging
from typing import Protocol

from dspark_plugin.runtime.monitoring import MetricUpdates
from dspark_plugin.scheduler import Controller, DrafterRecord, Outcome
from dspark_plugin.support import InputError

logger = logging.getLogger(__name__)

_STEPS_BETWEEN_JUDGEMENTS = 8


class Weights(Protocol):
    """The drafter's, on every rank that shares this scheduler's steps. Each call comes between two steps."""

    def stage(self, name: object) -> None:
        """Read and check them, and change nothing."""

    def apply(self) -> None: ...

    def go_back(self) -> None: ...


class DrafterSwap:
    """Every rank that has a scheduler has one. Only the rank that plans is shown outcomes, and so judges."""

    def __init__(self, weights: Weights, *, may_salt: bool) -> None:
        """A server that shares its KV cache with others must keep its requests' salts as they are."""
        self._weights, self._may_salt = weights, may_salt
        self.name: str | None = None
        """As it was asked for. None is the drafter of the launch."""
        self.must_go_back = False
        self.controller: Controller | None = None
        self._needs_evidence = False
        """Too few of this drafter's tokens have been judged since it was swapped in, or back."""
        self._staged: str | None = None
        self._record = DrafterRecord()
        self._earlier_rate: tuple[float, float] | None = None
        self._before: tuple[str | None, int] | None = None
        """The last drafter's name and number, while the server can go back to it."""
        self._number = self._swaps = self._rollbacks = self._steps = 0
        self._is_on_trial = False

    def change(self, name: object, apply: bool) -> None:
        """Call it once without `apply` first, which reads and checks the weights."""
        (self._apply if apply else self._check)(name)

    def _check(self, name: object) -> None:
        self._staged = None
        self._weights.stage(name)
        self._staged = str(name)

    def _apply(self, name: object) -> None:
        if self._staged is None or name != self._staged:
            raise InputError("another change of the drafter came between. Try again")
        staged, self._staged = self._staged, None
        self._weights.apply()
        self._earlier_rate = self._record.rate() or self._earlier_rate
        self._before, self._swaps = (self.name, self._number), self._swaps + 1
        self._start_serving(staged, self._swaps, is_on_trial=True)

    def observe(self, outcome: Outcome) -> None:
        self._record.observe(outcome)
        self._steps += 1
        if self._steps % _STEPS_BETWEEN_JUDGEMENTS:
            return
        if self._needs_evidence and self._record.rate() is not None:
            self._ask_for_evidence(False)
        if self._is_on_trial and not self.must_go_back:
            self.must_go_back = self._record.is_worse_than(self._earlier_rate)
            self._is_on_trial = self.must_go_back or not self._record.is_full
            if self.must_go_back or not self._is_on_trial:
                now, before = (
                    f"{each[0]:.0%}" if each else "too few to tell"
                    for each in (self._record.rate(), self._earlier_rate)
                )
                verdict = "goes back from" if self.must_go_back else "keeps"
                logger.warning(
                    "DSpark %s the drafter %r. Drafts that were right: %s, and before it %s.",
                    verdict,
                    self.name,
                    now,
                    before,
                )

    def go_back(self) -> None:
        """A second call does nothing."""
        if self._before is not None:
            self._weights.go_back()
            self._start_serving(*self._before, is_on_trial=False)
            self._before, self._rollbacks = None, self._rollbacks + 1

    def _start_serving(self, name: str | None, number: int, *, is_on_trial: bool) -> None:
        """Running requests still have the last drafter's cache of their text, so they say little of this one."""
        self.name, self._number, self._is_on_trial, self.must_go_back = name, number, is_on_trial, False
        self._record = DrafterRecord(leave_out=self._record.running)
        self._ask_for_evidence(True)

    def _ask_for_evidence(self, wanted: bool) -> None:
        self._needs_evidence = wanted
        if self.controller:
            self.controller.follow_swap(is_new=wanted)

    def salted(self, cache_salt: str | None) -> str | None:
        """The prefix cache holds the drafter's keys and values too. So each drafter gets a part of it of its own."""
        return f"dspark-drafter-{self._number}:{cache_salt or ''}" if self._number and self._may_salt else cache_salt

    def gauges(self) -> MetricUpdates:
        values = {"swaps": self._swaps, "rollbacks": self._rollbacks, "on_trial": self._is_on_trial}
        return {f"dspark_drafter_{name}": float(value) for name, value in values.items()}
