"""A cost model that follows the steps that a server really runs."""

import logging
import math
from bisect import bisect_left
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from dspark_plugin.scheduler.cost._fit import Floats, Samples, StepSample, fit_weighted
from dspark_plugin.scheduler.cost._model import CostModel, Curve

logger = logging.getLogger(__name__)

# With nothing to start from: drafts are cheap, so that they get tried. Only its shape matters.
UNKNOWN_COST = CostModel(fixed_seconds=0.01, verify=Curve((0, 100), (0.0, 0.01)), draft=Curve((0,), (0.0015,)))

_MAX_CELLS = 192
_CELL_MEMORY = 64  # samples
_HALF_LIFE = 2000  # steps, after which a cell that was not sampled counts for half
_OUTLIER = 1.35  # no sample moves a cell as if it were further from it than this factor
_PACE_GAIN, _PACE_LEAK = 0.15, 0.005  # for each step: towards its time, and back towards the usual pace
_WRONG = 0.2  # the relative error in shape at which a profile is dropped
_STEPS_BETWEEN_FITS = 4, 128


@dataclass(slots=True)
class _Cell:
    """The running mean of steps of nearly one shape, at the machine's usual pace."""

    requests: float
    tokens: float
    context_tokens: float
    seconds: float
    count: int = 1
    last_step: int = 0
    strays: int = 0
    """Samples in a row that were all far too slow, or (negative) far too fast."""

    def add(self, requests: int, tokens: int, context_tokens: int, seconds: float) -> None:
        ratio = seconds / self.seconds
        side = int(ratio > _OUTLIER) - int(ratio < 1 / _OUTLIER)
        self.strays = self.strays + side if side * self.strays >= 0 and side else side
        # Outliers are slow, never fast. So a faster second sample shows up the first, while a run of either is news.
        if abs(self.strays) >= 4 or (side < 0 and self.count <= 2):
            self.count = self.strays = 0
        else:
            seconds = self.seconds * min(max(ratio, 1 / _OUTLIER), _OUTLIER)
        self.count = min(self.count + 1, _CELL_MEMORY)
        self.requests += (requests - self.requests) / self.count
        self.tokens += (tokens - self.tokens) / self.count
        self.context_tokens += (context_tokens - self.context_tokens) / self.count
        self.seconds += (seconds - self.seconds) / self.count


class LiveCost:
    """Keeps a mean time for each shape seen, and refits a monotone model to them as they grow.

    The starting model fills in the shapes not yet seen, rescaled to those that were, and weighs less the
    more they contradict it.
    """

    def __init__(self, start: CostModel | None, *, block_size: int, buckets: tuple[int, ...]) -> None:
        self._start = start and start.with_assumed_draft()
        self.model = replace(self._start or UNKNOWN_COST, buckets=buckets)
        self.steps = 0
        self.pace = 1.0
        """How much slower than `model` the machine is just now, in every shape alike."""
        self._cells: dict[tuple[int, int, int, bool, bool], _Cell] = {}
        self._grid = _grid(block_size, self.model)
        self._fitted_at = 0
        self._news = 0.0

    def add(self, sample: StepSample) -> None:
        if not 0 < sample.seconds < math.inf:
            return
        self.steps += 1
        buckets = self.model.buckets
        tokens = buckets[at] if (at := bisect_left(buckets, sample.tokens)) < len(buckets) else sample.tokens
        key = (
            round(3 * math.log2(sample.requests)),
            round(6 * math.log2(tokens)),
            round(2 * math.log2(sample.context_tokens + 256 * sample.requests)),
            sample.drafted,
            sample.trimmed,
        )
        seconds = sample.seconds / self.pace
        if (cell := self._cells.get(key)) is None:
            if len(self._cells) == _MAX_CELLS:
                del self._cells[min(self._cells, key=lambda old: self._weight(self._cells[old]))]
            cell = self._cells[key] = _Cell(sample.requests, tokens, sample.context_tokens, seconds)
        else:
            if cell.count >= 4:
                # A busy neighbour slows every shape, and must not be blamed on the one that happens to run.
                self.pace *= min(max(seconds / cell.seconds, 1 / 2), 2) ** _PACE_GAIN * self.pace**-_PACE_LEAK
                cell.strays = 0 if self.steps - cell.last_step <= 2 else cell.strays
            cell.add(sample.requests, tokens, sample.context_tokens, seconds)
        cell.last_step = self.steps
        # Fit often while samples land in young cells, and less often as the server ages.
        self._news += 1 / cell.count
        soonest, latest = _STEPS_BETWEEN_FITS
        waited = self.steps - self._fitted_at
        if waited >= latest or (waited >= soonest and self._news * waited >= min(self.steps / 16, latest)):
            self.refit()

    def _weight(self, cell: _Cell) -> float:
        return cell.count * max(0.5 ** ((self.steps - cell.last_step) / _HALF_LIFE), 0.05)

    def refit(self) -> None:
        self._fitted_at, self._news = self.steps, 0.0
        rows = [(c.requests, c.tokens, c.context_tokens, *key[3:], c.seconds) for key, c in self._cells.items()]
        cells = np.array(rows).T
        seen = Samples(*cells)
        weights = np.array([self._weight(cell) for cell in self._cells.values()])
        # A shape seen once or twice may have been an outlier each time.
        excess = np.log(seen.seconds / seen.predicted_by(self.model))
        excess -= _median(excess, weights)
        weights /= 1 + (weights < 3) * (np.maximum(excess, 0) / 0.5) ** 4

        prior, scale, trust = self._prior(seen, weights)
        reach = 4 * seen.requests.max()
        grid = self._grid if self._start else self._grid[:, self._grid[0] <= reach]
        assumed = np.vstack([grid[:-1], scale * Samples(*grid).predicted_by(prior)])
        weights = np.concatenate([weights, np.full(grid.shape[1], trust)])
        self.model = fit_weighted(Samples(*np.hstack([cells, assumed])), weights, self.model.buckets)

    def _prior(self, seen: Samples, weights: Floats) -> tuple[CostModel, float, float]:
        """The model to fall back on, its rescaling, and the weight of each of its points next to one sample."""
        prior = self._start or UNKNOWN_COST
        errors = np.log(seen.seconds / seen.predicted_by(prior))
        level = np.average(errors, weights=weights)
        if self._start is None:
            return prior, math.exp(level), 0.003
        capped = np.minimum(weights, 8)
        misfit = max(capped @ (errors - level) ** 2 - 0.015 * len(errors), 0)  # beyond what noise explains
        if misfit > _WRONG**2 * max(capped.sum(), 24):
            logger.warning("Live step times contradict the cost profile that the server started from; dropping it.")
            self._start = None
            return self._prior(seen, weights)
        return prior, math.exp(level), max(0.5 / (1 + (misfit / 0.05) ** 2), 0.003)


def _median(values: Floats, weights: Floats) -> float:
    order = values.argsort()
    return values[order[np.searchsorted(weights[order].cumsum(), weights.sum() / 2)]]


def _grid(block_size: int, model: CostModel) -> Floats:
    """The columns of `Samples`, for shapes that span what a server may meet."""
    lengths = [(0, False), *((length, True) for length in sorted({0, min(2, block_size), block_size}))]
    rows = [
        (
            requests,
            model.padded(requests * (length + 1)),
            requests * context,
            drafted,
            drafted and length < block_size,
            0,
        )
        for requests, (length, drafted), context in product(2 ** np.arange(10), lengths, (256, 8192))
    ]
    return np.array(rows, dtype=np.float64).T
