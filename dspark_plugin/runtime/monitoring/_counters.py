"""The counters of rounds and drafts. Several steps are counted together, which costs the host little more than one."""

import numpy as np
from numpy.typing import NDArray

from dspark_plugin.runtime.monitoring._metrics import MetricUpdates
from dspark_plugin.scheduler import Outcome
from dspark_plugin.scheduler.confidence import ACCEPTED, ORIGIN, PARENT, Origin


def count_rounds(outcome: Outcome, slots: int, report: MetricUpdates) -> None:
    """Add to the `report`. `slots` are those of the longest block."""
    rounds = len(outcome.proposed)
    report["dspark_rounds_total"] += rounds
    if outcome.tree_nodes:
        _count_trees(outcome, slots, report)
        return
    if plain := rounds - int(np.count_nonzero(outcome.proposed)):
        report["dspark_plain_rounds_total"] += plain
    if plain == rounds:
        return
    gained = outcome.gained
    reached = np.minimum(outcome.label_lens, gained + 1).clip(gained, outcome.useful_slots)
    verified, _, accepted = _count_positions(np.array([outcome.verify_lens, reached, gained]), slots, report)
    report["dspark_proposed_tokens_total"] += int(outcome.proposed.sum())
    report["dspark_budget_tokens_total"] += int(outcome.budgets.sum())
    report["dspark_verified_tokens_total"] += verified
    report["dspark_accepted_tokens_total"] += accepted
    report["dspark_wasted_tokens_total"] += max(verified - accepted, 0)
    if outcome.lookups:
        report["dspark_copied_tokens_total"] += int(outcome.looked_up(outcome.verify_lens).sum())
        report["dspark_copied_accepted_tokens_total"] += int(outcome.looked_up(gained).sum())


def _count_trees(outcome: Outcome, slots: int, report: MetricUpdates) -> None:
    """Each node is a draft token. A position is a depth, which a round has verified if any of its nodes lies there."""
    assert outcome.tree_notes is not None
    nodes, gained = outcome.tree_notes[:, : outcome.tree_nodes], outcome.really_gained
    parents, on_path = nodes[..., PARENT].astype(np.intp), nodes[..., ACCEPTED] > 0
    rounds, depths = np.arange(len(nodes)), np.zeros((len(nodes), 1 + outcome.tree_nodes), np.intp)
    for node, own_parents in enumerate(parents.T, 1):
        depths[:, node] = depths[rounds, own_parents] + 1
    last = (on_path * np.arange(1, 1 + outcome.tree_nodes)).max(axis=1)
    reached = (gained + (parents == last[:, None]).any(axis=1)).clip(gained, outcome.useful_slots)
    _, _, accepted = _count_positions(np.array([depths.max(axis=1), reached, gained]), slots, report)
    for name in ("proposed", "budget", "verified"):
        report[f"dspark_{name}_tokens_total"] += parents.size
    report["dspark_accepted_tokens_total"] += accepted
    report["dspark_wasted_tokens_total"] += parents.size - accepted
    is_copied = nodes[..., ORIGIN] >= Origin.BOTH
    report["dspark_copied_tokens_total"] += int(is_copied.sum())
    report["dspark_copied_accepted_tokens_total"] += int(
        (is_copied & on_path & (depths[:, 1:] <= gained[:, None])).sum()
    )
    report["dspark_tree_rounds_total"] += len(nodes)
    report["dspark_tree_accepted_tokens_total"] += accepted
    report["dspark_tree_chain_tokens_total"] += int(outcome.gained.sum())


def _count_positions(lengths: NDArray[np.integer], slots: int, report: MetricUpdates) -> list[int]:
    """From the [3, rounds] positions that were verified, reached and accepted. Returns the sum of each."""
    by_position = (lengths[..., None] > np.arange(slots)).sum(axis=1).tolist()
    for name, counts in zip(("verified", "reached", "accepted"), by_position, strict=True):
        for position, count in enumerate(counts, 1):
            if count:
                report[f"dspark_position_{name}_total:{position}"] += count
    return [*map(sum, by_position)]
