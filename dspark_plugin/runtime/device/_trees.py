"""The device's work in a step with trees: choosing each request's nodes, and finding the path that the target takes.

The target draws a token at every node, and the round goes on to a child only if it holds that token. No draw has a say
in the tree, so the tokens that come out are the target's own draws, whatever the tree holds.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dspark_plugin.runtime.device import kernels
from dspark_plugin.runtime.device._beam import Beam
from dspark_plugin.runtime.device._buffers import HostRing, Mirror
from dspark_plugin.runtime.device._step import DeviceStep
from dspark_plugin.runtime.planning import StepPlan
from dspark_plugin.scheduler.confidence import MOST_NODES, NODE_NOTES, NodeCalibration


class Layout(NamedTuple):
    """What the target's pass needs of a batch of trees."""

    positions: Tensor
    """[requests, width]"""
    first_children: Tensor
    next_siblings: Tensor
    """Both are [requests, width], with -1 for none."""


class Paths(NamedTuple):
    """The first three are [requests, width], and begin with the accepted path. The others are [requests]."""

    rows: Tensor
    """Each node's row in the batch."""
    cache_slots: Tensor
    tokens: Tensor
    """Those that the round emits."""
    accepted: Tensor
    emitted: Tensor
    zeros: Tensor
    last_tokens: Tensor
    new_lengths: Tensor


class TreeStep:
    def __init__(self, blocks: DeviceStep, beam: Beam, steps_in_flight: int) -> None:
        self._blocks, self._beam, like = blocks, beam, beam.candidates[1]
        self._kernels = kernels.for_trees(like.device)
        self._weights = Mirror(like.new_zeros(NodeCalibration().weights.shape))
        self._notes = like.new_zeros(len(like), 1 + MOST_NODES, NODE_NOTES)
        self._notes_ring = HostRing(steps_in_flight, self._notes)

    def choose(self, step: StepPlan, rows: Tensor, anchors: Tensor, drafts: Tensor) -> Tensor:
        """[2, requests, 1 + nodes]: tokens, then parents. Call after the beam's search and the step's `make_blocks`.

        `drafts` are the drafter's own blocks, after which the copies were searched for.
        """
        blocks, size = self._blocks, step.plan.tree
        assert size is not None
        assert step.node_weights is not None
        trees, is_chosen = anchors.new_empty(2, len(rows), 1 + size.nodes, dtype=torch.int64), False
        with blocks.guard:
            if not step.follows_on:
                self._weights.forget()
            self._weights.update(step.node_weights)
            self._kernels.choose_trees(
                *(anchors, drafts, *self._beam.candidates, *blocks.copies(step.plan), rows, blocks.vocab_size),
                *(self._weights.tensor, blocks.request_inputs, trees, self._notes),
            )
            is_chosen = True
        if not is_chosen:  # propose token 0 throughout; the target verifies it, so the output stays exact
            trees.zero_()[0, :, 0] = anchors
        if blocks.ranks is not None:  # ranks can differ in a logit's last bit, and must still verify the same trees
            torch.distributed.broadcast(trees, group=blocks.ranks, group_src=0)
        return trees

    def lay_out(self, trees: Tensor, cached_lengths: Tensor, mask: Tensor) -> Layout:
        """The flat `mask` gets, for each request in turn, a row for each node over the cached tokens and the nodes."""
        made = trees.new_empty(3, *trees.shape[1:])
        self._kernels.lay_out_trees(trees, cached_lengths, made[0], made[1:], mask)
        return Layout(*made)

    def walk(self, trees: Tensor, drawn: Tensor, chains: Tensor, cached_lengths: Tensor, cache_slots: Tensor) -> Paths:
        """`drawn` and `cache_slots` have an entry for each node. `chains` are the blocks that the trees replaced."""
        _, requests, width = trees.shape
        by_node, ends = trees.new_empty(3, requests, width), trees.new_empty(2, requests)
        counts = trees.new_empty(3, requests, dtype=torch.int32)
        self._kernels.walk_trees(trees, drawn, chains, cached_lengths, cache_slots, *by_node, counts, ends, self._notes)
        return Paths(*by_node, *counts, *ends)

    def send_notes(self, requests: int) -> NDArray[np.float32]:
        """Start to copy them, after `walk` and ahead of the copy of the step's tokens."""
        return self._notes_ring.send(self._notes[:requests])
