"""A calibration that follows the acceptances that a server really sees."""

import enum

import numpy as np
from numpy.typing import NDArray

from dspark_plugin.scheduler.confidence._calibration import Calibration

Floats = NDArray[np.float64]

_LOGIT_LIMIT, _BINS = 12.0, 48
_MEMORY = 10_000  # labels, for each kind and position
_KEPT_AFTER_DRIFT = 8
_PRIOR_PRECISION = np.array([4.0, 0.4])  # of the scale and of the bias
_DRIFT_DECAYS = np.array([0.96, 0.9975])  # for each label: a short window and a long one


class Kind(enum.IntEnum):
    """Requests whose drafts are accepted at different rates for the same confidence."""

    GREEDY = 0
    SAMPLED = 1
    CONSTRAINED = 2

    @property
    def label(self) -> str:
        return self.name.lower()

    @classmethod
    def of(cls, *, greedy: bool, constrained: bool) -> "Kind":
        return cls.CONSTRAINED if constrained else cls.GREEDY if greedy else cls.SAMPLED


class LiveCalibration:
    """Logistic regression for each kind and position, on a histogram of logits and their labels."""

    def __init__(self, start: Calibration) -> None:
        block_size = len(start.scale)
        self.table = np.tile([start.scale, start.bias], (len(Kind), 1, 1))
        """[kinds, 2, block_size]: the scales, then the biases. It is replaced, never changed in place."""
        self._centre = self.table.copy()
        self._slots = np.arange(block_size)
        self._sums = np.zeros((3, len(Kind), block_size, _BINS))  # labels, acceptances, logits
        self._drift = np.zeros((len(Kind), 3, len(_DRIFT_DECAYS)))  # surprise, its variance, labels
        self._updates = self._fitted_at = 0

    def restart_from(self, table: Floats) -> None:
        self.table, self._centre = table.copy(), table.copy()

    def confidences(self, logits: NDArray[np.floating], kinds: NDArray[np.integer] | None = None) -> Floats:
        """[rows, block_size] raw logits to confidences in [0, 1]. A NaN logit gives 0."""
        rows = self.table[0] if kinds is None else self.table.take(kinds, axis=0)
        return np.fmax(0.5 + 0.5 * np.tanh(0.5 * (logits * rows[..., 0, :] + rows[..., 1, :])), 0.0)

    def learn(
        self,
        logits: NDArray[np.floating],
        confidences: Floats,
        kinds: NDArray[np.integer],
        verify_lens: NDArray[np.integer],
        accepted: NDArray[np.integer],
    ) -> bool:
        """Returns whether `table` changed. A slot has a label only if it was verified and all before it accepted."""
        labelled = (self._slots < np.minimum(verify_lens, accepted + 1)[:, None]) & (logits == logits)
        rows, slots = labelled.nonzero()
        if not len(rows):
            return False
        kinds, labels, expected = kinds[rows], slots < accepted[rows], confidences[labelled]
        drifted = self._forget_on_drift(kinds, labels - expected, expected * (1 - expected))
        values = np.minimum(np.maximum(logits[labelled], -_LOGIT_LIMIT), _LOGIT_LIMIT - 1e-3)
        bins = ((values + _LOGIT_LIMIT) * (_BINS / 2 / _LOGIT_LIMIT)).astype(np.intp)
        cells = (kinds * len(self._slots) + slots) * _BINS + bins
        for sums, weights in zip(self._sums.reshape(3, -1), (None, labels, values), strict=True):
            sums += np.bincount(cells, weights, len(sums))
        self._updates += 1
        if drifted:
            self._updates, self._fitted_at = 1, 0
        if self._updates - self._fitted_at < min(self._updates / 8, 48):
            return False
        self.refit()
        return True

    def _forget_on_drift(self, kinds: NDArray[np.integer], surprises: Floats, variances: Floats) -> bool:
        """When acceptance moves further than chance allows, what came before says little."""
        drifted = False
        sums = (np.bincount(kinds, weights, len(Kind)).tolist() for weights in (surprises, variances, None))
        for kind, (surprise, variance, labels) in enumerate(zip(*sums, strict=True)):
            if not labels:
                continue
            drift, decay = self._drift[kind], _DRIFT_DECAYS**labels
            drift[:] = drift[0] * decay + surprise, drift[1] * decay**2 + variance, drift[2] * decay + labels
            if any(abs(s) > max(5 * (v + 0.1) ** 0.5, 0.06 * n) for s, v, n in drift.T.tolist()):
                self._keep_at_most(_KEPT_AFTER_DRIFT, kind)
                drift[:], drifted = 0, True
        return drifted

    def _keep_at_most(self, labels: int, kinds: int | slice) -> None:
        sums = self._sums[:, kinds]
        sums *= labels / np.maximum(sums[0].sum(axis=-1, keepdims=True), labels)

    def refit(self) -> None:
        """A few steps of Newton's method, from the last fit."""
        self._fitted_at = self._updates
        self._keep_at_most(_MEMORY, slice(None))
        counts, acceptances, logit_sums = self._sums
        logits = logit_sums / np.maximum(counts, 1e-12)
        (scale, bias), (scale_centre, bias_centre) = self.table.swapaxes(0, 1), self._centre.swapaxes(0, 1)
        for _ in range(6):
            chances = 0.5 + 0.5 * np.tanh(0.5 * (logits * scale[..., None] + bias[..., None]))
            errors, curvature = counts * chances - acceptances, counts * chances * (1 - chances)
            scale_slope = (errors * logits).sum(-1) + _PRIOR_PRECISION[0] * (scale - scale_centre)
            bias_slope = errors.sum(-1) + _PRIOR_PRECISION[1] * (bias - bias_centre)
            across = (curvature * logits).sum(-1)
            of_scale = (curvature * logits**2).sum(-1) + _PRIOR_PRECISION[0]
            of_bias = curvature.sum(-1) + _PRIOR_PRECISION[1]
            scale_step = (of_bias * scale_slope - across * bias_slope) / (of_scale * of_bias - across**2)
            # The scale stays positive, so that the order of a position's confidences is kept.
            scale_step = np.minimum(scale_step, scale - 0.02)
            bias_step = (bias_slope - across * scale_step) / of_bias
            size = np.maximum(4 * np.abs(scale_step), np.abs(bias_step))
            scale, bias = scale - scale_step / np.maximum(size, 1), bias - bias_step / np.maximum(size, 1)
            if size.max() < 0.1:
                break
        self.table = np.stack([scale, bias], axis=1)
