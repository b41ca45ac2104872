"""Speculative decoding of one batch. `Batch.round` is the whole method."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dspark_plugin.decoding._blocks import BlockMaker, Blocks
from dspark_plugin.decoding._caches import Caches
from dspark_plugin.decoding._policies import Policy
from dspark_plugin.decoding._sampling import Sampling, draw, probabilities, target_law, verify
from dspark_plugin.decoding._trees import TreeMaker
from dspark_plugin.drafter.model import Drafter
from dspark_plugin.runtime import planning
from dspark_plugin.scheduler import Abilities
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
    planned: planning.Request = field(default_factory=lambda: planning.Request(object()))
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


class _Drafted(NamedTuple):
    anchors: Tensor  # [requests]
    hidden: Tensor  # [requests, rows, width]
    tokens: Tensor  # [requests, block_size]
    probs: Tensor  # [requests, block_size, vocab]: the laws that the tokens were drawn from
    confidence_logits: Tensor  # [requests, block_size], on the host


class _Result(NamedTuple):
    """Each list has an entry for each request."""

    tokens: list[list[int]]
    """The accepted drafts and one more token."""
    verified: list[int]
    caps: list[int]
    """The most drafts that could be accepted."""
    copied: list[bool]
    tree_notes: NDArray[np.float32] | None = None


class Batch:
    """The caches hold every token of each live request but its last: the anchor of the next round."""

    def __init__(
        self, target: Any, drafter: Drafter, requests: list[Request], sampling: Sampling, lap: Lap = no_lap
    ) -> None:
        """`lap` is told the name of each phase of a round as it ends."""
        self.live, self._drafter, self._sampling, self._lap = requests, drafter, sampling, lap
        self._requests = requests
        self._block_maker: BlockMaker | None = None
        self._tree_maker: TreeMaker | None = None
        self._caches = Caches(target, drafter, len(requests))
        logits = self._caches.extend([request.prompt for request in requests], last_logits_only=True)
        for request, last in zip(requests, logits, strict=True):
            request.emit([draw(self._law(request, last, [])[0], request.generator)])
        self._roll_back()
        lap("prefill")

    def round(self, policy: Policy) -> None:
        cached, abilities = self._caches.lengths.tolist(), policy.planner.abilities
        batch = planning.Batch(tuple(request.planned for request in self.live), cached)
        step = policy.planner.plan(batch, planning.StepLimits(max_lookup_slots=abilities.copy_size, may_branch=True))
        self._lap("schedule")
        drafted = self._draft()
        blocks = self._make_blocks(abilities, step, drafted)
        if step.plan.tree:
            result = self._verify_trees(step, drafted, blocks)
        else:
            caps = policy.cut(step.plan, blocks.chances, blocks.filled_slots, sum(cached))
            result = self._verify_chains(step, drafted, blocks, caps.tolist())
        room = [request.room for request in self.live]
        for row, request in enumerate(self.live):
            confidence_logits = drafted.confidence_logits[row].tolist()
            request.commit(result.tokens[row], result.verified[row], confidence_logits, copied=result.copied[row])
        verified = planning.Verified(
            ids=[request.planned.id for request in self.live],
            accepted=[len(tokens) - 1 for tokens in result.tokens],
            first_tokens=[tokens[0] for tokens in result.tokens],
            contexts=np.add(cached, 1),
            room=room,
            lengths=result.caps,
            notes=blocks.notes,
            tree_notes=result.tree_notes,
            last_tokens={row: room[row] - request.room for row, request in enumerate(self.live) if request.done},
            ran_whole_blocks=step.plan.cap_only,
        )
        self._lap("sample")
        self._roll_back()
        self._lap("commit")
        policy.planner.observe(step, verified)
        self._lap("schedule")

    def _verify_chains(self, step: planning.StepPlan, drafted: _Drafted, blocks: Blocks, caps: list[int]) -> _Result:
        drafts = [block if step.plan.cap_only else block[:cap] for block, cap in zip(blocks.tokens, caps, strict=True)]
        self._lap("schedule")
        logits = self._caches.extend([[request.output[-1], *drafts[row]] for row, request in enumerate(self.live)])
        self._lap("verify")
        outputs = []
        for row, request in enumerate(self.live):
            target_probs = self._law(request, logits[row], drafts[row])
            drawn_from = drafted.probs[row, : blocks.drawn_slots[row]]
            outputs.append(verify(target_probs, drawn_from, drafts[row], request.generator)[: caps[row] + 1])
        return _Result(outputs, list(map(len, drafts)), caps, (blocks.drawn_slots == 0).tolist())

    def _verify_trees(self, step: planning.StepPlan, drafted: _Drafted, blocks: Blocks) -> _Result:
        """The target draws a token after every node, and the round follows the nodes that hold its draws."""
        assert self._block_maker is not None
        maker = self._tree_maker = self._tree_maker or TreeMaker(self._drafter, self._block_maker.step, len(self.live))
        rows = [row for row, request in enumerate(self._requests) if not request.done]
        trees = maker.grow(step, rows, drafted.anchors, drafted.hidden, drafted.tokens)
        self._lap("schedule")
        logits = self._caches.extend(trees.nodes[0].tolist(), sees=trees.sees)
        self._lap("verify")
        drawn = [
            [
                draw(self._law(request, own[None], [], after=path)[0], request.generator)
                for own, path in zip(logits[row], trees.drafts_up_to_each_node(row), strict=True)
            ]
            for row, request in enumerate(self.live)
        ]
        walk, nodes = maker.walk(trees, drawn, blocks.tokens), [trees.nodes.shape[2] - 1] * len(rows)
        self._caches.leave_branches(walk.is_on_path)
        return _Result(walk.tokens, nodes, nodes, [False] * len(rows), walk.notes)

    def _make_blocks(self, abilities: Abilities, step: planning.StepPlan, drafted: _Drafted) -> Blocks:
        if self._block_maker is None:
            stop_tokens = [request.stop_tokens for request in self._requests]
            self._block_maker = BlockMaker(abilities, stop_tokens, self._drafter.description.vocab_size)
        texts = {row: request.prompt + request.output for row, request in enumerate(self._requests) if not request.done}
        return self._block_maker(step, texts, drafted.tokens, drafted.confidence_logits)

    def _draft(self) -> _Drafted:
        drafter, caches, laws = self._drafter, self._caches, []
        temperature = self._sampling.temperature if self._sampling.sample_drafts else 0.0

        def choose(logits: Tensor) -> Tensor:
            # NaN becomes 0, so a drafter that overflows only drafts badly.
            laws.append(probabilities(logits.nan_to_num(0.0), temperature))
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
        return _Drafted(anchors, hidden, block.tokens, probs, confidence_logits.double().cpu())

    def _law(self, request: Request, logits: Tensor, drafts: list[int], *, after: Sequence[int] = ()) -> Tensor:
        """`after` are tokens that count as output, though the request does not have them yet."""
        if logits.isnan().any():
            raise InputError(f"the target's logits are NaN in {logits.dtype}. Use a wider dtype")
        return target_law(logits, self._sampling, request.prompt, [*request.output, *after], drafts)

    def _roll_back(self) -> None:
        """Drop finished requests, and the cache entries of rejected drafts."""
        rows = [row for row, request in enumerate(self.live) if not request.done]
        self.live = [self.live[row] for row in rows]
        self._caches.roll_back(rows, [len(request.prompt) + len(request.output) - 1 for request in self.live])
