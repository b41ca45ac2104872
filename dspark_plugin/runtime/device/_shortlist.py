"""The drafter's two heads, over only the tokens of the shortlist.

A slot's logits come out over the whole vocabulary, with no chance for any other token. The engine samples from those
and keeps them, so a draft is verified against the very law that it was drawn from.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from dspark_plugin.runtime.device._buffers import copy_to_device
from dspark_plugin.runtime.planning import own_tokens, shortlist_sizes

MOST_RANKS = 4
"""Each tensor rank reads as many rows as the shortlist has. With more ranks, its own part of the head is smaller."""


@dataclass(frozen=True, kw_only=True)
class FullHeads:
    """An engine's unquantised heads, as this rank holds them. Both layers have a `weight` with a row for each token."""

    lm_head: Any
    markov_w2: Any
    vocab_size: int
    scale: float = 1.0
    lm_tokens: range
    """Those whose rows of the LM head this rank has."""
    all_reduce: Callable[[Tensor], Tensor]


class ShortlistHeads:
    def __init__(self, full: FullHeads, rows: int) -> None:
        """The engine has so many `rows` for requests."""
        self._full, self._is_split = full, len(full.lm_tokens) < full.vocab_size
        (shared, own), lm, markov = shortlist_sizes(full.vocab_size), full.lm_head.weight, full.markov_w2.weight
        self._shared_on_host, self._shared_set = np.arange(shared), set(range(shared))
        self._own_on_host = np.zeros((rows, own), np.int64)
        """A request with fewer tokens of its own has token 0 in the other places."""
        self._shared = torch.zeros(shared, dtype=torch.int64, device=lm.device)
        self._own = torch.zeros(rows, own, dtype=torch.int64, device=lm.device)
        self._lm_rows, self._markov_rows = lm.new_zeros(shared, lm.shape[1]), markov.new_zeros(shared, markov.shape[1])
        self._is_stale = True
        self._unsent_rows: set[int] = set()

    def mark_stale(self) -> None:
        """Call it if the engine may have slept or taken new weights. The next pass then copies all rows again."""
        self._is_stale = True

    def admit(self, prompts: Mapping[int, Sequence[int]]) -> None:
        """By row. A prompt may hold placeholders for images, which are no tokens."""
        for row, prompt in prompts.items():
            tokens = np.array(own_tokens(prompt, self._shared_set, self._own_on_host.shape[1]), np.int64)
            self._own_on_host[row] = 0
            self._own_on_host[row, : len(tokens)] = tokens * ((tokens >= 0) & (tokens < self._full.vocab_size))
        self._unsent_rows.update(prompts)

    @torch.inference_mode()
    def change(self, changes: NDArray[np.integer]) -> None:
        """[any, 2] shared places and their tokens."""
        places, tokens = changes[self._shared_on_host[changes[:, 0]] != changes[:, 1]].T
        if not len(places):
            return
        self._shared_set.difference_update(self._shared_on_host[places].tolist())
        self._shared_set.update(tokens.tolist())
        self._shared_on_host[places] = tokens
        was_stale, self._is_stale = self._is_stale, True
        if not was_stale:
            where, new = copy_to_device(self._shared.new_empty(2, len(places)), np.array([places, tokens]))
            self._shared[where], self._markov_rows[where] = new, self._full.markov_w2.weight[new]
            self._lm_rows[where] = self._rows_of_lm_head(new)
            self._is_stale = False

    @torch.inference_mode()
    def prepare(self) -> None:
        """Call before each pass, outside its graph. It copies to the device only what has changed."""
        if self._is_stale:
            copy_to_device(self._shared, self._shared_on_host.copy())
            torch.index_select(self._full.markov_w2.weight, 0, self._shared, out=self._markov_rows)
            self._rows_of_lm_head(self._shared, out=self._lm_rows)
        if self._is_stale or self._unsent_rows:
            rows = range(len(self._own)) if self._is_stale else self._unsent_rows
            span = slice(min(rows), max(rows) + 1)
            copy_to_device(self._own[span], self._own_on_host[span].copy())
        self._is_stale, self._unsent_rows = False, set()

    def begin_block(self, hidden: Tensor, rows: Tensor, dtype: torch.dtype) -> Callable[[int, Tensor], Tensor]:
        """From [requests, slots, width] states and each request's row, which for padding may be -1.

        The function that is returned takes a slot and the [requests, rank] input of `markov_w2`. It gives
        [requests, vocabulary] logits of that type, which hold until it is called again. Before that is done for any
        slot, it may be given several rows for each request, and then gives as many.
        """
        hidden, own, scale = hidden.to(self._lm_rows.dtype), self._own[rows], self._full.scale
        own_lm_rows = self._rows_of_lm_head(own.flatten()).unflatten(0, own.shape)
        shared_logits, own_logits = F.linear(hidden, self._lm_rows), torch.bmm(hidden, own_lm_rows.mT)
        if self._is_split:
            shared_logits, own_logits = self._full.all_reduce(shared_logits), self._full.all_reduce(own_logits)
        own_markov_rows = self._full.markov_w2.weight[own]
        scales = {"beta": scale, "alpha": scale}

        @functools.cache
        def no_chances(rows: int) -> Tensor:
            return hidden.new_full((rows, self._full.vocab_size), -torch.inf, dtype=dtype)

        def of_paths(slot: int, markov_input: Tensor) -> Tensor:
            by_request, like = markov_input.unflatten(0, (len(hidden), -1)), markov_input.dtype
            of_own = own_logits[:, slot, None].to(like).baddbmm(by_request, own_markov_rows.mT, **scales)
            of_shared = F.linear(by_request, self._markov_rows).add_(shared_logits[:, slot, None])
            logits = no_chances(len(markov_input)).view(*by_request.shape[:2], -1)
            logits.scatter_(2, own[:, None].expand_as(of_own), of_own.to(dtype))
            of_shared = (of_shared if scale == 1 else of_shared * scale).to(dtype)
            return logits.index_copy_(2, self._shared, of_shared).flatten(0, 1)

        def of_slot(slot: int, markov_input: Tensor) -> Tensor:
            if len(markov_input) > len(hidden):
                return of_paths(slot, markov_input)
            logits = no_chances(len(hidden))
            of_own = own_logits[:, slot, None].to(markov_input.dtype)
            of_own = of_own.baddbmm_(markov_input[:, None], own_markov_rows.mT, **scales)[:, 0]
            of_shared = (
                shared_logits[:, slot].to(markov_input.dtype).addmm_(markov_input, self._markov_rows.T, **scales)
            )
            # A token may be in both parts. The shared one is written last, so that all ranks keep the same logit.
            return logits.scatter_(1, own, of_own.to(dtype)).index_copy_(1, self._shared, of_shared.to(dtype))

        return of_slot

    def _rows_of_lm_head(self, tokens: Tensor, out: Tensor | None = None) -> Tensor:
        """A row that another rank holds is zero here, so the ranks' logits add up to the whole head's."""
        weight, held = self._full.lm_head.weight, self._full.lm_tokens
        if not self._is_split:
            return torch.index_select(weight, 0, tokens, out=out)
        nearest = tokens.clamp(held.start, held.stop - 1)
        return torch.index_select(weight, 0, nearest - held.start, out=out).mul_((nearest == tokens)[:, None])
