"""Whether a step gave the logits that whole blocks give for the same tokens, but for rounding."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

_COLUMNS, _BEST_TOKENS = 256, 8
_ROUNDINGS_PER_LAYER = 10
_SLOTS_PER_GROUP, _ROWS_TO_TRUST = 4, 3
_MOST_GUMBEL_NOISE = 25  # one token in 10¹⁰ draws more


class Disagreement(Exception):
    """A step gave something else than whole blocks do."""


@dataclass(frozen=True)
class Logits:
    """What is kept of a step's logits, on the host. A fault moves all of a row, so a few columns show it."""

    columns: NDArray[np.float32]  # [rows, 256], spread over the vocabulary
    best_values: NDArray[np.float32]  # [rows, 8], the highest first
    best_tokens: NDArray[np.int64]  # [rows, 8]

    @classmethod
    def of(cls, logits: torch.Tensor) -> Self:
        """[rows, vocabulary] on the device. This waits for it."""
        best = logits.topk(min(_BEST_TOKENS, logits.shape[1]))
        columns = logits[:, :: max(logits.shape[1] // _COLUMNS, 1)].to("cpu", torch.float32, copy=True)
        return cls(columns.numpy(), best.values.float().cpu().numpy(), best.indices.cpu().numpy())

    def __getitem__(self, rows: slice) -> Self:
        return type(self)(self.columns[rows], self.best_values[rows], self.best_tokens[rows])


@dataclass(frozen=True, kw_only=True)
class Round:
    """One request's part of a step."""

    inputs: list[int]
    """The anchor, and the drafts that were verified. Each has a row of the logits."""
    logits: Logits
    outputs: list[int]


@dataclass(frozen=True)
class Reference:
    """A greedy text that whole blocks gave, with the logits that followed each token from the prompt's end on."""

    text: list[int]
    columns: dict[int, NDArray[np.float32]]
    """By the token's position."""


@dataclass(frozen=True)
class Played:
    """One request of a run."""

    reference: Reference
    text: list[int]
    """Before its first round."""
    temperature: float
    rounds: list[Round]


def rounding_error(dtype: torch.dtype, layers: int) -> float:
    """How far two correct runs differ, as a share of the logits' spread, if all their roundings are independent.

    A rounding is uniform within half a unit in the last place, and the errors of both runs add as squares. A GPU may
    multiply float32 with float16's ten bits, so no type counts as finer than that.
    """
    unit = max(torch.finfo(dtype).eps, torch.finfo(torch.float16).eps)
    return unit * math.sqrt(2 * _ROUNDINGS_PER_LAYER * layers / 12)


def distance(run: Sequence[Played]) -> float:
    """How far a run's logits are from the reference's, as a share of their spread.

    Rounding can send one token to another expert, which moves that row alone. A fault moves a request's rows, or those
    of some slots in a step. So this is the median of the worst such group. A group of one or two rows counts for less,
    but it still counts: a gross fault changes the text, and then no later row can be compared.
    """
    groups: defaultdict[object, list[float]] = defaultdict(list)
    for request, played in enumerate(run):
        for step, slot, error in _errors(played):
            if math.isnan(error):
                return math.inf
            groups[request].append(error)
            groups[step, slot // _SLOTS_PER_GROUP].append(error)
    weighed = (statistics.median(errors) * min(len(errors) / _ROWS_TO_TRUST, 1) for errors in groups.values())
    return max(weighed, default=0.0)


def require_agreement(run: Sequence[Played], tolerance: float) -> None:
    batch = f"in a batch of {len(run)}"
    if (found := distance(run)) > tolerance:
        differ = "are not finite" if math.isinf(found) else f"differ from those of whole blocks by {found:.1%}"
        raise Disagreement(f"{batch}, the logits {differ}, and rounding explains {tolerance:.1%}")
    for played in run:
        if not all(_follows_its_logits(each, played.temperature, tolerance) for each in played.rounds):
            raise Disagreement(f"{batch}, a token came out that the target's logits rule out")


def _errors(played: Played) -> Iterator[tuple[int, int, float]]:
    """The step, slot and error of each row whose tokens, and all before them, are the reference's."""
    reference, text = played.reference, list(played.text)
    for step, taken in enumerate(played.rounds):
        anchor = len(text) - 1
        for slot, columns in enumerate(taken.logits.columns):
            # The text stands for the anchor that the engine read, so that a wrong one shows in the logits.
            same_tokens = text + taken.inputs[1 : slot + 1] == reference.text[: anchor + slot + 1]
            if same_tokens and (wanted := reference.columns.get(anchor + slot)) is not None:
                allowed = np.isfinite(wanted)  # a model may rule tokens out
                with np.errstate(invalid="ignore"):
                    yield step, slot, float((columns[allowed] - wanted[allowed]).std() / wanted[allowed].std())
        text += taken.outputs


def _follows_its_logits(taken: Round, temperature: float, tolerance: float) -> bool:
    """Each token that came out is its row's best or nearly so, and each but the last was that row's draft."""
    outputs, logits = taken.outputs, taken.logits
    if not 0 < len(outputs) <= len(taken.inputs) or outputs[:-1] != taken.inputs[1 : len(outputs)]:
        return False
    for token, columns, values, tokens in zip(
        outputs, logits.columns, logits.best_values, logits.best_tokens, strict=False
    ):
        slack = _MOST_GUMBEL_NOISE * temperature + tolerance * columns[np.isfinite(columns)].std()
        at_most = values[tokens == token][0] if token in tokens else values[-1]
        if not at_most >= values[0] - slack:
            return False
    return True
