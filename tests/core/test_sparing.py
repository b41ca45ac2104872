"""Sparing work that will not pay: resting requests, long contexts, the graphs' end, and upkeep that is put off."""

import dataclasses

import numpy as np
import pytest
import torch

from dspark_plugin.commands.plan._simulation import Scene, SimulatedServer, oracle
from dspark_plugin.drafter import DRAFTER, Checkpoint, added_window
from dspark_plugin.runtime.device import BACKLOG_ROWS, BACKLOG_STEPS, Backlog
from dspark_plugin.scheduler import Options
from dspark_plugin.scheduler.cost import CostModel, Curve, Graphs, LiveCost, StepSample, Timing
from dspark_plugin.support import InputError
from tests.core.test_tuning import EASY, H100, scene
from tests.mixes import MixedServer, easy_and_hard
from tests.support import PAIRS
from tests.yields import Unlabelled

# Each request adds much to the draft pass.
PER_REQUEST = CostModel(fixed_seconds=0.03, verify=Curve((0, 1), (0, 0.002)), draft=Curve((1, 2), (0.005, 0.009)))


class TwoKinds(SimulatedServer):
    """Of eight requests that never end, those in `hard` draft badly."""

    hard = frozenset()

    def __init__(self):
        super().__init__(
            Scene(cost=PER_REQUEST, workload=easy_and_hard(EASY, 1.1), concurrency=8, context=512), Options()
        )

    def batch(self, requests):
        ids, _, contexts = super().batch(requests)
        half = len(self.scene.workload.logits) // 2
        return ids, self._rng.integers(half, size=8) + [half * (each in self.hard) for each in ids], contexts

    def rested(self, steps):
        """For each request, the share of these steps in which it did not draft."""
        plans = [self.step() and self._plan for _ in range(steps)]
        return np.array([[not plan.draft or each in plan.resting for each in range(8)] for plan in plans]).mean(axis=0)


@pytest.mark.usefixtures("any_seed")
def test_a_request_that_drafts_badly_rests_beside_the_others_and_resumes_when_its_text_turns():
    server = TwoKinds()
    server.hard = {0, 1, 2}
    server.run(500)
    rested = server.rested(300)
    assert rested[:3].min() > 0.75
    assert rested[3:].max() < 0.1
    server.hard = {1, 2}
    server.run(100)
    assert server.rested(100)[0] < 0.1


@pytest.mark.parametrize("may_rest", [True, False], ids=["as it is", "negative control"])
@pytest.mark.usefixtures("any_seed")
def test_a_new_request_that_drafts_badly_rests_within_a_few_rounds(may_rest):
    server = MixedServer(Scene(cost=PER_REQUEST, workload=easy_and_hard(EASY, 1.1), concurrency=8, context=512))
    server.controller._allowed = dataclasses.replace(server.controller._allowed, may_rest=may_rest)
    server.run(500)
    ages, first_rests = {}, {}
    for _ in range(600):
        server.step()
        for request in np.compress(server.is_hard, server._ids):
            ages[request] = ages.get(request, 0) + server._plan.draft  # a plain step costs it no draft
            if request in server._plan.resting:
                first_rests.setdefault(request, ages[request])
    assert (np.median([first_rests.get(request, np.inf) for request in ages]) <= 10) == may_rest


def test_a_new_request_is_expected_to_be_like_others_with_as_long_a_context():
    yields = Unlabelled(5)
    for step in range(50):
        yields.learn([(step, "short"), (step, "long")], [300, 3000], np.repeat([[0.9], [0.1]], 5, axis=1))
    short, unseen, long = (yields.forecast(["new"], [context]).gains[-1] for context in (400, 1500, 4000))
    assert short > 3.4 > unseen > 0.3 > long


