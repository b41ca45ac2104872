"""Blocks to replay: what the confidence head said of each slot, and its true chance."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq
from scipy.special import expit, logit

from dspark_plugin.commands.calibrate import METHODS
from dspark_plugin.scheduler import survival, within
from dspark_plugin.scheduler.confidence import COPY_SIZE, Recording, Trace
from dspark_plugin.support import InputError

PAPER_BLOCK_SIZE, PAPER_ACCEPTED_LENGTH = 7, 4.727  # for Qwen3-4B (Cheng et al., 2026)
_BLOCKS = 50_000


@dataclass(frozen=True)
class Workload:
    logits: NDArray[np.floating]  # [blocks, block_size]
    chances: NDArray[np.float64]  # [blocks, block_size]; that a slot is accepted, if all before it are
    kinds: NDArray[np.integer]  # [blocks]
    matched: NDArray[np.integer] | None = None  # [blocks]; the length of the match that each round's copy follows
    copy_chances: NDArray[np.float64] | None = None  # [blocks, copy_size]
    copy_lengths: NDArray[np.integer] | None = None  # [blocks]; the slots before a stop token, by default all
    tree_surplus: Mapping[int, float] = field(default_factory=dict)  # by its nodes, what a tree adds to a round

    @property
    def block_size(self) -> int:
        return self.logits.shape[1]

    @property
    def copy_size(self) -> int:
        return 0 if self.copy_chances is None else self.copy_chances.shape[1]

    @property
    def accepted_length(self) -> float:
        """With whole blocks, the bonus token included."""
        return 1 + float(survival(self.chances).sum(axis=1).mean())

    @property
    def chances_of_the_better_source(self) -> NDArray[np.float64]:
        if (copies := self.copy_chances) is None:
            return self.chances
        drafts = np.pad(self.chances, ((0, 0), (0, self.copy_size - self.block_size)))
        return np.where((survival(copies).sum(axis=1) > survival(drafts).sum(axis=1))[:, None], copies, drafts)

    def at_length(self, accepted_length: float) -> "Workload":
        """With every slot's log-odds moved alike, so that whole blocks have this accepted length."""
        odds, wanted = (
            logit(self.chances.clip(1e-9, 1 - 1e-9)),
            np.clip(accepted_length, 1.001, self.block_size + 0.999),
        )

        def moved(by: float) -> Workload:
            return replace(self, chances=expit(odds + by))

        return moved(brentq(lambda by: moved(by).accepted_length - wanted, -50, 50, xtol=1e-4))

    def rows(self, step: int, requests: int) -> NDArray[np.intp]:
        """The blocks of one step. Each user goes through them in recorded order, from a place of its own.

        Neighbours in a trace are often one request's. Dealt across a batch, they would make all its users alike, and
        no user's next block like its last.
        """
        return (step + np.arange(requests) * len(self.logits) // requests) % len(self.logits)


def synthetic(
    accepted_length: float = PAPER_ACCEPTED_LENGTH,
    block_size: int = PAPER_BLOCK_SIZE,
    *,
    measured_over: int | None = None,
    overconfidence: float = 0.3,
    seed: int = 0,
) -> Workload:
    """Blocks differ in how easy they are, and slots within them. The head adds `overconfidence` to each logit.

    `accepted_length` is that of blocks of `measured_over`, by default of `block_size`.
    """
    measured_over = measured_over or block_size
    if not 1 < accepted_length < measured_over + 1:
        raise InputError(f"with blocks of {block_size}, the accepted length must be above 1 and below {block_size + 1}")
    rng = np.random.default_rng(seed)
    spread = rng.normal(0, 1.2, (_BLOCKS, 1)) + rng.normal(0, 1.3, (_BLOCKS, max(block_size, measured_over)))

    def excess(level: float) -> float:
        return 1 + survival(expit(spread[:, :measured_over] + level)).sum(axis=1).mean() - accepted_length

    level, spread = brentq(excess, -50, 50, xtol=1e-4), spread[:, :block_size]
    return Workload(spread + level + overconfidence, expit(spread + level), np.zeros(_BLOCKS, dtype=np.intp))


def replayed(
    trace: Trace, plain_rounds: NDArray[np.float64] | None = None, useful: NDArray[np.integer] | None = None
) -> Workload:
    """A trace has no label past a cut or a rejection. So the true chances are taken from a calibration fitted to it.

    A server stops drafting on poor text, which would then be missing. So each block also stands for the text of the
    `plain_rounds` that followed it. Past its `useful` slots, a round's answer has ended.
    """
    chances = within(_fitted_chances(trace), useful)
    rows = _repeated(chances, plain_rounds)
    return Workload(trace.logits[rows], chances[rows], trace.kinds[rows])


def recorded(recording: Recording) -> Workload:
    """With copies, if it has any. A round without the draft pass is given the latest block that the drafter made."""
    drafted, copied, beside = recording.drafted, recording.copied, recording.beside
    if copied is None or drafted.logits.shape[1] > COPY_SIZE:
        return replayed(drafted, recording.plain_after, recording.useful_drafts)
    chances = within(_fitted_chances(drafted)[beside], recording.useful_beside)
    copy_chances = within(_fitted_chances(copied), np.minimum(recording.useful_beside, recording.copy_lengths))
    rows = _repeated(
        chances, (recording.plain_after / np.maximum(np.bincount(beside, minlength=len(drafted)), 1))[beside]
    )
    return Workload(
        drafted.logits[beside[rows]],
        chances[rows],
        copied.kinds[rows],
        recording.matched[rows],
        copy_chances[rows],
        recording.copy_lengths[rows],
    )


def _fitted_chances(trace: Trace) -> NDArray[np.float64]:
    chances, possible = np.zeros(trace.logits.shape), ~np.isneginf(trace.logits[:, 0])
    for kind in np.unique(trace.kinds[possible]):
        own = (trace.kinds == kind) & possible
        chances[own] = METHODS["scale-bias"](trace.select(own)).confidences(trace.logits[own])
    return chances


def _repeated(chances: NDArray[np.float64], plain_rounds: NDArray[np.float64] | None) -> NDArray[np.intp]:
    if plain_rounds is None or not plain_rounds.any():
        return np.arange(len(chances))
    ends = np.cumsum(1 + plain_rounds / (1 + survival(chances).sum(axis=1)))
    count = min(round(ends[-1]), max(len(chances), _BLOCKS))
    return ends.searchsorted((np.arange(count) + 0.5) * ends[-1] / count)
