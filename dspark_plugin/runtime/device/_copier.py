"""Filling each request's block from the better source: the drafter, or a copy. Nothing here waits for the device."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dspark_plugin.drafter.copies import LONGEST_MATCH, before_a_stop, find_copies
from dspark_plugin.runtime.device._buffers import AllocationGuard, Calibrator, HostRing
from dspark_plugin.scheduler import Copies
from dspark_plugin.scheduler.confidence import copy_logits, prefers_copy

NOTES = 5
"""What the host hears of each block: whether it is the copy, the match's length, each source's first token, and the
copy's length."""
_MOST_STOP_TOKENS = 16  # a copy may run past any others of a request, which only wastes its slots


@dataclass(frozen=True, kw_only=True, slots=True)
class Texts:
    """A batch's texts, anchors included, as `find_copies` takes them."""

    history: Tensor
    rows: Tensor
    lengths: Tensor
    bounds: NDArray[np.integer]


@dataclass(frozen=True, kw_only=True, slots=True)
class Blocks:
    """On the device, until the next are made."""

    tokens: Tensor  # [requests, size]
    notes: Tensor  # [requests, NOTES]
    confidences: Tensor  # [requests, size], calibrated

    @property
    def copied(self) -> Tensor:
        return self.notes[:, 0] > 0

    def within(self, reach: int) -> Self:
        return type(self)(tokens=self.tokens[:, :reach], notes=self.notes, confidences=self.confidences[:, :reach])


class Copier:
    def __init__(
        self,
        *,
        slots: int,
        requests: int,
        size: int,
        vocab_size: int,
        device: torch.device,
        allocations: AllocationGuard,
        broadcast: Callable[[Tensor], object],
    ) -> None:
        """`broadcast` gives a tensor the first rank's values, since ranks can differ in a confidence's last bit."""
        self.size, self._vocab_size, self._allocations, self._broadcast = size, vocab_size, allocations, broadcast
        self._calibrate = Calibrator(slots=slots, requests=requests, block_size=size, device=device)
        self._packed = torch.zeros(requests, size + NOTES, dtype=torch.int64, device=device)
        self._confidences = torch.zeros(requests, size, dtype=torch.float32, device=device)
        self._stop_ring = HostRing(slots, (requests, _MOST_STOP_TOKENS), device)
        self._stop_tokens = torch.zeros(requests, _MOST_STOP_TOKENS, dtype=torch.float32, device=device)
        self._sent_stop_rows: Sequence[NDArray[np.float32]] = ()

    @functools.cached_property
    def _logits(self) -> Tensor:
        """By the length of a match. It is made late, since a sleeping vLLM discards what came with the weights."""
        by_match = copy_logits(np.arange(LONGEST_MATCH + 1), self.size)
        return torch.tensor(by_match, dtype=torch.float32, device=self._packed.device)

    def stop_row(self, stop_tokens: Iterable[int | None]) -> NDArray[np.float32]:
        """The tokens that end a request, as a call takes them. Make it once for each request, and keep it."""
        known = (token for token in stop_tokens if token is not None and 0 <= token < self._vocab_size)
        row, tokens = np.full(_MOST_STOP_TOKENS, -1, np.float32), list(islice(known, _MOST_STOP_TOKENS))
        row[: len(tokens)] = tokens
        return row

    def _on_device(self, stop_rows: Sequence[NDArray[np.float32]]) -> Tensor:
        """They are sent only when the batch has changed."""
        count, sent = len(stop_rows), self._sent_stop_rows
        if count > len(sent) or any(map(operator.is_not, stop_rows, sent)):
            pinned, array = self._stop_ring.next(count)
            array[:] = stop_rows
            self._stop_tokens[:count].copy_(pinned, non_blocking=True)
            self._sent_stop_rows = stop_rows
        return self._stop_tokens[:count]

    def __call__(
        self,
        texts: Texts,
        stop_rows: Sequence[NDArray[np.float32]],
        calibration: tuple[NDArray[np.floating], NDArray[np.integer], NDArray[np.floating]] | None,
        drafts: Tensor | None = None,
        confidences: Tensor | None = None,
        rested: Tensor | None = None,
        price: float = 0.0,
        reach: int = 0,
    ) -> Blocks:
        """`calibration` is the copies' table, and each request's kind and shift. With none, copies are only noted.

        `drafts` and their calibrated `confidences` are [requests, block_size]. Those of the `rested` are void.
        """
        count, size = len(texts.rows), self.size
        packed, chances = self._packed[:count], self._confidences[:count]
        blocks = Blocks(tokens=packed[:, :size], notes=packed[:, size:], confidences=chances)
        copied, matched, first_copy, first_draft, copy_length = blocks.notes.unbind(1)
        done = False
        with self._allocations:
            tokens, matched[:] = find_copies(texts.history, texts.rows, texts.lengths, texts.bounds, size)
            tokens.clamp_(0, self._vocab_size - 1)  # a prompt's image may have ids beyond it
            # From a stop token on, a copy holds token 0 and has no chance. The target verifies it like any other.
            filled = before_a_stop(tokens, self._on_device(stop_rows))
            torch.mul(tokens, filled, out=blocks.tokens)
            torch.sum(filled, 1, out=copy_length)
            first_copy[:], copied[:] = tokens[:, 0], calibration is not None
            # The source is chosen by the whole copy's chances, since the answer's end would cut a drafted block too.
            whole = chances
            if calibration is not None:
                whole = self._calibrate(self._logits[matched], *calibration)
                torch.mul(whole, filled, out=chances)
            if drafts is not None and confidences is not None:
                own, wins = drafts.shape[1], prefers_copy(whole[:, :reach], confidences, price)
                wins = wins if rested is None else wins | rested
                first_draft[:], copied[:] = drafts[:, 0], wins
                blocks.tokens[:, :own] = blocks.tokens[:, :own].where(wins[:, None], drafts)
                chances[:, :own] = chances[:, :own].where(wins[:, None], confidences)
                chances[:, own:] *= wins[:, None]
            done = True
        if not done:  # any token at all is a sound copy
            packed.zero_(), chances.zero_(), copied.fill_(1)
            if drafts is not None and rested is None:
                blocks.tokens[:, : drafts.shape[1]], copied[:] = drafts, 0
        if drafts is not None or calibration is not None:
            self._broadcast(packed)
        return blocks


def read_notes(
    notes: NDArray[np.floating],
    came: NDArray[np.integer],
    *,
    drafted: NDArray[np.bool_],
    looked: NDArray[np.bool_],
    block_size: int,
) -> Copies:
    """[rounds, NOTES] on the host, with the first token that came out of each round."""
    chosen, matched, first_copy, first_draft, copy_length = notes.T
    return Copies(
        block_size=block_size,
        drafted=drafted,
        looked=looked,
        matched=matched.astype(np.intp) * looked,
        chosen=(chosen > 0) & looked,
        copy_hit=first_copy == came,
        draft_hit=first_draft == came,
        lengths=copy_length.astype(np.intp),
    )
