"""A calibration that follows the acceptances that a server really sees."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from dspark_plugin.scheduler import _tuning as tuning
from dspark_plugin.scheduler._change import ChangeTest
from dspark_plugin.scheduler.confidence._calibration import Calibration
from dspark_plugin.scheduler.confidence._trace import Kind, Trace

Floats = NDArray[np.float64]


class LiveCalibration:
    """Logistic regression for each kind and position, by one step of Newton's method for each batch of labels."""

    def __init__(self, start: Calibration) -> None:
        self.table = np.tile([start.scale, start.bias], (len(Kind), 1, 1))
        """[kinds, 2, block_size]: the scales, then the biases. It is replaced, never changed in place."""
        self._slots = np.arange(len(start.scale))
        # How well the labels so far fix each log-scale and bias: a 2 × 2 matrix for each kind and position.
        self._precision = np.zeros((2, 2, len(Kind), len(self._slots)))
        self._changes = [(ChangeTest(upwards=True), ChangeTest(upwards=False)) for _ in Kind]
        self._waiting: list[Trace] = []
        self._steps_since_change = self._steps_waiting = 0

    def of(self, kind: Kind) -> Calibration:
        scale, bias = self.table[kind].tolist()
        return Calibration(scale=scale, bias=bias)

    def set(self, kind: Kind, calibration: Calibration) -> None:
        table = self.table.copy()
        table[kind] = calibration.scale, calibration.bias
        self.table = table

    def confidences(
        self, logits: NDArray[np.floating], kinds: NDArray[np.integer] | None = None, shifts: Floats | None = None
    ) -> Floats:
        """[rows, block_size] raw logits to confidences in [0, 1], with each row's shift. A NaN logit gives 0."""
        rows = self.table[0] if kinds is None else self.table.take(kinds, axis=0)
        biases = rows[..., 1, :] if shifts is None else rows[..., 1, :] + shifts[:, None]
        return np.fmax((1 + np.tanh((logits * rows[..., 0, :] + biases) / 2)) / 2, 0.0)

    def learn(self, rounds: Trace, confidences: Floats, steps: int = 1) -> None:
        """Take in the rounds of so many steps. Labels are fitted together, less often as the last change recedes."""
        first_slots = defaultdict(list)
        columns = rounds.kinds, rounds.verify_lens, rounds.accepted, confidences[:, 0]
        tested = [column[: tuning.CHANGE_TEST_ROUNDS].tolist() for column in columns]
        for kind, verified, accepted, chance in zip(*tested, strict=True):
            if verified and chance:
                first_slots[kind].append((accepted > 0, chance))
        for kind, own in first_slots.items():
            labels, chances = zip(*own, strict=True)
            if sum(test.add(sum(labels), chances) for test in self._changes[kind]):
                self._precision[:, :, kind] = self._steps_since_change = self._steps_waiting = 0
                self._waiting.clear()
        self._waiting.append(rounds)
        self._steps_waiting += steps
        self._steps_since_change = min(self._steps_since_change + steps, tuning.MAX_STEPS_BETWEEN_FITS**2)
        if self._steps_waiting**2 >= self._steps_since_change:
            self._fit(Trace.join(self._waiting))
            self._waiting, self._steps_waiting = [], 0

    def _fit(self, rounds: Trace) -> None:
        """A slot has a label only if it was verified and all before it were accepted."""
        labelled = self._slots < np.minimum(rounds.verify_lens, rounds.accepted + 1)[:, None]
        rows, slots = (labelled & ~np.isnan(rounds.logits)).nonzero()
        kinds, labels = rounds.kinds[rows], slots < rounds.accepted[rows]
        chances = self.confidences(rounds.logits, rounds.kinds)[rows, slots]
        cells = kinds * len(self._slots) + slots
        scale, bias = self.table.swapaxes(0, 1)
        scaled = rounds.logits[rows, slots].clip(-tuning.LOGIT_LIMIT, tuning.LOGIT_LIMIT) * scale.take(cells)
        errors, spread = labels - chances, chances * (1 - chances)
        terms = None, errors * scaled, errors, spread * scaled**2, spread * scaled, spread
        sums = np.reshape([np.bincount(cells, term, scale.size) for term in terms], (-1, *scale.shape))
        counts, scale_slope, bias_slope, of_scale, across, of_bias = sums
        self._precision = self._precision * np.exp(-counts / tuning.LABEL_MEMORY) + [
            [of_scale, across],
            [across, of_bias],
        ]

        (of_scale, across), (_, of_bias) = self._precision
        of_scale, of_bias = of_scale + tuning.SCALE_PRIOR_LABELS, of_bias + tuning.BIAS_PRIOR_LABELS
        scale_step = (of_bias * scale_slope - across * bias_slope) / (of_scale * of_bias - across**2)
        bias_step = (bias_slope - across * scale_step) / of_bias
        # Newton's step overshoots where a head is sure and wrong, so none may go further than one.
        size = np.maximum(np.maximum(np.abs(scale_step), np.abs(bias_step)), 1)
        lowest, highest = np.minimum(scale, 1 / tuning.SCALE_LIMIT), np.maximum(scale, tuning.SCALE_LIMIT)
        scale = np.minimum(np.maximum(scale * np.exp(scale_step / size), lowest), highest)
        self.table = np.stack([scale, bias + bias_step / size], axis=1)
