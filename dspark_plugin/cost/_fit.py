"""Fitting the cost model to timed steps."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import nnls

from dspark_plugin.cost._model import CostModel, Curve

# How much a bend in a curve counts against it, next to a relative error of the same size.
# Enough to carry a slope across a stretch with no sample; too little to flatten a real knee.
_STIFFNESS = 0.15


@dataclass(frozen=True, kw_only=True)
class StepSample:
    requests: int
    tokens: int
    context_tokens: int
    drafted: bool
    seconds: float


def fit_cost_model(samples: Sequence[StepSample], buckets: Sequence[int] = ()) -> CostModel:
    """Least squares on relative error. Every coefficient is a non-negative rise, so the fit is monotone."""
    seconds = np.array([sample.seconds for sample in samples])
    requests = np.array([sample.requests for sample in samples])
    context = np.array([sample.context_tokens for sample in samples])[:, None]
    drafted = np.array([sample.drafted for sample in samples])[:, None]
    tokens = CostModel(buckets=tuple(buckets)).padded([sample.tokens for sample in samples])
    request_knots, token_knots = _knots(requests), _knots(tokens)

    # Requests cost a straight line: a free curve could trade places with the token curve.
    columns = {
        "fixed": np.ones_like(context),
        "request": requests[:, None],
        "kv": context,
        "verify": _ramps(tokens, token_knots),
        "first_draft": drafted,
        "draft": drafted * _ramps(requests, request_knots),
        "draft_kv": drafted * context,
    }
    ends = np.cumsum([block.shape[1] for block in columns.values()])
    span = {name: slice(end - columns[name].shape[1], end) for name, end in zip(columns, ends, strict=True)}
    errors = np.hstack(list(columns.values())) / seconds[:, None]
    bends = np.vstack(
        [
            _bends(token_knots, span["verify"], errors.shape[1], tokens, seconds),
            _bends(request_knots, span["draft"], errors.shape[1], requests, seconds),
        ]
    )
    system = np.vstack([errors, bends])
    norms = np.maximum(np.linalg.norm(system, axis=0), 1e-12)
    wanted = np.concatenate([np.ones(len(errors)), np.zeros(len(bends))])
    solution = nnls(system / norms, wanted, maxiter=100 * len(norms))[0] / norms

    fitted = {name: solution[where] for name, where in span.items()}
    return CostModel(
        fixed_seconds=fitted["fixed"].item(),
        requests=Curve((0, 1), (0.0, fitted["request"].item())),
        verify=_curve(token_knots, 0.0, fitted["verify"]),
        draft=_curve(request_knots, fitted["first_draft"].item(), fitted["draft"]),
        kv_seconds_per_token=fitted["kv"].item(),
        draft_kv_seconds_per_token=fitted["draft_kv"].item(),
        buckets=tuple(buckets),
    )


def _knots(sizes: NDArray[np.int64]) -> NDArray[np.int64]:
    """Sampled sizes about a doubling apart, so that each stretch rests on several samples."""
    knots = [sizes.max()]
    for size in np.unique(sizes)[::-1]:
        if 2 * size <= knots[-1] or size == sizes.min() < knots[-1]:
            knots.append(size)
    return np.array(knots[::-1])


def _ramps(sizes: NDArray[np.int64], knots: NDArray[np.int64]) -> NDArray[np.int64]:
    """[samples, stretches]: how much of each stretch between two knots a size covers."""
    return np.clip(sizes[:, None] - knots[:-1], 0, np.diff(knots))


def _bends(
    knots: NDArray[np.int64], span: slice, width: int, sizes: NDArray[np.int64], seconds: NDArray[np.float64]
) -> NDArray[np.float64]:
    """One row for each inner knot: its change of slope, as a share of the step's time there."""
    inner = knots[1:-1]
    weights = np.array([_STIFFNESS * knot / np.median(seconds[sizes == knot]) for knot in inner])
    rows = np.zeros((len(inner), width))
    rows[:, span] = np.diff(np.eye(len(knots) - 1), axis=0) * weights[:, None]
    return rows


def _curve(knots: NDArray[np.int64], start: float, slopes: NDArray[np.float64]) -> Curve:
    return Curve(tuple(knots.tolist()), tuple(np.cumsum([start, *slopes * np.diff(knots)]).tolist()))
