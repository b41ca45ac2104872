"""The shortlist: the tokens that a light draft pass may propose, so that its heads read only their rows.

Most of its places are shared by all requests. They start with the lowest ids, which a tokenizer gives to its commonest
tokens, and go to tokens that many answers have used. So no one request's text reaches another's drafts. The other
places are each request's own, and hold tokens of its prompt. None of it is saved or shown.
"""

from collections.abc import Container, Sequence
from itertools import filterfalse, islice

import numpy as np
from numpy.typing import NDArray

from dspark_plugin.runtime.planning._batch import Request

CHANGES_PER_STEP = 32
_SHARE_OF_VOCABULARY, _MOST_SHARED, _MOST_OWN = 4, 32_768, 32
_PROMPT_TOKENS_READ = 1024
_MANY_ANSWERS = 5
_ANSWERS_TO_HALVE_USES = 1000

_ROUNDS_STUDIED_PER_STEP = 16
_ROUND_MEMORY, _MISS_MEMORY = 200, 600
_FIRST_ROUNDS, _FIRST_MISSES = 5.0, 2.5
"""A new server counts as having seen these, so that it does not trust the shortlist after a few lucky rounds."""
_PRIOR_MISSES, _PRIOR_DRAFTED_SHARE = 8, 0.6
"""Until it is measured, a drafter is taken to get most tokens right that the shortlist lacks."""
_ROUNDS_PER_LOST_DRAFT = 0.6
"""A lost draft ends its round early. That costs less than a round, since the next block starts afresh from there."""


def shortlist_sizes(vocab_size: int) -> tuple[int, int]:
    """The shared places, and those that each request has to itself."""
    shared = min(vocab_size // _SHARE_OF_VOCABULARY, _MOST_SHARED) // 8 * 8  # so that a GPU's product is aligned
    return shared, min(shared // 8, _MOST_OWN)


def own_tokens(prompt: Sequence[int], shared: Container[int], places: int) -> list[int]:
    """The prompt's latest tokens that are not shared."""
    latest = dict.fromkeys(reversed(prompt[-_PROMPT_TOKENS_READ:]))
    return list(islice(filterfalse(shared.__contains__, latest), places))


class Shortlist:
    """The planner's side. It chooses the shared tokens, and estimates what drafting from the shortlist loses."""

    def __init__(self, vocab_size: int) -> None:
        shared, self._own_places = shortlist_sizes(vocab_size)
        self._tokens, self._shared = np.arange(shared), set(range(shared))
        self._uses, self._answers = np.zeros(vocab_size, np.float32), 0
        self._unsent: dict[int, int] = {}
        """By place, the tokens that the workers may not have yet."""
        # A miss is a token that came out and is not on its request's shortlist.
        self._rounds, self._misses = _FIRST_ROUNDS, _FIRST_MISSES
        self._scored_misses = self._drafted_misses = 0.0
        """Those in rounds over the whole vocabulary, and those of them that were the drafter's accepted drafts."""

    @property
    def loss(self) -> float:
        """The share of the accepted length. More misses raise it at once, and make what was measured fade faster."""
        drafted = (self._drafted_misses + _PRIOR_MISSES * _PRIOR_DRAFTED_SHARE) / (self._scored_misses + _PRIOR_MISSES)
        return _ROUNDS_PER_LOST_DRAFT * self._misses / self._rounds * drafted

    def changes(self) -> NDArray[np.intp] | None:
        """[any, 2] places and their tokens. Each plan repeats them until one that was carried out is `confirmed`."""
        return np.array([*islice(self._unsent.items(), CHANGES_PER_STEP)]) if self._unsent else None

    def confirmed(self, changes: NDArray[np.intp]) -> None:
        for place, token in changes.tolist():
            if self._unsent.get(place) == token:
                del self._unsent[place]

    def add_rounds(self, requests: Sequence[Request], gained: list[int], drafted: list[int] | None) -> None:
        """Each request has just taken its `gained` drafts and one more token.

        So many of them were `drafted` by the drafter, if it drafted from the whole vocabulary.
        """
        misses = drafted_misses = 0
        places = range(0, len(requests), -(-len(requests) // _ROUNDS_STUDIED_PER_STEP))
        for place in places:
            request = requests[place]
            tokens = request.answer[-1 - gained[place] :]
            if not self._shared.issuperset(tokens):
                if request.own_tokens is None:
                    request.own_tokens = frozenset(own_tokens(request.prompt, self._shared, self._own_places))
                missed = {*tokens} - self._shared - request.own_tokens
                misses += len(missed)
                drafted_misses += drafted is not None and not missed.isdisjoint(tokens[: drafted[place]])
        kept, scores_kept = (1 - 1 / _ROUND_MEMORY) ** len(places), (1 - 1 / _MISS_MEMORY) ** misses
        self._rounds, self._misses = kept * self._rounds + len(places), kept * self._misses + misses
        self._scored_misses = scores_kept * self._scored_misses + misses * (drafted is not None)
        self._drafted_misses = scores_kept * self._drafted_misses + drafted_misses

    def add_answer(self, answer: Sequence[int]) -> None:
        """Once it has ended. A token counts once for each answer."""
        used = np.array([*{*answer[:]}], np.intp)
        used = used[(used >= 0) & (used < len(self._uses))]
        self._uses[used] += 1
        self._answers += 1
        if self._answers % _ANSWERS_TO_HALVE_USES == 0:
            self._uses /= 2
        if newcomers := sorted({*used[self._uses[used] >= _MANY_ANSWERS].tolist()} - self._shared):
            self._share(newcomers[: len(self._tokens)])

    def _share(self, newcomers: list[int]) -> None:
        """They take the places of the highest ids that few answers have used, and then those of the least used."""
        uses = self._uses[self._tokens]
        claims = np.where(uses >= _MANY_ANSWERS, uses, -self._tokens)
        weakest = claims.argpartition(len(newcomers) - 1)[: len(newcomers)]
        for place, token in zip(weakest.tolist(), newcomers, strict=True):
            if self._uses[token] > claims[place]:
                self._shared.symmetric_difference_update([self._tokens[place].item(), token])
                self._tokens[place] = self._unsent[place] = token
