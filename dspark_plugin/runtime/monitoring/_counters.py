"""The counters of rounds and drafts. Several steps are counted together, which costs the host little more than one."""

import numpy as np

from dspark_plugin.runtime.monitoring._metrics import MetricUpdates
from dspark_plugin.scheduler import Outcome


def count_rounds(outcome: Outcome, slots: int, report: MetricUpdates) -> None:
    """Add to the `report`. `slots` are those of the longest block."""
    rounds = len(outcome.proposed)
    report["dspark_rounds_total"] += rounds
    if plain := rounds - int(np.count_nonzero(outcome.proposed)):
        report["dspark_plain_rounds_total"] += plain
    if plain == rounds:
        return
    gained = outcome.gained
    reached = np.minimum(outcome.label_lens, gained + 1).clip(gained, outcome.useful_slots)
    lengths = np.array([outcome.verify_lens, reached, gained])
    by_position = (lengths[..., None] > np.arange(slots)).sum(axis=1).tolist()
    for name, counts in zip(("verified", "reached", "accepted"), by_position, strict=True):
        for position, count in enumerate(counts, 1):
            if count:
                report[f"dspark_position_{name}_total:{position}"] += count
    verified, accepted = sum(by_position[0]), sum(by_position[2])
    report["dspark_proposed_tokens_total"] += int(outcome.proposed.sum())
    report["dspark_budget_tokens_total"] += int(outcome.budgets.sum())
    report["dspark_verified_tokens_total"] += verified
    report["dspark_accepted_tokens_total"] += accepted
    report["dspark_wasted_tokens_total"] += max(verified - accepted, 0)
    if outcome.lookups:
        report["dspark_copied_tokens_total"] += int(outcome.looked_up(outcome.verify_lens).sum())
        report["dspark_copied_accepted_tokens_total"] += int(outcome.looked_up(gained).sum())
