"""Plain decoding of one batch in Transformers. Unlike `generate`, it drops finished rows and never copies its cache."""

import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, DynamicLayer

Watch = Callable[[list[int], Any], None]
"""Is shown each pass: the numbers of the prompts in it, and the model's output with its hidden states."""
Until = Callable[[int], bool]
"""Is asked before each pass whether to stop there, and is told the number of tokens that each answer has by then."""

TOKENS_IN_A_PASS = 2048
"""Of each long text. Its masks and all its layers' states would take memory that grows faster than its cache."""

_FINISHED_SHARE = 1 / 12  # dropping rows copies the cache, so they are dropped together


def cache_argument(model: Any) -> str:
    """Transformers is renaming it."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


class _RoomyLayer(DynamicLayer):
    """Its keys and values are views of buffers that have room for a whole answer."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self._length = length
        self._buffers: list[Tensor] = []

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        start, pair = self.get_seq_length(), (key_states, value_states)
        if not self.is_initialized:
            self.lazy_initialization(*pair)
            self._buffers = [new.new_empty(*new.shape[:2], self._length, new.shape[3]) for new in pair]
        end = start + key_states.shape[2]
        for buffer, new in zip(self._buffers, pair, strict=True):
            buffer[:, :, start:end] = new
        self.keys, self.values = keys, values = [buffer[:, :, :end] for buffer in self._buffers]
        return keys, values

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._buffers = [buffer[beam_idx] for buffer in self._buffers]


@torch.no_grad()
def decode(
    model: Any,
    prompts: Sequence[list[int]],
    max_new_tokens: int,
    stop_tokens: Collection[int],
    temperature: float,
    watch: Watch | None,
    until: Until | None = None,
) -> list[list[int]]:
    width = max(map(len, prompts))
    ids = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    mask, ids = (ids >= 0).long(), ids.clamp(min=0)
    cache = DynamicCache(config=model.config)
    # A model's own kind of layer, such as DeepSeek-V4's, may hold more than `reorder_cache` moves.
    may_drop_rows = all(type(layer).__module__ == DynamicLayer.__module__ for layer in cache.layers)
    cache.layers = [
        _RoomyLayer(width + max_new_tokens) if type(each) is DynamicLayer else each for each in cache.layers
    ]
    options = {
        cache_argument(model): cache,
        "use_cache": True,
        "output_hidden_states": bool(watch),
        "logits_to_keep": 1,
    }
    answers: list[list[int]] = [[] for _ in prompts]
    rows = list(range(len(prompts)))
    for done in range(max_new_tokens):
        positions, end = (mask.cumsum(1) - 1).clamp(min=0), mask.shape[1] - ids.shape[1]
        for part in ids.split(TOKENS_IN_A_PASS, dim=1):
            if until and until(done):
                return answers
            start, end = end, end + part.shape[1]
            output = model(
                input_ids=part, attention_mask=mask[:, :end], position_ids=positions[:, start:end], **options
            )
            if watch:
                watch(rows, output)
        ids, going = _choose(output.logits[:, -1].float(), temperature), []
        for place, (row, [token]) in enumerate(zip(rows, ids.tolist(), strict=True)):
            if not answers[row] or answers[row][-1] not in stop_tokens:
                answers[row].append(token)
            if answers[row][-1] not in stop_tokens:
                going.append(place)
        if not going:
            break
        if may_drop_rows and len(going) <= (1 - _FINISHED_SHARE) * len(rows):
            cache.reorder_cache(kept := torch.tensor(going, device=model.device))
            rows, ids, mask = [rows[place] for place in going], ids[kept], mask[kept]
        mask = torch.cat([mask, torch.ones_like(ids)], dim=1)
    return answers


@torch.no_grad()
def read(model: Any, ids: Tensor, pick: Callable[[Sequence[Tensor]], Tensor], last: int) -> Tensor:
    """What `pick` takes from the hidden states of the `last` of [texts, tokens] `ids`, padded on the right."""
    options: dict[str, Any] = {"use_cache": ids.shape[1] > TOKENS_IN_A_PASS, "output_hidden_states": True}
    if options["use_cache"]:
        options[cache_argument(model)] = DynamicCache(config=model.config)
    picked: list[Tensor] = []
    for part in ids.split(TOKENS_IN_A_PASS, dim=1):
        picked.append(pick(model(part, logits_to_keep=1, **options).hidden_states))
        while sum(each.shape[1] for each in picked[1:]) >= last:
            del picked[0]
    return torch.cat(picked, dim=1)[:, -last:]


def _choose(logits: Tensor, temperature: float) -> Tensor:
    """`multinomial` would draw a number for every token of the vocabulary."""
    if not temperature:
        return logits.argmax(-1, keepdim=True)
    sums = (logits / temperature).softmax(-1).cumsum(-1)
    points = torch.rand_like(sums[:, -1:]) * sums[:, -1:]
    return torch.searchsorted(sums, points, right=True).clamp(max=logits.shape[-1] - 1)
