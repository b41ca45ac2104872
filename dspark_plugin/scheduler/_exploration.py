"""Exploration: which doubt is worth a step that is not the best known."""

import math
from collections.abc import Callable

import numpy as np

from dspark_plugin.scheduler import _tuning as tuning
from dspark_plugin.scheduler._forecast import Floats


class Exploration:
    """One budget for every trial, whether it asks about a cost, the text or a fault.

    A choice is tried when its doubt outweighs what it would lose. A doubt is one over the evidence, so a choice that is
    nearly the best is tried often and a poor one seldom. Each loss is a debt, which makes all doubts weigh less until
    the budget has repaid it.
    """

    def __init__(self) -> None:
        self._debt = 0.0  # steps
        self._chosen_at = 0
        self._spare_is_next = False

    def write_off(self) -> None:
        """A debt that was run up for an alarm must not keep the server from seeing that the fault is gone.

        So no more is kept than leaves a request's greatest doubt worth a trial that loses a few steps.
        """
        self._debt = min(self._debt, tuning.TRIAL_DEBT_STEPS * math.log(tuning.REQUEST_MEMORY_STEPS / math.e))

    def choose(
        self,
        step: int,
        tokens: Floats,
        seconds: Floats,
        usual: int,
        doubts: Callable[[], Floats],
        spare: Callable[[], tuple[int, float]],
    ) -> int:
        """`spare` is a choice with its own doubt, for when no other is worth a trial, or another had the last turn.

        A debt seldom clears while requests come and go, so that doubt may borrow too.
        """
        if (waited := step - self._chosen_at) < tuning.STEPS_BETWEEN_TRIALS:
            return usual
        self._debt, self._chosen_at = max(self._debt - waited * tuning.TRIAL_SHARE, 0.0), step
        # A model that was badly wrong must not put the trial that would correct it out of reach.
        losses = np.minimum(seconds / seconds[usual] - tokens / tokens[usual], tuning.TRIAL_DEBT_STEPS)
        worth = tuning.DOUBT_STEPS * math.exp(-self._debt / tuning.TRIAL_DEBT_STEPS)
        choice = int((worth * doubts() - losses).argmax())
        its_turn, self._spare_is_next = choice == usual or self._spare_is_next, choice != usual
        if its_turn:
            wanted, doubt = spare()
            if wanted != usual and (not self._debt or worth * doubt > losses[wanted]):
                choice, self._spare_is_next = wanted, False
        self._debt += max(float(losses[choice]), 0.0)
        return choice
