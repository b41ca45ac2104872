"""How well predicted survival matches what happened."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_BINS = 10


def _bins(predicted: NDArray[np.float64]) -> NDArray[np.intp]:
    return (predicted * (_BINS - 1e-9)).astype(np.intp)


def ece(predicted: NDArray[np.float64], survived: NDArray[np.bool_]) -> float:
    return float(np.abs(np.bincount(_bins(predicted), survived - predicted)).sum() / len(predicted))


@dataclass(frozen=True, kw_only=True)
class Scores:
    """Of one position. A score is None where the labels cannot give it."""

    labels: int
    ece: float | None
    auc: float | None
    brier: float | None
    reliability: list[tuple[float, float, int]]
    """For each bin that has labels: its mean prediction, the share that survived, and their number."""


def score(predicted: NDArray[np.float64], survived: NDArray[np.bool_]) -> Scores:
    from scipy.stats import rankdata  # slow to import, and no server needs it

    if not len(predicted):
        return Scores(labels=0, ece=None, auc=None, brier=None, reliability=[])
    hits, misses = int(survived.sum()), int((~survived).sum())
    auc = float(rankdata(predicted)[survived].mean() - (hits + 1) / 2) / misses if hits and misses else None
    sums = (np.bincount(_bins(predicted), weights).tolist() for weights in (predicted, survived, None))
    return Scores(
        labels=len(predicted),
        ece=ece(predicted, survived),
        auc=auc,
        brier=float(((survived - predicted) ** 2).mean()),
        reliability=[(mass / count, seen / count, count) for mass, seen, count in zip(*sums, strict=True) if count],
    )


class Reliability:
    """ECE and Brier score over observed prefixes, in which each label's weight fades with the labels after it.

    Whether a prefix survived is known for every slot that was verified, and for no other.
    """

    def __init__(self, memory: float) -> None:
        self._memory = memory
        self._sums = np.zeros((3, _BINS))  # labels, their errors, their squared errors

    def add(
        self, survivals: NDArray[np.float64], verify_lens: NDArray[np.integer], accepted: NDArray[np.integer]
    ) -> None:
        rows, slots = (np.arange(survivals.shape[1]) < verify_lens[:, None]).nonzero()
        predicted = survivals[rows, slots]
        errors, bins = (slots < accepted[rows]) - predicted, _bins(predicted)
        self._sums *= (1 - 1 / self._memory) ** len(rows)
        self._sums += [np.bincount(bins, weights, _BINS) for weights in (None, errors, errors**2)]

    def scores(self) -> tuple[float, float, float]:
        """ECE, Brier score, and the ECE that chance alone would give. All are NaN before the first label."""
        counts, errors, squares = self._sums
        if not (labels := counts.sum()):
            return np.nan, np.nan, np.nan
        # Twice the variance of independent labels, as those of one block are not.
        by_chance = np.sqrt(2 * squares).sum() / labels if labels >= 200 else np.inf
        return float(np.abs(errors).sum() / labels), float(squares.sum() / labels), float(by_chance)
