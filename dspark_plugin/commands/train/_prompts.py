"""The rows of a file as tokens: which are trained on, and in what order they are answered."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from dspark_plugin.commands.train._recipe import Recipe
from dspark_plugin.commands.train._store import Text
from dspark_plugin.decoding import Target
from dspark_plugin.support.prompts import Exchange, Refused, View, answer_tokens

SHARD = 128  # prompts
_SHARDS_PER_GROUP = 8
GROUP = SHARD * _SHARDS_PER_GROUP
"""Prompts that are sorted together, so that those of a like length share a batch."""
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 256
_LEAST_ROOM = 16
"""Tokens that a prompt must leave for its answer."""


def split(rows: Sequence[Exchange], seed: int) -> tuple[Sequence[Exchange], Sequence[Exchange]]:
    """Rows to train on, and others to calibrate on. Under ten different prompts cannot spare any."""
    order = np.random.default_rng(seed).permutation(len(rows))
    digests = np.fromiter((hash(repr(row.prompt)) for row in rows), np.int64, len(rows))[order]
    different = digests[np.sort(np.unique(digests, return_index=True)[1])]
    held_out = np.isin(
        digests, different[len(different) - min(int(_HELD_OUT_SHARE * len(different)), _MOST_HELD_OUT) :]
    )

    def only(places: NDArray[np.integer]) -> Sequence[Exchange]:
        return View(len(places), lambda at: rows[places[at]])

    return only(order[~held_out]), only(order[held_out][:GROUP])


class Tokenised:
    def __init__(self, rows: Sequence[Exchange], target: Target, recipe: Recipe) -> None:
        self.rows, self._target, self._recipe = rows, target, recipe
        self.left_out: dict[int, str] = {}
        """By row, why it cannot be used."""
        self._text = functools.lru_cache(GROUP)(self._tokenise)

    @property
    def answers_wanted(self) -> int:
        """A logged answer, like a greedy one, is the same each time."""
        differ = self._recipe.temperature and not self._recipe.logged_answers
        return len(self.rows) * (self._recipe.answers_per_prompt if differ else 1)

    def texts(self, places: Iterable[int]) -> Iterator[Text]:
        """Of the rows that can be used. An answer is empty unless it is taken from the log."""
        return filter(None, (self._text(at % len(self.rows)) for at in places))

    def shard(self, number: int, is_late: Callable[[], bool]) -> list[Text]:
        """The shortest first. The rows come round once for each answer that is wanted."""
        group, place = divmod(number, _SHARDS_PER_GROUP)
        places = range(self.answers_wanted)[group * GROUP : (group + 1) * GROUP]
        if self._recipe.logged_answers:  # few need answering, so they need no neighbours of a like length
            places, place = places[place * SHARD :][:SHARD], 0
        together: list[Text] = []
        for text in self.texts(places):
            together.append(text)
            if is_late():
                break
        together.sort(key=lambda text: len(text[0]))
        # Middling lengths come first, since a short run may see only a few shards.
        shards = math.ceil(len(places) / SHARD)
        place = (3 * place + 3 if shards == _SHARDS_PER_GROUP else place + shards // 2) % shards
        size = math.ceil(len(together) / shards)
        return together[place * size : (place + 1) * size] or together[:size] * is_late()

    def _tokenise(self, at: int) -> Text | None:
        (prompt, logged), target = self.rows[at], self._target
        try:
            ids = target.encode(prompt, f"{prompt!r:.40}", fit=False)
            answer = (
                answer_tokens(target.tokenizer, logged, target.stop_tokens)
                if logged and self._recipe.logged_answers
                else []
            )
        except Refused as error:
            self.left_out[at] = str(error)
            return None
        if (room := target.max_length - len(ids)) < _LEAST_ROOM:
            self.left_out[at] = f"a prompt of {len(ids):,} tokens leaves no room in the target's {target.max_length:,}"
            return None
        is_the_targets = all(0 <= token < target.config.vocab_size for token in answer)
        return ids, answer[: min(room, self._recipe.max_new_tokens)] * is_the_targets
