"""Fitting a calibration to recorded rounds. Both methods go left to right, and fit survival: the running product."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import expit

from dspark_plugin.runtime.monitoring import Scores, ece, score
from dspark_plugin.scheduler.confidence import Calibration, Trace

Floats = NDArray[np.float64]
Labels = NDArray[np.bool_]

_SCALES = np.geomspace(0.125, 8, 121)
_FEWEST_LABELS = 20


def _positions(rounds: Trace) -> Iterator[tuple[Labels, Labels]]:
    """For each: the rounds that verified it, and whether they survived it.

    A round that was cut earlier is left out even if it had failed by then, or only failures would be added.
    """
    for slot in range(rounds.logits.shape[1]):
        verified = rounds.verify_lens > slot
        yield verified, rounds.accepted[verified] > slot


def _fit(rounds: Trace, fit_position: Callable[[Floats, Floats, Labels], tuple[float, float]]) -> Calibration:
    before, fitted = np.ones(len(rounds)), []
    for logits, (verified, survived) in zip(rounds.logits.T.astype(np.float64), _positions(rounds), strict=True):
        enough = len(survived) >= _FEWEST_LABELS
        scale, bias = fit_position(before[verified], logits[verified], survived) if enough else (1.0, 0.0)
        fitted.append((scale, bias))
        before = before * expit(scale * logits + bias)
    scales, biases = zip(*fitted, strict=True)
    return Calibration(scale=scales, bias=biases)


def _temperature(before: Floats, logits: Floats, survived: Labels) -> tuple[float, float]:
    errors = np.array([ece(before * expit(scale * logits), survived) for scale in _SCALES])
    return float(_SCALES[(errors + 1e-4 * np.abs(np.log(_SCALES))).argmin()]), 0.0  # a tie goes to no change


def _scale_and_bias(before: Floats, logits: Floats, survived: Labels) -> tuple[float, float]:
    def surprise(values: Floats) -> float:
        chances = (before * expit(np.exp(values[0]) * logits + values[1])).clip(1e-6, 1 - 1e-6)
        return float(values @ values / 2 - np.log(np.where(survived, chances, 1 - chances)).sum()) / len(logits)

    log_scale, bias = minimize(surprise, np.zeros(2), bounds=[np.log(_SCALES[[0, -1]]), (-12, 12)]).x
    return float(np.exp(log_scale)), float(bias)


METHODS = {"sts": partial(_fit, fit_position=_temperature), "scale-bias": partial(_fit, fit_position=_scale_and_bias)}


def scores_by_position(rounds: Trace, calibration: Calibration) -> list[Scores]:
    survivals = calibration.confidences(rounds.logits).cumprod(axis=1)
    return [
        score(predicted[verified], survived)
        for predicted, (verified, survived) in zip(survivals.T, _positions(rounds), strict=True)
    ]
