"""The target's passes for one batch, on a cache of Transformers that can be taken back to an accepted token."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, DynamicLayer

from dspark_plugin.decoding._plain import TOKENS_IN_A_PASS, cache_argument
from dspark_plugin.drafter.model import taps_in

Tokens = Sequence[Sequence[int]]


def holds_only_tokens(target: Any) -> bool:
    """Whether its cache has just keys and values for each token. Only such a target can verify a tree here."""
    config = target.config.get_text_config()
    kinds = {*(getattr(config, "layer_types", None) or ())}
    layers = DynamicCache(config=config).layers
    return kinds <= {"full_attention", "sliding_attention"} and all(isinstance(each, DynamicLayer) for each in layers)


def passes_of(target: Any, taps: Sequence[int]) -> "SharedPasses | SeparatePasses":
    return SharedPasses(target, taps) if holds_only_tokens(target) else SeparatePasses(target, taps)


class SharedPasses:
    """For a target whose cache holds keys and values for each token, from which a rejected draft can be cut.

    Masks are built from positions alone. So requests of any lengths, verifying any numbers of drafts, share a pass.
    """

    def __init__(self, target: Any, taps: Sequence[int]) -> None:
        self._target, self._taps, config = target, taps, target.config.get_text_config()
        window, kinds = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
        self._windows = {kind: None if kind == "full_attention" else window for kind in kinds or [None]}
        self._cache = DynamicCache()  # given no config, it keeps every position of a sliding layer too
        self._options = {cache_argument(target): self._cache, "use_cache": True, "output_hidden_states": True}

    def run(
        self, tokens: Tokens, positions: Tensor, logit_rows: int, sees: Tensor | None
    ) -> tuple[list[Tensor], Tensor]:
        """Each request's last logits, and the taps of its new tokens, which are padded on the left.

        [requests, columns] `positions` end with those of the new tokens, and are -1 for padding. In trees,
        `sees` says which new tokens each new token attends to.
        """
        width = max(map(len, tokens))
        ids = torch.tensor([[0] * (width - len(row)) + list(row) for row in tokens], device=positions.device)
        taps, end = [], positions.shape[1] - width
        for part in ids.split(TOKENS_IN_A_PASS, dim=1):  # only a prompt is that long, and only its last logits count
            start, end = end, end + part.shape[1]
            masks = {
                kind: self._mask(positions[:, :end], end - start, window, sees)
                for kind, window in self._windows.items()
            }
            output = self._target(
                input_ids=part,
                position_ids=positions[:, start:end].clamp(min=0),
                # Not every model takes a mask for each type, but all take a single one.
                attention_mask=masks if len(masks) > 1 else next(iter(masks.values())),
                logits_to_keep=logit_rows,
                **self._options,
            )
            taps.append(taps_in(output.hidden_states, self._taps))
        return [own[-len(row) :] for own, row in zip(output.logits, tokens, strict=True)], torch.cat(taps, dim=1)

    def keep(self, rows: Sequence[int], lengths: Sequence[int], columns: Tensor) -> None:
        """Only these requests, each with so many tokens, which lie in those [requests, any] `columns`."""
        for layer in self._cache.layers:
            layer.keys, layer.values = cut(layer.keys, rows, columns), cut(layer.values, rows, columns)

    def _mask(self, positions: Tensor, width: int, window: int | None, sees: Tensor | None) -> Tensor:
        keys, queries = positions[:, None, :], positions[:, -width:, None]
        # Padding looks at padding, itself included, so that no row is empty and turns to NaN.
        visible = torch.where(queries >= 0, (keys >= 0) & (keys <= queries), keys < 0)
        if window is not None:
            visible &= queries - keys < window
        if sees is not None:
            visible[..., -width:] &= sees
        dtype = self._target.dtype
        return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)[:, None]


class SeparatePasses:
    """For a target that folds its tokens into a state, as recurrent and compressing layers do.

    A draft cannot be taken out of such a state. So each request verifies on a copy of a cache of its own, and after a
    rejection the original takes the accepted tokens in a second pass.
    """

    def __init__(self, target: Any, taps: Sequence[int]) -> None:
        self._target, self._taps, self._cache_argument = target, taps, cache_argument(target)
        self._accepted: list[tuple[Any, int]] = []
        """Each request's cache, and the number of tokens in it."""
        self._tried: list[tuple[Any, Sequence[int]]] = []
        """Each request's copy, and the tokens that it has taken since."""

    def run(
        self, tokens: Tokens, positions: Tensor, logit_rows: int, sees: Tensor | None
    ) -> tuple[list[Tensor], Tensor]:
        assert sees is None
        self._accepted = self._accepted or [(DynamicCache(config=self._target.config), 0) for _ in tokens]
        self._tried = [(copy.deepcopy(cache), row) for (cache, _), row in zip(self._accepted, tokens, strict=True)]
        outputs = [self._pass(cache, row, logit_rows) for cache, row in self._tried]
        taps = [taps_in(output.hidden_states, self._taps)[0] for output in outputs]
        padded = torch.nn.utils.rnn.pad_sequence(taps, batch_first=True, padding_side="left")
        return [output.logits[0] for output in outputs], padded

    def keep(self, rows: Sequence[int], lengths: Sequence[int], columns: Tensor) -> None:
        self._accepted = [(self._cache_up_to(row, length), length) for row, length in zip(rows, lengths, strict=True)]

    def _cache_up_to(self, row: int, length: int) -> Any:
        (cache, held), (tried, tokens) = self._accepted[row], self._tried[row]
        if length == held + len(tokens):
            return tried
        self._pass(cache, tokens[: length - held], 1)
        return cache

    def _pass(self, cache: Any, tokens: Sequence[int], logit_rows: int) -> Any:
        ids = torch.tensor([tokens], device=self._target.device)
        options = {self._cache_argument: cache, "use_cache": True, "output_hidden_states": True}
        return self._target(input_ids=ids, logits_to_keep=logit_rows, **options)


def cut(cached: Tensor, rows: Sequence[int], columns: Tensor) -> Tensor:
    """Of [requests, heads, columns, size], those rows, each with its own columns."""
    return cached[columns.new_tensor(rows)[:, None], :, columns].transpose(1, 2)
