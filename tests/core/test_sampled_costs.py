"""Sampled requests make a step dearer, and a server prices them apart from greedy ones."""

import dataclasses
import itertools

import pytest

from dspark_plugin.commands.plan import SimulatedServer, mean_step, oracle
from dspark_plugin.scheduler import Options
from dspark_plugin.scheduler.confidence import Kind
from dspark_plugin.scheduler.cost import Graphs, LiveCost, StepSample, fit_cost_model
from tests.core.test_tuning import STEEP, scene

COST = dataclasses.replace(STEEP, sampling_seconds_per_token=0.002, draft_sampling_seconds_per_request=0.008)
GREEDY = scene(COST, 3.0, 2)
SAMPLED = dataclasses.replace(
    GREEDY, workload=dataclasses.replace(GREEDY.workload, kinds=GREEDY.workload.kinds + Kind.SAMPLED)
)


def steps(*shares):
    for requests, length, sampled in itertools.product((1, 2, 4, 8), (0, 1, 3, 7), shares):
        size = {"requests": requests, "tokens": requests * (1 + length), "context_tokens": 512 * requests}
        seconds = float(COST.seconds(drafts=length > 0, sampled=sampled, **size))
        yield StepSample(drafted=length > 0, sampled=sampled, seconds=seconds, **size)


def test_the_fit_finds_what_sampling_adds():
    fitted = fit_cost_model([*steps(0, 1)])
    assert fitted.sampling_seconds_per_token == pytest.approx(0.002, rel=0.05)
    assert fitted.draft_sampling_seconds_per_request == pytest.approx(0.008, rel=0.05)


@pytest.mark.parametrize("share", [0, 1])
def test_one_kind_alone_says_nothing_of_the_difference(share):
    fitted, size = fit_cost_model([*steps(share)]), {"requests": 4, "tokens": 16, "context_tokens": 2048}
    for asked in (0, 1):
        assert fitted.seconds(sampled=asked, **size) == pytest.approx(COST.seconds(sampled=share, **size), rel=0.05)


def test_greedy_traffic_does_not_erase_a_profiles_price_for_sampling():
    live = LiveCost(COST, block_size=7, graphs=Graphs())
    for sample in [*steps(0)] * 20:
        live.add(sample)
    size = {"requests": 4, "tokens": 16, "context_tokens": 2048, "sampled": 1}
    assert live.model.seconds(**size) == pytest.approx(COST.seconds(**size), rel=0.05)


@pytest.mark.parametrize("told_apart", [True, False], ids=["as it is", "negative control"])
def test_traffic_that_turns_from_one_kind_to_the_other_keeps_level_with_the_oracle(told_apart):
    assert oracle(GREEDY).drafted == 1 != oracle(SAMPLED).drafted
    server, spells = SimulatedServer(GREEDY, Options()), []
    if not told_apart:
        plan, add = server.controller.plan, server.controller.live_cost.add
        server.controller.plan = lambda shape: plan(dataclasses.replace(shape, sampled=0))
        server.controller.live_cost.add = lambda sample: add(dataclasses.replace(sample, sampled=0))
    for server.scene in [GREEDY, SAMPLED] * 8:
        spells.append(server.run(100))
    shares = [
        mean_step(spells[at::2]).tokens_per_s / oracle(own).tokens_per_s for at, own in ((4, GREEDY), (5, SAMPLED))
    ]
    assert (min(shares) > 0.96) == told_apart
