"""Fitting the cost model to timed steps."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import nnls

from dspark_plugin.scheduler import _tuning as tuning
from dspark_plugin.scheduler.cost._graphs import Graphs
from dspark_plugin.scheduler.cost._model import CostModel, Curve

Floats = NDArray[np.float64]


class Timing(enum.Enum):
    """What a step's time is a sample of."""

    DECODE = enum.auto()
    """A step that ran as it was planned. Costs are learned from no other."""
    PREFILL = enum.auto()
    """Mostly a prefill, which plain decoding would have run too. The sample's sizes are those of the rest."""
    OTHER = enum.auto()


@dataclass(frozen=True, kw_only=True, slots=True)
class StepSample:
    requests: int
    tokens: int
    prompt_tokens: int = 0
    """Of the `tokens`, those that prompts bring beyond one for each request."""
    context_tokens: int
    drafted: float
    sampled: float = 0.0
    """Both are shares of the requests."""
    slot_share: float = 1.0
    """Of each block that it drafted, the part that the drafter filled."""
    shortlisted: bool = False
    branched: bool = False
    """It verified trees. They have graphs of their own, so `tokens` then include the padding."""
    trimmed: bool = False
    seconds: float
    timing: Timing = Timing.DECODE
    seconds_before_target: float = 0.0
    """Of a plain step's `seconds`, those before the target's pass began. Only there can the host hold the device up."""
    worker_seconds: float = 0.0
    """The host's time in the plugin's work on drafts during those `seconds`, lookups apart."""
    lookups: int = 0
    lookup_seconds: float = 0.0
    """The number of lookups that ran during those `seconds`, and the host's time in them."""

    @property
    def is_plain(self) -> bool:
        return not self.drafted and self.tokens == self.requests + self.prompt_tokens


@dataclass(frozen=True)
class Samples:
    """Many steps, or means of steps, as one array for each field."""

    requests: Floats
    context_tokens: Floats
    drafted: Floats
    trimmed: Floats
    sampled: Floats
    slot_share: Floats
    shortlisted: Floats
    branched: Floats
    tokens: Floats
    """After padding."""
    eager: Floats
    seconds: Floats

    @classmethod
    def of(cls, samples: Sequence[StepSample], graphs: Graphs) -> "Samples":
        rows = [
            (
                s.requests,
                s.context_tokens,
                s.drafted,
                s.trimmed,
                s.sampled,
                s.slot_share,
                s.shortlisted,
                s.branched,
                s.tokens,
                False,
                s.seconds,
            )
            for s in samples
        ]
        made = cls(*np.array(rows, dtype=np.float64).T)
        padded, is_eager = graphs.as_run(made.tokens, made.requests)
        made.tokens[:], made.eager[:] = np.where(made.branched, made.tokens, padded), is_eager * (1 - made.branched)
        return made

    def predicted_by(self, model: CostModel) -> Floats:
        return model.tree_seconds * self.branched + model.seconds_as_run(
            self.requests,
            self.context_tokens,
            self.drafted,
            self.trimmed,
            self.tokens,
            self.eager,
            self.sampled,
            self.slot_share,
            self.shortlisted,
        )


def fit_cost_model(samples: Sequence[StepSample], graphs: Graphs | None = None) -> CostModel:
    graphs = graphs or Graphs()
    return fit_weighted(Samples.of(samples, graphs), np.ones(len(samples)), graphs)


