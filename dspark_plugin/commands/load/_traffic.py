"""What every server is asked: the same prompts as ids, in the same order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from statistics import fmean

from dspark_plugin.support.prompts import Prompt, filler, lengthened

_MOST_PROMPTS = 4096
Encode = Callable[[Prompt, int], list[int]]
"""From a prompt and its number in the file."""


@dataclass(frozen=True, order=True, kw_only=True)
class Cell:
    context: int
    """The least length of a prompt; 0 for prompts as they are."""
    temperature: float
    concurrency: int

    def __str__(self) -> str:
        context = f", prompts of {self.context} tokens" * bool(self.context)
        return f"concurrency {self.concurrency}, temperature {self.temperature:g}{context}"


@dataclass(frozen=True)
class Question:
    number: int
    domain: str
    ids: list[int]
    lap: int
    """How often the file has come round. A later lap must not find an earlier one in the prefix cache."""


class Traffic:
    def __init__(
        self, encode: Encode, prompts: Sequence[tuple[str, Prompt]], max_new_tokens: int, *, ignore_eos: bool = False
    ) -> None:
        self.max_new_tokens, self.ignore_eos = max_new_tokens, ignore_eos
        by_domain: dict[str, list[int]] = {}
        for at, (domain, _) in enumerate(prompts):
            if len(by_domain) < _MOST_PROMPTS and len(own := by_domain.setdefault(domain, [])) < _MOST_PROMPTS:
                own.append(at)
        # The domains take turns, so that any few prompts are like the file.
        mixed = (at for at in chain.from_iterable(zip_longest(*by_domain.values())) if at is not None)
        self._prompts = [(prompts[at][0], encode(prompts[at][1], at + 1)) for at in islice(mixed, _MOST_PROMPTS)]
        self._text = filler([ids for _, ids in self._prompts])

    def __len__(self) -> int:
        return len(self._prompts)

    def question(self, number: int, context: int) -> Question:
        """A prompt that is shorter than `context` gets a stretch of the others in front."""
        lap, place = divmod(number, len(self._prompts))
        domain, ids = self._prompts[place]
        start = place * len(self._text) // len(self._prompts) + 1
        return Question(number, domain, lengthened(ids, context, self._text, start), lap)

    def prompt_length(self, context: int) -> float:
        return fmean(max(len(ids), context) for _, ids in self._prompts)

    def cached_length(self, context: int) -> int:
        """Of a request that is half answered."""
        return round(self.prompt_length(context) + self.max_new_tokens / 2)

    def longest(self, context: int) -> int:
        return max(context, *(len(ids) for _, ids in self._prompts)) + self.max_new_tokens
