"""Trees in the core: which nodes are taken, the law of what comes out, their calibration, and when they pay."""

import functools
import itertools
import math
import random
from collections import defaultdict
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
import torch
from scipy.special import expit

from dspark_plugin.commands.plan import synthetic
from dspark_plugin.commands.plan._simulation import Scene, SimulatedServer
from dspark_plugin.runtime.device import Beam
from dspark_plugin.runtime.device.kernels import STOP_TOKENS, _on_host_trees
from dspark_plugin.scheduler import Options
from dspark_plugin.scheduler.confidence import (
    ACCEPTED,
    COPY_LOGIT,
    DRAFT_LOGIT,
    MOST_NODES,
    NODE_NOTES,
    ORIGIN,
    SURVIVAL,
    Kind,
    NodeCalibration,
    Origin,
)
from dspark_plugin.scheduler.cost import CostModel, Curve
from tests.core.test_exactness import TOKENS, Pair, chance_of, sequences

BLOCK = 3
AS_THE_DRAFTER_SAYS = np.tile(np.float32([1, 0, 0]), (len(Kind), len(Origin) - 1, 1))


def grown(drafter, nodes, *, weights=AS_THE_DRAFTER_SAYS, copy=(), copy_after=0, stop=-1):
    """Each node's text, the tree and its notes. `drafter` has the law after each text, and its state is that text."""
    beam, texts = Beam(1, BLOCK, torch.device("cpu")), [()]

    def next_logits(slot, tokens, state):
        own = (
            [(*texts[at], token) for at, token in zip(state, tokens.tolist(), strict=True)]
            if slot
            else [()] * len(tokens)
        )
        texts.extend(own)
        laws = [[float(chance) for chance in drafter[text]] for text in own]
        return torch.tensor(laws).log(), torch.arange(len(texts) - len(own), len(texts))

    beam.search(torch.zeros(1, dtype=torch.int64), next_logits)
    chain = ()
    while len(chain) < BLOCK:
        chain += (int(np.argmax(drafter[chain])),)
    matched, proposals = torch.zeros(BLOCK + 1, 1, dtype=torch.int32), torch.zeros(BLOCK + 1, 1, 6, dtype=torch.int32)
    matched[copy_after], proposals[copy_after, 0, : len(copy)] = 8 * bool(copy), torch.tensor(copy)
    tree, notes = torch.zeros(2, 1, 1 + nodes, dtype=torch.int64), torch.zeros(1, 1 + MOST_NODES, NODE_NOTES)
    zero = torch.zeros(1, dtype=torch.int64)
    _on_host_trees.choose_trees(
        *(zero, torch.tensor([chain]), *beam.candidates, bool(copy), matched, proposals),
        *(torch.full((1, STOP_TOKENS), stop), zero, len(TOKENS), torch.tensor(weights), torch.zeros(1, 1), tree, notes),
    )
    paths = [()]
    for token, parent in tree[:, 0, 1:].T.tolist():
        paths.append((*paths[parent], token))
    return paths, tree, notes[0].numpy()


def emitted(tree, draws):
    width, zero = tree.shape[2], torch.zeros(1, dtype=torch.int64)
    by_node, counts = torch.zeros(3, 1, width, dtype=torch.int64), torch.zeros(3, 1, dtype=torch.int32)
    _on_host_trees.walk_trees(
        *(tree, torch.tensor(draws), zero[None], zero, torch.arange(width), *by_node, counts, counts[:2].long()),
        torch.zeros(1, 1 + MOST_NODES, NODE_NOTES),
    )
    return tuple(by_node[2, 0, : counts[1]].tolist())


def bias(pair, paths, tree, *, horizon=4, pruned=lambda tree, draws: tree):
    """Total variation of the first tokens from the target's law, summed over the target's draw at every node."""
    law = defaultdict(Fraction)
    for draws in sequences(len(paths)):
        chance = math.prod(pair.target[path][token] for path, token in zip(paths, draws, strict=True))
        text = emitted(pruned(tree, draws), draws)[:horizon]
        for end in sequences(horizon - len(text)):
            law[text + end] += chance * chance_of(pair.target, text, end)
    assert sum(law.values()) == 1
    return sum(abs(law[text] - chance_of(pair.target, (), text)) for text in sequences(horizon)) / 2


