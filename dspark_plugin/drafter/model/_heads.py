"""The sequential heads and the confidence head. Nothing here reads a value on the host, so all can be captured."""

import torch
from torch import Tensor, nn

from dspark_plugin.drafter._description import Description


class SequentialHead(nn.Module):
    """Biases each slot's logits by the token before it: `markov_w2(mix(markov_w1[token], ...))`.

    This class is the `vanilla` head. An engine that has its own two tables builds it without them.
    """

    def __init__(self, description: Description, *, tables: bool) -> None:
        super().__init__()
        if tables:
            self.markov_w1 = nn.Embedding(description.vocab_size, description.markov_rank)
            self.markov_w2 = nn.Linear(description.markov_rank, description.draft_vocab_size, bias=False)

    def mix(self, embedding: Tensor, hidden: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """[..., rank] and the slot's [..., hidden] to `markov_w2`'s input. `state` is None at a block's first slot."""
        return embedding, None


class GatedHead(SequentialHead):
    def __init__(self, description: Description, *, tables: bool) -> None:
        super().__init__(description, tables=tables)
        self.gate_proj = nn.Linear(description.hidden_size + description.markov_rank, description.markov_rank)

    def mix(self, embedding: Tensor, hidden: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        return self.gate_proj(torch.cat([hidden, embedding], dim=-1)).sigmoid() * embedding, None


class RecurrentHead(SequentialHead):
    def __init__(self, description: Description, *, tables: bool) -> None:
        super().__init__(description, tables=tables)
        self.joint_proj = nn.Linear(2 * description.markov_rank + description.hidden_size, 3 * description.markov_rank)

    def mix(self, embedding: Tensor, hidden: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if state is None:
            state = torch.zeros_like(embedding)
        keep, candidate, output = self.joint_proj(torch.cat([state, embedding, hidden], dim=-1)).chunk(3, dim=-1)
        return output.tanh(), torch.lerp(candidate.tanh(), state, keep.sigmoid())


def sequential_head(description: Description, *, tables: bool = True) -> SequentialHead | None:
    kind = {"vanilla": SequentialHead, "gated": GatedHead, "rnn": RecurrentHead}.get(description.head)
    return kind(description, tables=tables) if kind else None


class ConfidenceHead(nn.Module):
    """The logit of the chance that a slot is accepted if all before it were."""

    def __init__(self, description: Description) -> None:
        super().__init__()
        self._with_markov = description.confidence_head_with_markov
        self.proj = nn.Linear(description.hidden_size + description.markov_rank * self._with_markov, 1)

    def forward(self, hidden: Tensor, embedding: Tensor | None) -> Tensor:
        """`embedding` is the raw `markov_w1` row of the token before the slot, for every kind of head."""
        if self._with_markov:
            assert embedding is not None
            hidden = torch.cat([hidden, embedding], dim=-1)
        return self.proj(hidden).squeeze(-1)
