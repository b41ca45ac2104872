"""Whether sampled tokens follow the reference's law.

Each token is classed by its rank under that law, given all the tokens before it. The chance of each class is
known at every step, so counts less their expectations form a martingale, whatever the texts are. That tests
every position of free text, where a test on whole texts would need the same one to come up many times.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import chdtrc, chdtri, chndtrinc

from dspark_plugin.commands.audit._clients import Scored

CLASSES = ("best", "second", "third to fifth", "other")
SIGNIFICANCE, POWER = 1e-3, 0.9

_CLASS_OF_RANK = (0, 1, 2, 2, 2)
_LEAST_VARIANCE = 10  # below this a count is too far from normal


@dataclass(frozen=True, kw_only=True)
class Distribution:
    tokens: int
    observed: dict[str, int]
    expected: dict[str, float]
    p_value: float | None
    """None if the text left too little to chance."""
    significance: float = SIGNIFICANCE
    power: float = POWER
    detectable_share: float | None
    """With that power, it fails a server that puts the likeliest token in place of this share of its draws."""

    @property
    def passed(self) -> bool | None:
        return None if self.p_value is None else self.p_value >= self.significance


def judge(scored: Sequence[Scored]) -> Distribution:
    chances, observed = np.zeros((len(scored), len(CLASSES))), np.zeros(len(CLASSES), dtype=int)
    for row, each in zip(chances, scored, strict=True):
        np.add.at(row, list(_CLASS_OF_RANK[: len(each.top)]), np.exp(list(each.top.values())))
        row[-1] = max(1 - row.sum(), 0)
        observed[dict(zip(each.top, _CLASS_OF_RANK, strict=False)).get(each.token, -1)] += 1
    expected = chances.sum(axis=0)
    variances, directions = np.linalg.eigh(np.diag(expected) - chances.T @ chances)
    kept = variances >= _LEAST_VARIANCE
    p_value = share = None
    if freedom := int(kept.sum()):
        whiten = directions[:, kept] / np.sqrt(variances[kept])
        p_value = float(chdtrc(freedom, (((observed - expected) @ whiten) ** 2).sum()))
        needed = chndtrinc(chdtri(freedom, SIGNIFICANCE), freedom, 1 - POWER)  # the non-centrality with that power
        if_all_were_best = np.eye(len(CLASSES))[0] * len(scored) - expected
        share = min(float(np.sqrt(needed) / max(np.linalg.norm(if_all_were_best @ whiten), 1e-9)), 1.0)
    return Distribution(
        tokens=len(scored),
        observed=dict(zip(CLASSES, observed.tolist(), strict=True)),
        expected=dict(zip(CLASSES, expected.tolist(), strict=True)),
        p_value=p_value,
        detectable_share=share,
    )