def test_a_tree_has_no_bias_where_one_that_is_chosen_by_the_targets_draws_has():
    def where_the_draw_is_0(tree, draws):
        """The control keeps a node only if the target's draw after it is one that it likes."""
        tree = tree.clone()
        tree[0, 0, torch.tensor(draws) == 1] = -1
        return tree

    branches = copies = 0
    for seed, nodes in itertools.product(range(8), (1, 3, 6)):
        pair, copy = Pair.random(random.Random(seed), 8), (1, 0, 1, 1, 0, 0)[: 6 * (seed % 2)]
        paths, tree, notes = grown(
            pair.drafter, nodes, weights=NodeCalibration().weights, copy=copy, copy_after=seed % 3
        )
        branches += len(set(map(len, paths))) < len(paths)
        copies += (notes[1 : 1 + nodes, ORIGIN] >= Origin.BOTH).any()
        assert bias(pair, paths, tree) == 0
        assert bias(pair, paths, tree, pruned=where_the_draw_is_0) > Fraction(1, 1000)
    assert min(branches, copies) > 5


@pytest.mark.parametrize("seed", range(10))
def test_the_nodes_are_the_likeliest_texts_each_given_its_own_parent(seed):
    drafter = Pair.random(random.Random(seed), BLOCK + 1).drafter
    chance = functools.partial(chance_of, drafter, ())
    paths, _, notes = grown(drafter, 9)
    best = sorted((chance(text) for length in range(1, BLOCK + 1) for text in sequences(length)), reverse=True)[:9]
    assert len(set(paths)) == len(paths)
    assert list(map(chance, paths[1:])) == best
    assert notes[1:10, SURVIVAL] == pytest.approx(list(map(float, best)), rel=1e-4)


def test_a_copy_takes_over_after_a_draft_runs_past_the_block_and_ends_at_a_stop_token():
    sure_of_0 = defaultdict(lambda: (0.9, 0.1))
    trusting = functools.partial(grown, sure_of_0, 12, weights=NodeCalibration().weights, copy_after=1)
    assert (0, 0, 0, 1, 1, 0) in trusting(copy=(0, 0, 1, 1, 0, 1))[0]
    assert not [path for path in trusting(copy=(0, 0, 1, 1, 0, 1), stop=1)[0] if 1 in path[:-1]]


@pytest.mark.parametrize("seed", range(5))
def test_calibration_finds_each_origins_weights_and_keeps_kinds_apart(seed):
    rng, calibration = np.random.default_rng(seed), NodeCalibration()
    before = calibration.weights
    true = before[Kind.SAMPLED] + rng.uniform(-0.8, 0.8, before.shape[1:])
    for _ in range(200):
        nodes = np.zeros((16, 8, NODE_NOTES), np.float32)
        nodes[..., ORIGIN] = origins = rng.integers(len(true), size=nodes.shape[:2])
        features = np.stack([*rng.normal(0, 1.5, (2, *origins.shape)), np.ones(origins.shape)], axis=-1)
        nodes[..., [DRAFT_LOGIT, COPY_LOGIT]] = features[..., :2]
        nodes[..., ACCEPTED] = rng.random(origins.shape) < expit((features * true[origins]).sum(axis=-1))
        calibration.learn(nodes, np.full(16, Kind.SAMPLED))
    assert calibration.weights[Kind.SAMPLED] == pytest.approx(true, abs=0.2)
    assert before[Kind.SAMPLED] != pytest.approx(true, abs=0.2)
    assert (calibration.weights[Kind.GREEDY] == before[Kind.GREEDY]).all()


def nodes_a_round(users, *, per_token, surplus=(0.6, 0.9), options=None):
    verify = Curve((0, 64, 1024), (0.0, 64 * per_token, 1024 * max(per_token, 5e-5)))
    cost = CostModel(fixed_seconds=5e-3, verify=verify, draft=Curve((1, 256), (1e-3, 2e-3)))
    workload = replace(synthetic(2.5), tree_surplus=dict(zip((15, 31), surplus, strict=True)))
    server = SimulatedServer(Scene(cost=cost, workload=workload, concurrency=users, context=100), options or Options())
    server.run(600)
    return server.run(300).verified / users


def test_the_controller_chooses_each_size_of_tree_by_its_price():
    assert nodes_a_round(1, per_token=1e-6) > 27
    assert 13 < nodes_a_round(4, per_token=1e-6) < 18
    assert nodes_a_round(32, per_token=1e-6) < 7
    assert nodes_a_round(1, per_token=3e-4) < 7
    assert nodes_a_round(1, per_token=3e-5, surplus=(0, 0)) < 9
    assert nodes_a_round(1, per_token=1e-6, options=Options(tree=False)) <= 7
