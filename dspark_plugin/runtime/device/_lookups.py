"""Lookups: the draft sources that need no model. docs/architecture.md says how to add one."""

import abc
from typing import NamedTuple

import torch
from torch import Tensor

from dspark_plugin.runtime.device import kernels
from dspark_plugin.scheduler.confidence import COPY

_PAGES_PER_STEP = 64
"""A search reads about so many pages for a whole batch, however long its texts are. That is 256 KiB."""
_LEAST_PAGES = 4
"""For each request: the newest, the one that it last copied from, and two of the others in turn."""


class Texts(NamedTuple):
    """The texts of a batch on the device, each with its anchor as the last token."""

    history: Tensor
    """[the engine's rows, any] of int32"""
    rows: Tensor
    """[requests]: each request's row."""
    stated_lengths: Tensor
    lengths_by_row: bool
    missing_tokens: int
    """The engine's `stated_lengths` may be by row or by request, and may leave out the anchor."""
    longest: int
    """A bound on the lengths that the host knows."""

    def lengths(self) -> Tensor:
        """[requests]. This takes a launch or two, which a kernel can save by reading the fields itself."""
        return (self.stated_lengths[self.rows] if self.lengths_by_row else self.stated_lengths) + self.missing_tokens


class Lookup(abc.ABC):
    """A request's proposal must depend on that request's text alone, and be the same on every rank."""

    def __init__(self, rows: int, device: torch.device) -> None:  # noqa: B027
        """Make any buffers here. The engine has so many `rows` for requests."""

    def forget(self, rows: Tensor) -> None:  # noqa: B027
        """These rows have gone to new requests."""

    @abc.abstractmethod
    def propose(self, texts: Texts, matched: Tensor, tokens: Tensor) -> None:
        """Fill [requests, slots] `tokens`, and [requests] `matched`, without waiting for the device.

        `matched` is how many of a text's last tokens support its proposal, or 0 if there is no proposal.
        """

    def propose_after(self, texts: Texts, drafts: Tensor, matched: Tensor, tokens: Tensor) -> None:
        """The same, with a row of `matched` and `tokens` for the texts followed by each number of their `drafts`.

        `drafts` are [at least the requests, any]. By default a lookup goes on only from the texts themselves.
        """
        self.propose(texts, matched[0], tokens[0])


class CopyLookup(Lookup):
    """Proposes what followed the longest earlier match of a text's last tokens. Of equal matches the latest wins.

    While a copy goes on, it is followed with no search. Otherwise a short text is searched whole, and a long one a
    few pages in each step.
    """

    def __init__(self, rows: int, device: torch.device) -> None:
        self._kernels = kernels.for_device(device)
        self._cursors = torch.zeros(rows, 2, dtype=torch.int32, device=device)
        """By row: how far back its last long match lay, and how many searches it has had."""
        self._no_drafts = torch.zeros(rows, 1, dtype=torch.int64, device=device)[:, :0]
        self._best: Tensor | None = None

    def forget(self, rows: Tensor) -> None:
        self._cursors.index_fill_(0, rows, 0)

    def propose(self, texts: Texts, matched: Tensor, tokens: Tensor) -> None:
        self.propose_after(texts, self._no_drafts, matched[None], tokens[None])

    def propose_after(self, texts: Texts, drafts: Tensor, matched: Tensor, tokens: Tensor) -> None:
        if self._best is None or len(self._best) < len(matched):
            self._best = drafts.new_zeros(len(matched), max(len(self._cursors) * _LEAST_PAGES, _PAGES_PER_STEP))
        pages = min(max(_PAGES_PER_STEP // len(texts.rows), _LEAST_PAGES), texts.longest // kernels.PAGE_TOKENS + 1)
        given = texts.history, texts.rows, texts.stated_lengths, texts.lengths_by_row, texts.missing_tokens, drafts
        self._kernels.search_pages(*given, self._cursors, self._best, pages)
        self._kernels.copy_best_match(*given, self._cursors, self._best, pages, matched, tokens)


LOOKUPS: dict[str, type[Lookup]] = {COPY: CopyLookup}
"""By name. Every process of a launch must hold the same ones, in the same order."""
