"""The frozen target, as training reads it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dspark_plugin.commands.train._batches import Example
from dspark_plugin.decoding import Target, Until
from dspark_plugin.drafter import Description
from dspark_plugin.drafter.model import taps_in
from dspark_plugin.support import InputError

_POSITIONS_AT_ONCE = 256


@dataclass(frozen=True)
class Reading:
    """Of every token of a text but its last, which nothing follows. A batch's has one more dimension, and padding."""

    states: Tensor  # [tokens, (taps + 1) * width]: the taps, then the state that the LM head reads
    normalisers: Tensor  # [tokens] log-sum-exp of the logits; only within the answer, for a reduced vocabulary


class Teacher:
    """It gives states for whole texts, and logits only for the few positions in hand."""

    def __init__(self, target: Target, description: Description, memory: float = 0) -> None:
        """It remembers up to `memory` bytes of readings, on the target's device."""
        self._target, self._room = target, memory
        self._head = target.model.get_output_embeddings()
        self._cap = getattr(target.config, "final_logit_softcapping", None)
        self._taps = description.target_layer_ids
        self._reduced = description.draft_vocab_size < description.vocab_size
        windows = description.backbone.windows if description.backbone else (None,)
        self.window = max(filter(None, windows)) if all(windows) else None
        """The most tokens before an anchor that the drafter attends to."""
        self._known: dict[tuple[int, ...], Reading] = {}
        self.width: int = self._head.weight.shape[1]
        with torch.no_grad():
            output = target.model(torch.arange(4, device=target.model.device)[None], output_hidden_states=True)
        if not torch.allclose(self.logits(output.hidden_states[-1]), output.logits.float(), rtol=0.03, atol=0.1):
            raise InputError("this target scales its logits in a way that a drafter with its LM head could not follow")

    def answer(
        self, prompts: Sequence[list[int]], max_new_tokens: int, temperature: float, until: Until | None = None
    ) -> list[list[int]]:
        """Answering computes all that a reading holds, so it is kept while there is room."""
        if self._room <= 0:
            return self._target.answer(prompts, max_new_tokens, temperature=temperature, until=until)
        passes: list[list[Reading]] = [[] for _ in prompts]

        def watch(rows: list[int], output: Any) -> None:
            found = zip(self._pick(output.hidden_states), output.logits.float().logsumexp(-1), strict=True)
            for row, (states, last_normaliser) in zip(rows, found, strict=True):
                passes[row].append(Reading(states, F.pad(last_normaliser, (len(states) - 1, 0))))

        answers = self._target.answer(prompts, max_new_tokens, temperature=temperature, watch=watch, until=until)
        for prompt, answer, parts in zip(prompts, answers, passes, strict=True):
            if answer:
                example, end = Example.of(prompt, answer, (), self.window), max(map(len, prompts)) + len(answer) - 1
                own = slice(end - len(example.ids) + 1, end)
                states, normalisers = (
                    torch.cat([each.states for each in parts]),
                    torch.cat([each.normalisers for each in parts]),
                )
                self._keep(example, Reading(states[own].clone(), normalisers[own]))
        return answers

    @torch.no_grad()
    def read(self, examples: Sequence[Example]) -> Reading:
        readings = {each.text: self._known.get(each.text) for each in examples}
        unread = [each for each in examples if readings[each.text] is None]
        whole, cut = [each for each in unread if not each.earlier], [[each] for each in unread if each.earlier]
        for together in filter(None, [whole, *cut]):
            ids = pad_sequence([torch.tensor(each.text[:-1]) for each in together], batch_first=True)
            last = ids.shape[1] - len(together[0].earlier)
            for example, padded in zip(together, self._target.read(ids, self._pick, last), strict=True):
                states = padded[: len(example.ids) - 1].clone()
                readings[example.text] = reading = Reading(states, self._normalisers(states, example.answer_at))
                self._keep(example, reading)
        found = [known for each in examples if (known := readings[each.text])]
        return Reading(
            pad_sequence([each.states for each in found], batch_first=True),
            pad_sequence([each.normalisers for each in found], batch_first=True),
        )

    @torch.no_grad()
    def logits(self, last_states: Tensor, rows: Tensor | None = None) -> Tensor:
        """`rows` are some of the LM head's, from `rows_for`."""
        logits = F.linear(last_states, self._head.weight if rows is None else rows).float()
        return logits if self._cap is None else torch.tanh(logits / self._cap) * self._cap

    def rows_for(self, tokens: Tensor) -> Tensor:
        return self._head.weight[tokens]

    def _pick(self, hidden_states: Sequence[Tensor]) -> Tensor:
        return torch.cat([taps_in(hidden_states, self._taps), hidden_states[-1]], dim=-1)

    def _normalisers(self, states: Tensor, first: int) -> Tensor:
        normalisers = torch.zeros(len(states), device=states.device)
        for start in range(first, len(states), _POSITIONS_AT_ONCE) if self._reduced else ():
            part = slice(start, start + _POSITIONS_AT_ONCE)
            normalisers[part] = self.logits(states[part, -self.width :]).logsumexp(-1)
        return normalisers

    def _keep(self, example: Example, reading: Reading) -> None:
        if self._room > 0 and example.text not in self._known:
            self._room -= reading.states.nbytes + reading.normalisers.nbytes
            self._known[example.text] = reading
