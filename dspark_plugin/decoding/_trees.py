"""Trees of drafts for the reference decoder, from the builder that SGLang uses. It runs on the host."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dspark_plugin.drafter.model import Drafter
from dspark_plugin.runtime.device import Beam, DeviceStep, TreeStep, for_each_path, with_base_logits
from dspark_plugin.runtime.planning import StepPlan

_HOST = torch.device("cpu")


class Trees(NamedTuple):
    nodes: Tensor
    """[2, requests, width]: each node's token, and its parent. Node 0 is the anchor."""
    sees: Tensor
    """[requests, width, width]: for each node, itself and its ancestors."""

    def drafts_up_to_each_node(self, request: int) -> Iterator[list[int]]:
        """A parent comes before its children, so a node's ancestors are in the order of the text."""
        return (self.nodes[0, request, seen][1:].tolist() for seen in self.sees[request])


class Walk(NamedTuple):
    tokens: list[list[int]]
    """For each request, the accepted drafts and one more token."""
    is_on_path: Tensor
    """[requests, width]"""
    notes: NDArray[np.float32]


class TreeMaker:
    def __init__(self, drafter: Drafter, blocks: DeviceStep, requests: int) -> None:
        self._drafter, self._beam = drafter, Beam(requests, drafter.description.block_size, _HOST)
        self._step = TreeStep(blocks, self._beam, steps_in_flight=1)

    def grow(self, step: StepPlan, rows: Sequence[int], anchors: Tensor, hidden: Tensor, drafts: Tensor) -> Trees:
        """Call after the step's blocks are made. `hidden` is the drafter's output, and `drafts` are its own blocks."""
        self._search(anchors, hidden)
        nodes = self._step.choose(step, torch.tensor(rows), anchors.cpu(), drafts.cpu())
        sees = torch.empty((*nodes.shape[1:], nodes.shape[2]), dtype=torch.bool)
        self._step.lay_out(nodes, nodes.new_zeros(len(rows)), sees.view(-1))
        return Trees(nodes, sees)

    def walk(self, trees: Trees, drawn: Sequence[Sequence[int]], chains: Sequence[Sequence[int]]) -> Walk:
        """`drawn` has the target's token after each node. `chains` are the blocks that the trees replaced."""
        flat, requests = torch.tensor(drawn).view(-1), torch.arange(len(drawn))
        paths = self._step.walk(trees.nodes, flat, torch.tensor(chains), 0 * requests, 0 * flat)
        last_nodes = paths.rows[requests, paths.accepted] % trees.nodes.shape[2]
        tokens = [own[:count].tolist() for own, count in zip(paths.tokens, paths.emitted, strict=True)]
        return Walk(tokens, trees.sees[requests, last_nodes], self._step.send_notes(len(drawn)).copy())

    def _search(self, anchors: Tensor, hidden: Tensor) -> None:
        drafter, head = self._drafter, self._drafter.markov_head
        slots = hidden[:, -drafter.description.block_size :]
        base_logits = drafter.base_logits(slots)

        def next_logits(slot: int, tokens: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
            if head is None:
                return for_each_path(base_logits[:, slot]).cpu(), None
            embeddings = head.markov_w1(tokens.to(hidden.device))
            if slot == 0 and drafter.description.head_reads_anchor:
                _, state = head.mix(embeddings, for_each_path(hidden[:, 0]), None)
            mixed, state = head.mix(embeddings, for_each_path(slots[:, slot]), state)
            return with_base_logits(head.markov_w2(mixed), base_logits[:, slot]).cpu(), state

        token_ids = drafter.target_ids(torch.arange(base_logits.shape[-1], device=hidden.device))
        self._beam.search(anchors.cpu(), next_logits, token_ids=token_ids.cpu())
