"""Fitting the cost model to timed steps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import nnls

from dspark_plugin.scheduler import _tuning as tuning
from dspark_plugin.scheduler.cost._model import CostModel, Curve

Floats = NDArray[np.float64]


@dataclass(frozen=True, kw_only=True, slots=True)
class StepSample:
    requests: int
    tokens: int
    context_tokens: int
    drafted: bool
    trimmed: bool = False
    seconds: float


@dataclass(frozen=True)
class Samples:
    """Many steps, or means of steps, as one array for each field."""

    requests: Floats
    tokens: Floats
    """After padding."""
    context_tokens: Floats
    drafted: Floats
    trimmed: Floats
    seconds: Floats

    @classmethod
    def of(cls, samples: Sequence[StepSample], buckets: Sequence[int]) -> "Samples":
        rows = [(s.requests, s.tokens, s.context_tokens, s.drafted, s.trimmed, s.seconds) for s in samples]
        columns = np.array(rows, dtype=np.float64).T
        if buckets:
            columns[1] = CostModel(buckets=tuple(buckets)).padded(columns[1])
        return cls(*columns)

    def predicted_by(self, model: CostModel) -> Floats:
        return replace(model, buckets=()).seconds(
            requests=self.requests,
            tokens=self.tokens,
            context_tokens=self.context_tokens,
            drafts=self.drafted,
            trims=self.trimmed,
        )


def fit_cost_model(samples: Sequence[StepSample], buckets: Sequence[int] = ()) -> CostModel:
    return fit_weighted(Samples.of(samples, buckets), np.ones(len(samples)), buckets)


def fit_weighted(samples: Samples, weights: Floats, buckets: Sequence[int]) -> CostModel:
    """Least squares on relative error. Every coefficient is a non-negative rise, so the fit is monotone."""
    requests, tokens, seconds = samples.requests, samples.tokens, samples.seconds
    context, drafted = samples.context_tokens[:, None], samples.drafted[:, None]
    request_knots, token_knots = _knots(requests, 2), _knots(tokens, 2 ** (1 / tuning.CELLS_PER_OCTAVE))
    request_ramps = _ramps(requests, request_knots)
    columns = {
        "fixed": np.ones_like(context),
        "requests": request_ramps,
        "kv": context,
        "verify": _ramps(tokens, token_knots),
        "first_draft": drafted,
        "draft": drafted * request_ramps,
        "draft_kv": drafted * context,
        "ragged": samples.trimmed[:, None],
    }
    ends = np.cumsum([block.shape[1] for block in columns.values()])
    span = {name: slice(end - columns[name].shape[1], end) for name, end in zip(columns, ends, strict=True)}
    errors = np.hstack(list(columns.values())) * (np.sqrt(weights) / seconds)[:, None]
    width = errors.shape[1]
    # Trimming is free until the samples insist, since its price is easily mistaken for a flat curve.
    doubt = np.eye(width)[span["ragged"]] / np.median(seconds)
    system = np.vstack(
        [
            errors,
            tuning.STIFFNESS * _bends(token_knots, span["verify"], width, tokens, seconds),
            tuning.STIFFNESS * _bends(request_knots, span["draft"], width, requests, seconds),
            # The curve in requests is stiffer, or it could trade places with the curve in tokens.
            _bends(request_knots, span["requests"], width, requests, seconds),
            doubt,
        ]
    )
    norms = np.maximum(np.linalg.norm(system, axis=0), np.finfo(float).eps)
    wanted = np.concatenate([np.sqrt(weights), np.zeros(len(system) - len(errors))])
    solution = nnls(system / norms, wanted, maxiter=width**2)[0] / norms

    fitted = {name: solution[where] for name, where in span.items()}
    return CostModel(
        # Wild timings can leave all of the cost to the other terms, and the smallest step free.
        fixed_seconds=max(fitted["fixed"].item(), float((seconds / tokens).min() / tokens.max())),
        requests=_curve(request_knots, 0.0, fitted["requests"]),
        verify=_curve(token_knots, 0.0, fitted["verify"]),
        draft=_curve(request_knots, fitted["first_draft"].item(), fitted["draft"]),
        kv_seconds_per_token=fitted["kv"].item(),
        draft_kv_seconds_per_token=fitted["draft_kv"].item(),
        ragged_seconds=fitted["ragged"].item(),
        buckets=tuple(buckets),
    )


def _knots(sizes: Floats, spacing: float) -> Floats:
    """Sampled sizes, far enough apart that each stretch rests on several samples."""
    smallest, *rest = np.unique(sizes.round()).tolist()
    knots: list[float] = []
    for size in reversed(rest):
        if not knots or spacing * size <= knots[-1]:
            knots.append(size)
    return np.array([smallest, *reversed(knots)])


def _ramps(sizes: Floats, knots: Floats) -> Floats:
    """[samples, stretches]: how much of each stretch between two knots a size covers."""
    return np.clip(sizes[:, None] - knots[:-1], 0, np.diff(knots))


def _bends(knots: Floats, span: slice, width: int, sizes: Floats, seconds: Floats) -> Floats:
    """One row for each inner knot: its change of slope, as a share of the step's time there."""
    inner = knots[1:-1]
    at_knot = sizes.round() == inner[:, None]
    rows = np.zeros((len(inner), width))
    rows[:, span] = np.diff(np.eye(len(knots) - 1), axis=0) * (inner * at_knot.sum(1) / (at_knot @ seconds))[:, None]
    return rows


def _curve(knots: Floats, start: float, slopes: Floats) -> Curve:
    return Curve(tuple(knots.astype(int).tolist()), tuple(np.cumsum([start, *slopes * np.diff(knots)]).tolist()))
