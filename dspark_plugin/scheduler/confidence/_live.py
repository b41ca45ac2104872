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
        # What the labels so far have told of a log-scale and a bias, as a matrix of precision.
        self._told = np.zeros((2, 2, len(Kind), len(self._slots)))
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
        """The rounds of so many steps. Labels wait to be fitted together, for longer the further back a change lies."""
        firsts = defaultdict(list)
        columns = rounds.kinds, rounds.verify_lens, rounds.accepted, confidences[:, 0]
        for kind, verified, accepted, chance in zip(
            *(column[: tuning.ROUNDS_PER_STEP].tolist() for column in columns), strict=True
        ):
            if verified and chance:
                firsts[kind].append((accepted > 0, chance))
        for kind, own in firsts.items():
            labels, chances = zip(*own, strict=True)
            if sum(test.add(sum(labels), chances) for test in self._changes[kind]):
                self._told[:, :, kind] = self._steps_since_change = self._steps_waiting = 0
                self._waiting.clear()
        self._waiting.append(rounds)
        self._steps_waiting += steps
        self._steps_since_change = min(self._steps_since_change + steps, tuning.LABEL_MEMORY)
        if self._steps_waiting**2 >= self._steps_since_change:
            self._fit(Trace.join(self._waiting))
            self._waiting, self._steps_waiting = [], 0

    def _fit(self, rounds: Trace) -> None:
        """A slot has a label only if it was verified and all before it were accepted."""
        labelled = self._slots < np.minimum(rounds.verify_lens, rounds.accepted + 1)[:, None]
        rows, slots = (labelled & ~np.isnan(rounds.logits)).nonzero()
        kinds, labels = rounds.kinds[rows], slots < rounds.accepted[rows]
        chances = self.confidences(rounds.logits, rounds.kinds)[rows, slots]
        limit, cells, (scale, bias) = tuning.LOGIT_LIMIT, kinds * len(self._slots) + slots, self.table.swapaxes(0, 1)
        scaled = np.minimum(np.maximum(rounds.logits[rows, slots], -limit), limit) * scale.take(cells)
        errors, spread = labels - chances, chances * (1 - chances)
        terms = None, errors * scaled, errors, spread * scaled**2, spread * scaled, spread
        sums = np.reshape([np.bincount(cells, term, scale.size) for term in terms], (-1, *scale.shape))
        counts, scale_slope, bias_slope, of_scale, across, of_bias = sums
        self._told = self._told * np.exp(-counts / tuning.LABEL_MEMORY) + [[of_scale, across], [across, of_bias]]

        (of_scale, across), (_, of_bias) = self._told
        of_scale, of_bias = of_scale + tuning.SCALE_PRIOR_LABELS, of_bias + tuning.BIAS_PRIOR_LABELS
        scale_step = (of_bias * scale_slope - across * bias_slope) / (of_scale * of_bias - across**2)
        bias_step = (bias_slope - across * scale_step) / of_bias
        # Newton's step overshoots where a head is sure and wrong, so none may go further than one.
        size = np.maximum(np.maximum(np.abs(scale_step), np.abs(bias_step)), 1)
        scale = np.minimum(
            np.maximum(scale * np.exp(scale_step / size), np.minimum(scale, 1 / limit)), np.maximum(scale, limit)
        )
        self.table = np.stack([scale, bias + bias_step / size], axis=1)
