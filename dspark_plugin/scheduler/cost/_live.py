"""Cost: a model of a step's time that follows the steps that a server really runs."""

import logging
import math
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dspark_plugin.scheduler import _tuning as tuning
from dspark_plugin.scheduler.cost._fit import Floats, Samples, StepSample, Timing, fit_weighted
from dspark_plugin.scheduler.cost._graphs import Graphs
from dspark_plugin.scheduler.cost._model import CostModel, guessed_cost

logger = logging.getLogger(__name__)

_WIDTH, _COUNT, _SEEN_AT = range(-3, 0)  # the width is the class of a step's tokens for each request


class Load(NamedTuple):
    """What a step's time depends on, whatever its plan."""

    requests: float
    context_tokens: float
    sampled: float = 0.0
    """The share of the requests."""


class LiveCost:
    """Keeps a mean time for each shape seen, in a cell, and refits a monotone model to the cells as they grow.

    The model that it starts from fills in the shapes not yet seen, rescaled to those that were.
    """

    def __init__(self, start: CostModel | None, *, block_size: int, graphs: Graphs) -> None:
        self._profile, self._block_size = start and start.with_assumed_draft(), block_size
        self.model = (self._profile or guessed_cost()).with_graphs(graphs)
        self.steps = self._fitted_at = 0
        self.pace = 1.0
        """How much slower than `model` the machine is just now, in every shape alike."""
        self._cells: dict[tuple[float, ...], int] = {}
        # For each cell: the means of the fields of `Samples`, at the usual pace, then the three columns above.
        self._table = np.zeros((tuning.MAX_CELLS, len(Samples.__dataclass_fields__) - _WIDTH))
        self._plain = np.zeros(tuning.MAX_CELLS, bool)
        self._news = self._slowness = self._noise = 0.0
        self._noise_samples = 0
        self._lookup_seconds, self._lookup_samples = self.model.lookup_seconds, 0
        self._asked: tuple[int, Load] | None = None
        self._last_size: tuple[tuple[int, int], tuple[int, int]] = (0, 0), (0, 0)
        """The tokens and requests of the last sample, and what `as_run` made of them."""

    def add(self, sample: StepSample) -> None:
        if sample.timing is not Timing.DECODE or not 0 < sample.seconds < math.inf:
            return
        self.steps += 1
        if sample.lookups:
            self._time_lookups(sample)
        seconds = (sample.seconds - min(sample.lookup_seconds, sample.seconds / 2)) / self.pace
        if (size := (sample.tokens, sample.requests)) != self._last_size[0]:
            padded, is_eager = self.model.as_run(*size)
            self._last_size = size, (int(padded), int(is_eager))
        tokens, eager = (sample.tokens, 0) if sample.branched else self._last_size[1]
        width = round(tuning.CELLS_PER_OCTAVE * math.log2(tokens / sample.requests))
        cell = self._cell(sample, width, eager)
        *means, _, count, seen_at = self._table[cell].tolist()
        count, mean = count / (1 + (self.steps - seen_at) / tuning.COST_MEMORY_STEPS), means[-1]
        # An outlier is slow, never fast. So a far faster second sample shows that the first was one.
        if count <= 1 and seconds * tuning.OUTLIER < mean:
            count = 0
        if count > tuning.SETTLED_CELL_SAMPLES:
            self._follow_pace(math.log(min(max(seconds / mean, 1 / 2), 2)))
        if count:
            seconds = min(max(seconds, mean / tuning.OUTLIER), mean * tuning.OUTLIER)
        count = min(count + 1, tuning.CELL_MEMORY_SAMPLES)
        shares = sample.drafted, sample.trimmed, sample.sampled, sample.slot_share, sample.shortlisted
        values = sample.requests, sample.context_tokens, *shares, sample.branched, tokens, eager, seconds
        means = [old + (new - old) / count for old, new in zip(means, values, strict=True)]
        self._table[cell] = *means, width, count, self.steps
        # Fit often while samples land in young cells, and less often as the server ages.
        self._news += 1 / count**2
        if self._news * (self.steps - self._fitted_at) >= math.sqrt(min(self.steps, tuning.COST_MEMORY_STEPS)):
            self._refit()

    def _time_lookups(self, sample: StepSample) -> None:
        """A lookup is timed by itself, because it takes far less than the noise in the time of a step."""
        seconds = sample.lookup_seconds / sample.lookups
        if self._lookup_samples:
            seconds = min(seconds, self._lookup_seconds * tuning.OUTLIER)
        self._lookup_samples = min(self._lookup_samples + 1, tuning.LOOKUP_MEMORY_SAMPLES)
        self._lookup_seconds += (seconds - self._lookup_seconds) / self._lookup_samples

    def _follow_pace(self, error: float) -> None:
        """Follow a slowdown of all shapes alike, as from a busy neighbour, so that it is not blamed on one shape.

        The pace counts only as far as it stands out from the noise, since a young cell would keep its error for good.
        """
        self._slowness += (math.log(self.pace) + error - self._slowness) / tuning.PACE_MEMORY_STEPS
        if abs(error) < math.log(tuning.OUTLIER):
            self._noise += (error**2 - self._noise) / tuning.NOISE_MEMORY_SAMPLES
            self._noise_samples += 1
        by_chance = tuning.PACE_SIGNIFICANCE * self._noise / tuning.PACE_MEMORY_STEPS
        # A clear change must count in full. Any part that is left out leaks into the cell of the shape that runs most.
        self.pace = math.exp(self._slowness**5 / (self._slowness**4 + by_chance**2 or 1))

    @property
    def sample_worth(self) -> int:
        """One step's time on this machine says as much as so many would at the usual noise."""
        memory, prior = tuning.NOISE_MEMORY_SAMPLES, tuning.PRIOR_NOISE_SAMPLES
        samples = memory * (1 - (1 - 1 / memory) ** self._noise_samples)
        noise = (memory * self._noise + prior * tuning.USUAL_NOISE**2) / (samples + prior)
        return min(max(int(tuning.USUAL_NOISE**2 / noise), 1), tuning.MAX_SAMPLE_WORTH)

    def doubts(self, load: Load, tokens: NDArray[np.integer], trims: NDArray[np.bool_], *, drafts: bool) -> Floats:
        """For sizes of one batch's step, with the draft pass or without: one over the times known of one like each."""
        seen, weights = self._near(load)
        padded = self.model.padded(tokens, load.requests)
        widths = np.rint(tuning.CELLS_PER_OCTAVE * np.log2(padded / load.requests)).astype(np.intp)
        alike = weights * ((seen.drafted > 0) == drafts) * ~self._plain[: len(weights)] * (seen.slot_share == 1)
        alike *= 1 - seen.branched
        kinds = (2 * self._table[: len(weights), _WIDTH] + seen.trimmed).astype(np.intp)
        return 1 / (1 + self.sample_worth * np.bincount(kinds, alike, 2 * widths.max() + 2)[2 * widths + trims])

    def times_known(self, load: Load) -> tuple[float, float]:
        """Of steps about this large: the plain ones, and those in which only some requests drafted."""
        seen, weights = self._near(load)
        return float(weights @ self._plain[: len(weights)]), float(weights @ (seen.drafted % 1 > 0))

    def has_timed_drafts(self, load: Load) -> bool:
        seen, weights = self._near(load)
        return bool(weights @ seen.drafted)

    def short_passes_known(self, load: Load, slot_share: float) -> float:
        """The steps about this large whose draft pass filled that share of its slots."""
        seen, weights = self._near(load)
        return float(weights @ (np.abs(seen.slot_share - slot_share) < 1e-6))

    def trees_known(self, load: Load, nodes: int) -> float:
        """The steps about this large that verified trees of that size."""
        seen, weights = self._near(load)
        return float(weights @ (seen.branched * (np.log2(seen.tokens / seen.requests / (nodes + 1)) // 1 == 0)))

    def plain_noise(self, load: Load) -> float:
        """The standard error of the time of a plain step about this large, as a share of it."""
        return math.sqrt(self._noise / max(self.times_known(load)[0], 1))

    def plain_error(self, load: Load) -> float:
        """The times of plain steps about this large, over what `model` gives them. It is fitted to all steps."""
        seen, weights = self._near(load)
        return float(
            np.average(seen.seconds / seen.predicted_by(self.model), weights=weights * self._plain[: len(weights)])
        )

    def _near(self, load: Load) -> tuple[Samples, Floats]:
        """The cells, with no weight for those of another load. One plan asks several times."""
        if (asked := (self.steps, load)) != self._asked:
            (seen, weights), (requests, context_tokens, sampled) = self._seen(), load
            near = (np.abs(np.log2(seen.requests / requests)) < 1) & (np.abs(seen.sampled - sampled) <= 1 / 2)
            near &= np.abs(np.log2((seen.context_tokens + 1) / seen.requests * requests / (context_tokens + 1))) < 2
            self._asked, self._answer = asked, (seen, weights * near)
        return self._answer

    def _cell(self, sample: StepSample, width: int, eager: int) -> int:
        """The row of the table for steps like this one. A full table gives up the cell with the least evidence."""
        is_plain = sample.is_plain
        key = (
            round(tuning.CELLS_PER_OCTAVE * math.log2(sample.requests)),
            width,
            (sample.context_tokens // sample.requests).bit_length(),
            sample.trimmed,
            is_plain,
            round(2 * sample.sampled),
            math.ceil(sample.drafted * tuning.DRAFTED_SHARE_CELLS),
            sample.drafted < 1,
            sample.slot_share,
            sample.shortlisted,
            sample.branched,
            eager,
            self.model.drafts_eagerly(sample.drafted * sample.requests * sample.slot_share),
        )
        if key not in self._cells:
            cell = len(self._cells)
            if cell == tuning.MAX_CELLS:
                cell = int(self._seen()[1].argmin())
                self._cells = {other: at for other, at in self._cells.items() if at != cell}
            self._cells[key], self._table[cell], self._plain[cell] = cell, 0, is_plain
        return self._cells[key]

    def _seen(self) -> tuple[Samples, Floats]:
        cells = self._table[: len(self._cells)].T
        return Samples(*cells[:_WIDTH]), cells[_COUNT] / (1 + (self.steps - cells[_SEEN_AT]) / tuning.COST_MEMORY_STEPS)

    def _refit(self) -> None:
        self._fitted_at, self._news = self.steps, 0.0
        seen, weights = self._seen()
        if self._profile:
            errors = np.log(seen.seconds / seen.predicted_by(self._profile))[self._table[: len(weights), _COUNT] > 1]
            if len(errors) and errors.std() > math.log(tuning.PROFILE_MISFIT):
                logger.warning("Live step times contradict the cost profile that the server started from; dropping it.")
                self._profile = None
        prior = self._profile or guessed_cost()
        # A prior that knows nothing of sampling must not say that it is free.
        sampled = (0.0, 1.0) if prior.prices_sampling else (float(np.average(seen.sampled, weights=weights)),)
        assumed = self._grid(max(2 * seen.requests.max(), prior.requests.at[-1], prior.draft.at[-1]), sampled)
        level = np.average(np.log(seen.seconds / seen.predicted_by(prior)), weights=weights)
        assumed[-1] = math.exp(level) * Samples(*assumed).predicted_by(prior)
        trust = np.full(assumed.shape[1], 1 / len(sampled) if self._profile else tuning.GUESS_SAMPLES)
        samples = Samples(*np.hstack([self._table[: len(weights), :_WIDTH].T, assumed]))
        fitted = fit_weighted(samples, np.concatenate([weights, trust]), self.model)
        self.model = replace(fitted, lookup_seconds=self._lookup_seconds)

    def _grid(self, most_requests: float, shares_sampled: tuple[float, ...]) -> Floats:
        """The columns of `Samples`, untimed, for shapes that span what a server may meet."""
        whole, doublings = self._block_size, 2 ** np.arange(math.ceil(math.log2(most_requests)) + 1)
        lengths = [(0, False), *((length, True) for length in sorted({0, min(2, whole), whole}))]
        shapes = [
            StepSample(
                requests=requests,
                tokens=requests * (length + 1),
                context_tokens=requests * context,
                drafted=drafted,
                sampled=sampled,
                trimmed=drafted and length < whole,
                seconds=0,
            )
            for requests, (length, drafted), context in product(doublings, lengths, (0, tuning.LONG_CONTEXT))
            for sampled in shares_sampled
        ]
        return np.array([*vars(Samples.of(shapes, self.model)).values()])
