"""Speculative decoding of one batch. `Batch.round` is the whole method."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dspark_plugin.decoding._caches import Caches
from dspark_plugin.decoding._policies import Policy
from dspark_plugin.decoding._sampling import Sampling, draw, probabilities, target_law, verify
from dspark_plugin.drafter.copies import before_a_stop, find_copies
from dspark_plugin.drafter.model import Drafter
from dspark_plugin.scheduler import Copies, Outcome, StepShape
from dspark_plugin.scheduler.confidence import COPY_SIZE
from dspark_plugin.support import InputError

Lap = Callable[[str], None]


def no_lap(phase: str) -> None:
    return


@dataclass
class Request:
    prompt: list[int]
    max_new_tokens: int
    stop_tokens: Collection[int]
    generator: torch.Generator
    """Its own, so that what it draws does not depend on its neighbours."""
    id: object = field(default_factory=object)
    output: list[int] = field(default_factory=list)
    verified: list[int] = field(default_factory=list)
    accepted: list[int] = field(default_factory=list)
    confidence_logits: list[list[float]] = field(default_factory=list)
    copied: list[bool] = field(default_factory=list)

    @property
    def room(self) -> int:
        """The tokens that its limit on length still allows."""
        return self.max_new_tokens - len(self.output)

    @property
    def done(self) -> bool:
        return self.room <= 0 or self.output[-1] in self.stop_tokens

    def emit(self, tokens: list[int]) -> int:
        """Append tokens up to the first stop token or the length limit, and return how many fitted."""
        for count, token in enumerate(tokens, 1):
            self.output.append(token)
            if self.done:
                return count
        return len(tokens)

    def commit(self, tokens: list[int], verified: int, confidence_logits: list[float], *, copied: bool) -> None:
        self.copied.append(copied)
        self.accepted.append(min(len(tokens) - 1, self.emit(tokens)))
        self.verified.append(verified)
        self.confidence_logits.append(confidence_logits)


class Batch:
    """The caches hold every token of each live request but its last: the anchor of the next round."""

    def __init__(
        self, target: Any, drafter: Drafter, requests: list[Request], sampling: Sampling, lap: Lap = no_lap
    ) -> None:
        """`lap` is told the name of each phase of a round as it ends."""
        self.live, self._drafter, self._sampling, self._lap = requests, drafter, sampling, lap
        self._caches = Caches(target, drafter, len(requests))
        logits = self._caches.extend([request.prompt for request in requests], last_logits_only=True)
        for request, last in zip(requests, logits, strict=True):
            request.emit([draw(self._law(request, last, [])[0], request.generator)])
        self._roll_back()
        lap("prefill")

    def round(self, policy: Policy) -> None:
        requests, block_size = len(self.live), self._drafter.description.block_size
        ids = [request.id for request in self.live]
        cached = self._caches.lengths.tolist()
        shape = StepShape.decoding(ids, block_size, cached)
        blocks, draft_probs, confidence_logits = self._draft()
        no_copies = np.zeros(requests, np.intp)
        copies, matched, copy_lengths = self._copies(block_size) if policy.copies else (blocks, no_copies, no_copies)
        copied, verify_lens, caps = policy.choose(shape, confidence_logits, matched, copy_lengths)
        drafts = [
            (copies[row] if copied[row] else blocks[row] + copies[row][block_size:])[:length]
            for row, length in enumerate(verify_lens)
        ]
        self._lap("schedule")
        logits = self._caches.extend([[request.output[-1], *drafts[row]] for row, request in enumerate(self.live)])
        self._lap("verify")

        accepted, came = np.zeros((2, requests), dtype=np.intp)
        room, last_tokens = np.array([request.room for request in self.live]), {}
        for row, request in enumerate(self.live):
            target_probs = self._law(request, logits[row], drafts[row])
            drawn = draft_probs[row, : 0 if copied[row] else block_size]
            tokens = verify(target_probs, drawn, drafts[row], request.generator)[: caps[row] + 1]
            request.commit(tokens, len(drafts[row]), confidence_logits[row].tolist(), copied=bool(copied[row]))
            accepted[row], came[row] = len(tokens) - 1, tokens[0]
            if request.done:
                last_tokens[row] = room[row] - request.room
        self._lap("sample")
        self._roll_back()
        self._lap("commit")

        outcome = Outcome(
            ids=ids,
            proposed=np.full(requests, len(copies[0])),
            verify_lens=verify_lens,
            accepted=accepted,
            confidence_logits=confidence_logits,
            contexts=np.add(cached, 1),
            room=room,
        )
        if policy.copies:
            every = np.ones(requests, bool)
            hits = {"copy_hit": np.array(copies)[:, 0] == came, "draft_hit": np.array(blocks)[:, 0] == came}
            outcome = outcome.with_copies(
                Copies(
                    block_size=block_size,
                    drafted=every,
                    looked=every,
                    matched=matched,
                    chosen=copied,
                    lengths=copy_lengths,
                    **hits,
                )
            )
        policy.observe(outcome.as_taken(last_tokens))
        self._lap("schedule")

    def _copies(self, block_size: int) -> tuple[list[list[int]], NDArray[np.intp], NDArray[np.intp]]:
        """Each request's copy, the length of its match, and its slots before a stop token."""
        texts = [torch.tensor(request.prompt + request.output) for request in self.live]
        lengths, history = torch.tensor(list(map(len, texts))), pad_sequence(texts, batch_first=True)
        tokens, matched = find_copies(
            history, torch.arange(len(texts)), lengths, lengths.numpy(), max(COPY_SIZE, block_size)
        )
        stops = [torch.tensor(list(request.stop_tokens), dtype=torch.long) for request in self.live]
        filled = before_a_stop(tokens, pad_sequence(stops, batch_first=True, padding_value=-1))
        return tokens.tolist(), matched.numpy(), filled.sum(1).numpy()

    def _draft(self) -> tuple[list[list[int]], Tensor, NDArray[np.float64]]:
        """Each request's block, the [requests, block_size, vocab] laws that it was drawn from, and its confidences."""
        drafter, caches, laws = self._drafter, self._caches, []
        temperature = self._sampling.temperature if self._sampling.sample_drafts else 0.0

        def choose(logits: Tensor) -> Tensor:
            laws.append(
                probabilities(logits.nan_to_num(0.0), temperature)
            )  # a drafter that overflows only drafts badly
            chosen = [draw(law, request.generator) for law, request in zip(laws[-1], self.live, strict=True)]
            return torch.tensor(chosen, device=logits.device)

        anchors = torch.tensor([request.output[-1] for request in self.live], device=caches.positions.device)
        hidden = drafter(anchors, caches.lengths, caches.context, caches.positions)
        self._lap("draft")
        block = drafter.draft(hidden, anchors, choose)
        probs = torch.stack(laws, dim=1)
        if drafter.d2t is not None:
            target_ids = drafter.target_ids(torch.arange(probs.shape[-1], device=probs.device))
            probs = probs.new_zeros((*probs.shape[:2], drafter.description.vocab_size)).index_copy_(
                2, target_ids, probs
            )
        confidence_logits = block.confidence_logits
        if confidence_logits is None:
            # The drafter's belief in its best token. Like a head, it does not read the slot's own token.
            confidence_logits = block.logits.float().softmax(-1).amax(-1).logit(1e-6)
        self._lap("head")
        return block.tokens.tolist(), probs, confidence_logits.double().cpu().numpy()

    def _law(self, request: Request, logits: Tensor, drafts: list[int]) -> Tensor:
        if logits.isnan().any():
            raise InputError(f"the target's logits are NaN in {logits.dtype}. Use a wider dtype")
        return target_law(logits, self._sampling, request.prompt, request.output, drafts)

    def _roll_back(self) -> None:
        """Drop finished requests, and the cache entries of rejected drafts."""
        rows = [row for row, request in enumerate(self.live) if not request.done]
        self.live = [self.live[row] for row in rows]
        self._caches.roll_back(rows, [len(request.prompt) + len(request.output) - 1 for request in self.live])