def fit_weighted(samples: Samples, weights: Floats, graphs: Graphs) -> CostModel:
    """Least squares on relative error. Every coefficient is a non-negative rise, so the fit is monotone.

    The shortlist's saving multiplies a curve that is being fitted too. So it is taken from `graphs`, if that is an
    earlier fit, and then corrected by what is left over.
    """
    earlier = graphs if isinstance(graphs, CostModel) else CostModel()
    requests, tokens, seconds = samples.requests, samples.tokens, samples.seconds
    context, drafted = samples.context_tokens[:, None], samples.drafted[:, None]
    request_knots, token_knots = _knots(requests, 2), _knots(tokens, 2 ** (1 / tuning.CELLS_PER_OCTAVE))
    drafting = requests * samples.drafted * samples.slot_share
    heads = 1 - earlier.shortlist_saving * samples.shortlisted[:, None]
    draft_knots = _knots(np.concatenate([requests, drafting[drafting > 0]]), 2)
    columns = {
        "fixed": np.ones_like(context),
        "requests": _ramps(requests, request_knots),
        "kv": context,
        "verify": _ramps(tokens, token_knots),
        "attention": context * (tokens / requests)[:, None],
        "first_draft": heads * (drafted > 0),
        "draft": heads * _ramps(drafting, draft_knots),
        "draft_kv": drafted * context,
        "sampling": (samples.sampled * tokens)[:, None],
        "draft_sampling": (samples.sampled * drafting)[:, None],
        "tree": samples.branched[:, None],
        "ragged": samples.trimmed[:, None],
        "eager": samples.eager[:, None],
        "draft_eager": graphs.drafts_eagerly(drafting)[:, None],
    }
    ends = np.cumsum([block.shape[1] for block in columns.values()])
    span = {name: slice(end - columns[name].shape[1], end) for name, end in zip(columns, ends, strict=True)}
    errors = np.hstack(list(columns.values())) * (np.sqrt(weights) / seconds)[:, None]
    width = errors.shape[1]
    # Trimming is free until the samples insist, since its price is easily mistaken for a flat curve.
    doubt = np.eye(width)[span["ragged"]] / np.median(seconds)
    # Where all samples are of trees, their price could stand in for the fixed costs.
    trees = np.eye(width)[span["tree"]] * tuning.TIE_BREAK_WEIGHT / np.median(seconds)
    # Where all samples lie past the graphs' end, a cliff could stand in for the fixed costs.
    cliffs = np.eye(width)[span["eager"].start :] * tuning.TIE_BREAK_WEIGHT / np.median(seconds)
    # So could sampling for the curves, where all requests sample.
    sampling = np.eye(width)[span["sampling"].start : span["draft_sampling"].stop] * tuning.TIE_BREAK_WEIGHT
    sampling *= np.median(requests / seconds)
    system = np.vstack(
        [
            errors,
            tuning.STIFFNESS * _bends(token_knots, span["verify"], width, tokens, seconds),
            tuning.STIFFNESS
            * _bends(draft_knots, span["draft"], width, np.where(drafting, drafting, requests), seconds),
            # The curve in requests is stiffer, or it could trade places with the curve in tokens.
            _bends(request_knots, span["requests"], width, requests, seconds),
            doubt,
            trees,
            cliffs,
            sampling,
        ]
    )
    norms = np.maximum(np.linalg.norm(system, axis=0), np.finfo(float).eps)
    wanted = np.concatenate([np.sqrt(weights), np.zeros(len(system) - len(errors))])
    solution = nnls(system / norms, wanted, maxiter=width**2)[0] / norms

    fitted = {name: solution[where] for name, where in span.items()}
    model = CostModel(
        # Wild timings can leave all of the cost to the other terms, and the smallest step free.
        fixed_seconds=max(fitted["fixed"].item(), float((seconds / tokens).min() / tokens.max())),
        requests=_curve(request_knots, 0.0, fitted["requests"]),
        verify=_curve(token_knots, 0.0, fitted["verify"]),
        draft=_curve(draft_knots, fitted["first_draft"].item(), fitted["draft"]),
        kv_seconds_per_token=fitted["kv"].item(),
        draft_kv_seconds_per_token=fitted["draft_kv"].item(),
        attention_seconds_per_pair=fitted["attention"].item(),
        ragged_seconds=fitted["ragged"].item(),
        eager_seconds=fitted["eager"].item(),
        draft_eager_seconds=fitted["draft_eager"].item(),
        sampling_seconds_per_token=fitted["sampling"].item(),
        draft_sampling_seconds_per_request=fitted["draft_sampling"].item(),
        tree_seconds=fitted["tree"].item(),
        shortlist_saving=earlier.shortlist_saving,
    ).with_graphs(graphs)
    if not samples.shortlisted.any():
        return model
    # What a change in the saving would do to each error, less all that the other terms could make up for.
    effects = np.zeros(len(system))
    effects[: len(errors)] = -samples.shortlisted * model.draft(drafting) * np.sqrt(weights) / seconds
    in_use = (system / norms)[:, solution > 0]
    effects -= in_use @ np.linalg.lstsq(in_use, effects, rcond=None)[0]
    towards_guess = tuning.GUESS_SAMPLES * (tuning.GUESSED_SHORTLIST_SAVING - model.shortlist_saving)
    change = (effects @ (wanted - system @ solution) + towards_guess) / (effects @ effects + tuning.GUESS_SAMPLES)
    return replace(
        model, shortlist_saving=float(np.clip(model.shortlist_saving + change, 0, tuning.MAX_SHORTLIST_SAVING))
    )


def _knots(sizes: Floats, spacing: float) -> Floats:
    """Sampled sizes, far enough apart that each stretch rests on several samples. A short pass may be under 1."""
    smallest, *rest = np.unique(np.where(sizes < 1, sizes.round(1), sizes.round())).tolist()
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
    distances = np.abs(sizes.round() - inner[:, None])
    at_knot = distances == distances.min(axis=1, keepdims=True)
    rows = np.zeros((len(inner), width))
    rows[:, span] = np.diff(np.eye(len(knots) - 1), axis=0) * (inner * at_knot.sum(1) / (at_knot @ seconds))[:, None]
    return rows


def _curve(knots: Floats, start: float, slopes: Floats) -> Curve:
    return Curve(tuple(knots.astype(int).tolist()), tuple(np.cumsum([start, *slopes * np.diff(knots)]).tolist()))