def test_requests_that_rest_count_as_much_to_a_new_one_as_those_that_draft():
    yields = Unlabelled(1)
    for step in range(400):
        ids = ["good", "poor"][: 1 + (step % 20 == 0)]
        yields.learn(ids, [300] * len(ids), np.array([[0.9], [0.1]])[: len(ids)])
    assert yields.forecast(["new"], [300]).gains[-1] == pytest.approx(0.5, abs=0.05)


@pytest.mark.usefixtures("any_seed")
def test_the_budget_stops_where_the_graphs_end():
    smooth = dataclasses.replace(H100, buckets=(32, 64, 96, 128))
    cliff = dataclasses.replace(smooth, eager_seconds=0.01)
    verified = []
    for cost in (smooth, cliff):
        server = SimulatedServer(scene(cost, EASY, 32), Options())
        server.run(1000)
        assert server.run(1000).tokens_per_s > 0.97 * oracle(server.scene).tokens_per_s
        verified.append(np.median([server.step().verified for _ in range(100)]))
    assert verified[0] > verified[1] == 128 - 32


@pytest.mark.usefixtures("any_seed")
def test_within_a_graph_the_padding_is_filled_with_drafts():
    server = SimulatedServer(scene(dataclasses.replace(PER_REQUEST, buckets=(8, 20, 44, 64)), EASY, 8), Options())
    server.run(600)
    assert np.median([server.step().verified for _ in range(100)]) == 44 - 8


@pytest.mark.parametrize("timing", list(Timing))
def test_costs_are_learned_only_from_steps_that_ran_as_planned(timing):
    live = LiveCost(None, block_size=5, graphs=Graphs())
    live.add(StepSample(requests=1, tokens=6, context_tokens=9, drafted=1, seconds=9.0, timing=timing))
    assert (live.model.seconds(requests=1, tokens=6, context_tokens=9) > 8) == (timing is Timing.DECODE)


@pytest.mark.parametrize("seed", range(10))
def test_every_row_that_is_put_off_is_written_once_before_its_batch_changes(seed):
    rng, written, added, batch = np.random.default_rng(seed), [], [], []

    def write(states, positions, slots):
        assert states[:, 0].tolist() == positions.tolist() == slots[0].tolist()
        written.extend(positions.tolist())

    backlog = Backlog(write, torch.zeros(0, 2))
    for _ in range(400):
        if changed := rng.random() < 0.03:
            batch = rng.integers(10**6, size=rng.choice([0, 1, 3, 100, BACKLOG_ROWS])).tolist()
        backlog.begin(batch)
        assert len(added) - len(written) < (1 if changed else BACKLOG_STEPS * len(batch) + 1)
        if backlog.takes_step:
            rows = len(added) + torch.arange(len(batch) + 2)  # with padding
            backlog.add([rows[:, None].float()] * 2, rows, rows[None])
            added += rows[:-2].tolist()
    backlog.begin([])
    assert written == added


@pytest.mark.parametrize(("typed", "bundled", "unstated"), [("auto", 512, None), (" OFF", None, None), ("64", 64, 64)])
def test_the_window_follows_the_option_and_the_trained_length(typed, bundled, unstated):
    option = Options.parse({"draft_window": typed}).draft_window
    found = [
        added_window(Checkpoint(str(each)).description(), option) for each in (DRAFTER, PAIRS / "qwen3/drafter-weak")
    ]
    assert found == [bundled, unstated]


@pytest.mark.parametrize("typed", [True, 0, 15, 1.5, "4k", None, 2**31])
def test_a_bad_window_is_named(typed):
    with pytest.raises(InputError, match="'auto', 'off' or a number of tokens"):
        Options.parse({"draft_window": typed})


@pytest.mark.usefixtures("any_seed")
def test_a_large_batch_seldom_tries_a_drafter_that_does_not_pay():
    """One trial gives 256 rounds."""
    server = SimulatedServer(scene(PER_REQUEST, 1.5, 256), Options())
    server.run(100)
    assert 0 < server.run(400).drafted <= 0.01
