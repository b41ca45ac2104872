"""What a step trains on. It follows from the seed and the step's number alone, whatever the processes."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dspark_plugin.commands.train._recipe import Recipe
from dspark_plugin.commands.train._store import Corpus

_SLOT_DECAY = 4.0
_TOKENS_AT_ONCE = 8192  # of padded text and block rows


@dataclass(frozen=True)
class Example:
    ids: list[int]
    anchors: list[int]
    """Positions, each with an answer's token at it and after it."""
    answer_at: int = 0
    earlier: tuple[int, ...] = ()
    """The start of the text, if that lies before the drafter's window. Only the target reads it."""

    @classmethod
    def of(cls, prompt: list[int], answer: list[int], anchors: Iterable[int], window: int | None) -> "Example":
        """`anchors` count from the answer's start. RoPE reads only distances, so a cut text can start at 0."""
        cut = max(len(prompt) - window, 0) if window else 0
        answer_at = len(prompt) - cut
        return cls(prompt[cut:] + answer, [answer_at + at for at in anchors], answer_at, tuple(prompt[:cut]))

    @property
    def text(self) -> tuple[int, ...]:
        return *self.earlier, *self.ids


@dataclass(frozen=True)
class Batch:
    examples: Sequence[Example]
    ids: Tensor  # [texts, tokens], padded on the right
    anchors: Tensor  # [texts, anchors] positions
    weights: Tensor  # [texts, anchors, block_size]; 0 for padding, and past a text's end

    @classmethod
    def of(cls, examples: Sequence[Example], block_size: int, device: torch.device | str) -> "Batch":
        def padded(rows: list[list[int]], fill: int) -> Tensor:
            width = max(map(len, rows))
            return torch.tensor([row + [fill] * (width - len(row)) for row in rows], device=device)

        ids, anchors = padded([each.ids for each in examples], 0), padded([each.anchors for each in examples], -1)
        lengths = torch.tensor([len(each.ids) for each in examples], device=device)[:, None, None]
        slots = torch.arange(block_size, device=device)
        real = (anchors[..., None] >= 0) & (anchors[..., None] + 1 + slots < lengths)
        return cls(examples, ids, anchors.clamp(min=0), real * torch.exp(-slots / _SLOT_DECAY))


@functools.lru_cache(maxsize=2)
def _order(seed: int, epoch: int, size: int) -> list[int]:
    return np.random.default_rng([seed, 0, epoch]).permutation(size).tolist()


def examples_of(step: int, corpus: Corpus, recipe: Recipe, window: int | None = None) -> list[Example]:
    """The shortest first."""
    rng, examples = np.random.default_rng([recipe.seed, 1, step]), []
    for count in range(step * recipe.batch_size, (step + 1) * recipe.batch_size):
        epoch, at = divmod(count, len(corpus))
        prompt, answer = corpus[_order(recipe.seed, epoch, len(corpus))[at]]
        anchors = np.sort(rng.permutation(len(answer) - 1)[: recipe.anchors])
        examples.append(Example.of(prompt, answer, anchors.tolist(), window))
    return sorted(examples, key=lambda example: len(example.ids))


def total_weight(examples: Sequence[Example], block_size: int) -> float:
    return float(Batch.of(examples, block_size, "cpu").weights.sum())


def micro_batches(examples: Sequence[Example], block_size: int) -> Iterator[Sequence[Example]]:
    sizes = [(len(each.ids), len(each.anchors) * block_size) for each in examples]
    return (examples[run] for run in runs(sizes, most_tokens=_TOKENS_AT_ONCE, slack=16))


def runs(sizes: Sequence[tuple[int, int]], *, most_tokens: int, slack: int) -> Iterator[slice]:
    """Of texts, the shortest first, that fit in memory and need little padding. Each has a length, and added rows."""
    first = 0
    for end, (length, added) in enumerate(sizes):
        too_many = (end + 1 - first) * (length + added) > most_tokens
        if end > first and (too_many or length > 1.25 * sizes[first][0] + slack):
            yield slice(first, end)
            first = end
    yield slice(first, None)
