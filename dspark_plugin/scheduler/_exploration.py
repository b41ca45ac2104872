"""Exploration: when a step that is not the best known is worth taking, for what it will show."""

import math

import numpy as np

from dspark_plugin.scheduler import _tuning as tuning
from dspark_plugin.scheduler._menu import Choice, Menu
from dspark_plugin.scheduler._step import StepShape
from dspark_plugin.scheduler._watchdog import Watchdog
from dspark_plugin.scheduler.cost import LiveCost


class Exploration:
    """One allowance pays for every trial, whether it asks about a step's time, the text or a fault.

    A choice is tried when the doubt about it outweighs what it would lose. A doubt is one over the evidence, so a
    choice that is nearly the best is tried often and a poor one seldom. Each loss is a debt, which makes all doubts
    weigh less until the allowance has repaid it.
    """

    def __init__(self, watchdog: Watchdog) -> None:
        self._watchdog = watchdog
        self._debt_steps = 0.0
        self._considered_at = 0
        self._plain_is_next = False
        self._tried_plain_at = 0
        self._menu_with_no_trial: Menu | None = None

    def is_due(self, step: int, menu: Menu) -> bool:
        """Doubts grow slowly. So once no trial is worth it, none is considered until the next review."""
        return menu is not self._menu_with_no_trial and step - self._considered_at >= tuning.STEPS_BETWEEN_TRIALS

    def trial(
        self,
        step: int,
        menu: Menu,
        shape: StepShape,
        *,
        drafter_doubt: float,
        tree_doubt: float,
        live_cost: LiveCost | None,
    ) -> Choice | None:
        """The time of a step that mostly prefills teaches nothing. A trial can then ask only about the text."""
        if shape.mostly_prefills(menu.best.budget):
            live_cost = None
        self._debt_steps = max(self._debt_steps - (step - self._considered_at) * tuning.TRIAL_SHARE, 0.0)
        self._considered_at = step
        if self._watchdog.acceptance.never_worked:
            self._debt_steps = min(self._debt_steps, tuning.MAX_DEBT_BEFORE_AN_ALARM_STEPS)
        tokens, best, doubts = menu.tokens, menu.best_row, np.zeros(len(menu.tokens))
        revealing_rows = menu.rows_that_label_all
        if menu.rules_out_drafter:
            probe, would_gain = self._probe(menu, live_cost.pace if live_cost else 1.0)
            revealing_rows = slice(probe, probe + 1)
            tokens = tokens if would_gain else menu.tokens_if_drafts_gain_nothing()
        elif live_cost:
            doubts = menu.doubts_about_times(live_cost)
            if shape.prefill_tokens:
                doubts[shape.mostly_prefills(menu.budgets)] = 0
        if tree_rows := menu.tree_rows:  # only a tree can show what trees would add
            doubts[tree_rows] += tree_doubt * (not menu.best.candidate.tree)
        if not menu.best.candidate.drafts:  # only a draft pass can show what the drafter would gain
            doubts[revealing_rows] += drafter_doubt * self._watchdog.suspicion
        losses = np.minimum(menu.seconds / menu.seconds[best] - tokens / tokens[best], tuning.MAX_TRIAL_LOSS_STEPS)
        doubt_worth = tuning.DOUBT_STEPS * math.exp(-self._debt_steps / tuning.TRIAL_DEBT_STEPS)
        row = int((doubt_worth * doubts - losses).argmax())

        # The reported speed-up rests on the times of plain steps. Until there are enough, they get every second trial.
        is_plains_turn, self._plain_is_next = row == best or self._plain_is_next, row != best
        is_plains_turn &= not shape.mostly_prefills(0)
        if is_plains_turn and live_cost and (plain := menu.plain_row) is not None and plain != best:
            timed = live_cost.sample_worth * live_cost.times_known(menu.full.priced.shape.load)[0]
            # A debt seldom clears while requests come and go, so these steps may borrow too.
            affordable = not self._debt_steps or doubt_worth * tuning.PLAIN_SAMPLES / max(timed, 1) > losses[plain]
            has_waited = (step - self._tried_plain_at) * tuning.TRIAL_SHARE > losses[plain]
            if timed < (tuning.PLAIN_SAMPLES if has_waited else tuning.PROMPT_PLAIN_SAMPLES) and affordable:
                row, self._plain_is_next, self._tried_plain_at = plain, False, step
        self._debt_steps += max(float(losses[row]), 0.0)
        self._menu_with_no_trial = menu if row == best else None
        return None if row == best else menu.choice(row)

    def _probe(self, menu: Menu, pace: float) -> tuple[int, bool]:
        """During an alarm: the row that can show whether the fault is still there, and whether its gain would count."""
        latency = self._watchdog.latency
        if not latency.over:
            return menu.rows_that_label_all.start, False
        row = menu.full.priced.best_with_drafts
        step_seconds = menu.seconds[row] - menu.full.priced.shape.seconds_between_steps
        return row, step_seconds * pace <= latency.limit_seconds
