"""The target and the drafter's context for one batch, with KV caches that roll back.

Rows are padded to the longest. A cache entry carries its position, or -1 if it is padding, and masks are
built from positions alone. So requests of any lengths, verifying any numbers of drafts, share a pass.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from dspark_plugin.decoding._plain import cache_argument
from dspark_plugin.drafter.model import Drafter, KeysValues
from dspark_plugin.support import InputError


def attention_windows(config: Any) -> dict[str | None, int | None]:
    """The window for each of the target's layer types. The key is None for a model that names no types."""
    window = getattr(config, "sliding_window", None)
    if not (kinds := getattr(config, "layer_types", None)):
        return {None: window}
    windows: dict[str | None, int | None] = {"full_attention": None, "sliding_attention": window}
    if others := sorted(set(kinds) - windows.keys()):
        raise InputError(
            f"the target has {others[0]} layers, which the reference decoder cannot roll back. Serve it in an engine"
        )
    return {kind: windows[kind] for kind in kinds}


class Caches:
    def __init__(self, target: Any, drafter: Drafter, requests: int) -> None:
        self._target, self._drafter = target, drafter
        self._windows = attention_windows(target.config.get_text_config())
        self._target_cache = DynamicCache()  # given no config, it keeps every position of a sliding layer too
        self._cache_argument = cache_argument(target)
        self.context: list[KeysValues] = []
        self.positions = torch.empty((requests, 0), dtype=torch.long, device=target.device)

    @property
    def lengths(self) -> Tensor:
        return (self.positions >= 0).sum(dim=1)

    def extend(self, tokens: Sequence[Sequence[int]], *, last_logits_only: bool = False) -> list[Tensor]:
        """Run each request's new tokens through the target, and return its logits, a row for each."""
        width, device = max(map(len, tokens)), self.positions.device
        ids = torch.tensor([[0] * (width - len(row)) + list(row) for row in tokens], device=device)
        offsets = torch.tensor([range(len(row) - width, len(row)) for row in tokens], device=device)
        new = torch.where(offsets >= 0, self.lengths[:, None] + offsets, -1)
        self.positions = torch.cat([self.positions, new], dim=1)
        masks = {kind: self._mask(new, window) for kind, window in self._windows.items()}
        output = self._target(
            input_ids=ids,
            position_ids=new.clamp(min=0),
            # Not every model takes a mask for each type, but all take a single one.
            attention_mask=masks if len(masks) > 1 else next(iter(masks.values())),
            **{self._cache_argument: self._target_cache},
            use_cache=True,
            output_hidden_states=True,
            logits_to_keep=1 if last_logits_only else width,
        )
        fresh = self._drafter.context(self._drafter.features(output.hidden_states), new.clamp(min=0))
        if self.context:
            fresh = [
                (torch.cat([keys, new_keys], dim=2), torch.cat([values, new_values], dim=2))
                for (keys, values), (new_keys, new_values) in zip(self.context, fresh, strict=True)
            ]
        self.context = fresh
        return [logits[-len(row) :] for logits, row in zip(output.logits, tokens, strict=True)]

    def _mask(self, queries: Tensor, window: int | None) -> Tensor:
        keys, queries = self.positions[:, None, :], queries[..., None]
        # Padding looks at padding, itself included, so that no row is empty and turns to NaN.
        visible = torch.where(queries >= 0, (keys >= 0) & (keys <= queries), keys < 0)
        if window is not None:
            visible &= queries - keys < window
        dtype = self._target.dtype
        return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)[:, None]

    def roll_back(self, rows: Sequence[int], lengths: Sequence[int]) -> None:
        """Keep only these requests, and of each only its first `lengths` positions."""
        device = self.positions.device
        kept = torch.tensor(rows, dtype=torch.long, device=device)[:, None]
        positions = self.positions[kept[:, 0]]
        positions = positions.masked_fill(positions >= torch.tensor(lengths, device=device)[:, None], -1)
        columns = (positions < 0).to(torch.int8).argsort(dim=1, stable=True)[:, : max(lengths, default=0)]
        self.positions = positions.gather(1, columns)

        def cut(cached: Tensor) -> Tensor:
            return cached[kept, :, columns].transpose(1, 2)

        for layer in self._target_cache.layers:
            layer.keys, layer.values = cut(layer.keys), cut(layer.values)
        self.context = [(cut(keys), cut(values)) for keys, values in self.context]
