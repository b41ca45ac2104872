"""Choosing a light pass, correcting forecasts, and letting the drafter fall dormant. All of it is simulated."""

from collections import deque
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import logit

from dspark_plugin.runtime.device import UPKEEP
from dspark_plugin.runtime.planning import Batch, NoteColumns, Planner, Request, Verified, dormant_salt
from dspark_plugin.runtime.planning._prefills import SharedPrefills
from dspark_plugin.runtime.serving import light_pass_sizes, light_passes
from dspark_plugin.scheduler import Abilities, Controller, Drafting, Options, Outcome, allocate, survival, tuning
from dspark_plugin.scheduler._step import ExpectedGain
from dspark_plugin.scheduler.confidence import DRAFTER, Calibration
from dspark_plugin.scheduler.cost import CostModel, Curve, Graphs, LiveCost, Samples, StepSample, Timing
from dspark_plugin.scheduler.sources._realised import RealisedGains

BLOCK, ANSWER_TOKENS = 7, 150
# Free up to 256 tokens or 48 blocks, and in proportion from there.
GPU = CostModel(
    fixed_seconds=0.006,
    kv_seconds_per_token=1e-7,
    verify=Curve((0, 256, 512), (0, 0, 0.005)),
    draft=Curve((0, 48, 96), (0.001, 0.001, 0.0025)),
    shortlist_saving=0.3,
)


class Server:
    """The real planner, with requests that come and go."""

    prefills_apart, tells_of_prefills = False, True

    def __init__(self, users, chance, *, passes=True, cost=GPU, cached_tokens=0, options=None, stepwise=False):
        options = options or Options()
        self.users, self.chance, self.cost, self._cached_tokens = users, chance, cost, cached_tokens
        self.abilities = Abilities(
            block_size=BLOCK,
            ragged=True,
            drafting=Drafting.AT_START,
            may_rest=True,
            may_drop_upkeep=True,
            light_passes=tuple(light_passes(options, BLOCK, 256, shortlist=passes, short=passes)),
            drafts_stepwise=stepwise,
            vocab_size=1024,
        )
        live = LiveCost(None, block_size=BLOCK, graphs=Graphs())
        self.controller = Controller(
            options=options, calibration=Calibration.identity(BLOCK), cost=live, abilities=self.abilities
        )
        self.planner, self._rng = Planner(self.abilities, self.controller), np.random.default_rng(0)
        self.requests, self._late, self._made, self._admits_dormant = [], deque(), 0, False

    def _new_request(self):
        self._made += 1
        text = {"prompt": [0] * (self._cached_tokens + 50), "answer": [0] * self._rng.integers(1, ANSWER_TOKENS // 2)}
        salt = dormant_salt(None) if self._admits_dormant else None
        return Request.of(
            self._made,
            greedy=True,
            constrained=False,
            extra_arguments=None,
            cache_salt=salt,
            cached_tokens=self._cached_tokens,
            **text,
        )

    def step(self):
        self.requests = [each for each in self.requests if len(each.answer) < ANSWER_TOKENS][: self.users]
        prefills = self.prefills_apart and len(self.requests) < self.users
        self.requests += [self._new_request() for _ in range(self.users - len(self.requests))]
        tells = prefills and self.tells_of_prefills
        step = self.planner.plan(Batch(tuple(self.requests), [300] * self.users, prefill_passes=int(tells)))
        self._admits_dormant, filled = step.plan.admits_dormant, step.offer.drafter_slots
        chances = self._rng.beta(4 * self.chance, 4 * (1 - self.chance), (self.users, BLOCK)).clip(1e-4, 1 - 1e-4)
        is_filled = np.arange(BLOCK) < filled[:, None]
        lengths = allocate(survival(chances * is_filled), step.plan.budget, step.slots)
        accepted = np.minimum(
            (self._rng.random(chances.shape) < chances * is_filled).cumprod(axis=1).sum(axis=1), lengths
        )
        notes = np.zeros((self.users, NoteColumns(BLOCK, 0).width), np.float32)
        notes[:, :BLOCK], notes[:, BLOCK] = logit(chances) * is_filled, DRAFTER
        for request, drafts in zip(self.requests, accepted, strict=True):
            request.answer += [0] * (1 + drafts)
        seconds = Samples.of([step.sample], self.cost).predicted_by(self.cost).item()
        timed = [replace(step.sample, seconds=seconds * self._rng.normal(1, 0.02))]
        timed += [replace(UPKEEP, timing=Timing.PREFILL, seconds=self.cost.fixed_seconds)] * prefills
        rounds = accepted, 0 * accepted, [300] * self.users, [1000] * self.users, lengths
        self._late.append((step, Verified(step.ids, *rounds, notes if step.has_notes else None, timed=timed)))
        if len(self._late) > 1:
            self.planner.observe(*self._late.popleft())
        assert not self.planner.errors
        assert [*map(type, step.plan.light_pass or (0, False))] == [int, bool], "adapters name their graphs by these"
        assert not any(each.is_dormant for each, slots in zip(self.requests, filled, strict=True) if slots)
        return step, self.users + accepted.sum(), seconds

    def run(self, steps):
        """The steps, and their tokens a second."""
        steps, tokens, seconds = zip(*(self.step() for _ in range(steps)), strict=True)
        return steps, sum(tokens) / sum(seconds)


def share(steps, holds):
    return np.mean([bool(holds(step)) for step in steps])


def is_short(step):
    return step.plan.light_pass and step.plan.light_pass.slots < BLOCK


def is_shortlisted(step):
    return step.plan.light_pass and step.plan.light_pass.shortlisted


def test_under_load_fewer_slots_beat_whole_passes_and_they_go_with_the_load():
    light, whole = Server(128, 0.65, options=Options(shortlist=False)), Server(128, 0.65, passes=False)
    (steps, speed), (_, whole_speed) = (each.run(300) and each.run(300) for each in (light, whole))
    assert share(steps, is_short) > 0.85
    assert speed > 1.08 * whole_speed
    light.users = 24
    assert share(light.run(200) and light.run(200)[0], is_short) < 0.15


@pytest.mark.parametrize(("chance", "stops_early"), [(0.45, True), (0.95, False)])
def test_for_one_user_a_stepwise_drafter_stops_where_its_passes_no_longer_pay(chance, stops_early):
    cost = replace(GPU, draft=Curve((0, 1), (0, 0.003)))
    server = Server(1, chance, cost=cost, options=Options(shortlist=False), stepwise=True)
    short = share(server.run(400) and server.run(400)[0], is_short)
    assert short > 0.7 if stops_early else short < 0.15


def test_steps_are_longer_where_each_brings_a_prefill_pass_and_only_there():
    def mean_budget(users, *, tells):
        server = Server(users, 0.5)
        server.prefills_apart, server.tells_of_prefills = True, tells
        return np.mean([step.plan.budget for step in server.run(250)[0][100:]])

    assert mean_budget(256, tells=True) > 1.2 * mean_budget(256, tells=False)
    assert mean_budget(1, tells=True) == mean_budget(1, tells=False)


def test_a_trace_gets_whole_passes(tmp_path):
    assert share(Server(128, 0.65, options=Options(trace=tmp_path / "t")).run(100)[0], is_short) == 0


@pytest.mark.parametrize(("saving", "loss", "used"), [(0.3, 0.01, True), (0.0, 0.01, False), (0.3, 0.02, False)])
def test_the_shortlist_is_used_only_where_it_saves_more_than_it_loses(saving, loss, used, monkeypatch):
    server = Server(1, 0.7, cost=replace(GPU, shortlist_saving=saving))
    monkeypatch.setattr(type(server.planner.shortlist), "loss", 1.0)
    server.run(200)
    monkeypatch.setattr(type(server.planner.shortlist), "loss", loss)
    server.run(400)
    assert share(server.run(200)[0], is_shortlisted) == pytest.approx(float(used), abs=0.1)


@pytest.mark.parametrize("saving", [0.0, 0.4])
def test_the_shortlists_saving_and_the_price_of_slots_are_learned(saving):
    true, live = replace(GPU, shortlist_saving=saving), LiveCost(None, block_size=BLOCK, graphs=Graphs())
    rng, shapes = np.random.default_rng(0), [(0, 1, False), (1, 1, False), (1, 1, True), (1, 2 / 7, True)]
    samples = [
        StepSample(
            requests=96, tokens=96 * (1 + d), context_tokens=9600, drafted=d, slot_share=s, shortlisted=on, seconds=0
        )
        for d, s, on in shapes
    ]
    seconds = Samples.of(samples, true).predicted_by(true)
    for _ in range(100):
        for sample, each in zip(samples, seconds, strict=True):
            live.add(replace(sample, seconds=each * rng.normal(1, 0.02)))
    assert live.model.shortlist_saving * live.model.draft(96) == pytest.approx(saving * true.draft(96), abs=1e-4)
    assert Samples.of(samples, true).predicted_by(live.model) == pytest.approx(seconds, rel=0.02)
    assert live.sample_worth == tuning.MAX_SAMPLE_WORTH


@pytest.mark.parametrize("block_size", [1, 2, 5, 7, 16, 64])
def test_the_graphs_of_light_passes_are_few(block_size):
    stock = [1, 2, 4, *range(8, 1025, 8)]
    passes = light_passes(Options(), block_size, 1024, shortlist=True, short=True)
    assert len({*passes}) == len(passes) <= 5
    assert sum(len(light_pass_sizes(each, block_size, stock)) for each in passes) <= 61
    assert light_passes(Options(policy="fixed"), block_size, 1024, shortlist=True, short=True) == []


def test_forecasts_for_copies_are_corrected_by_what_came_and_the_correction_fades():
    gains, one = RealisedGains(), np.ones(1, np.intp)
    copied = Outcome(
        ids=[0], proposed=15 * one, verify_lens=15 * one, accepted=3 * one, forecast=ExpectedGain(False, 4.1)
    )
    for _ in range(300):
        gains.observe(copied)
    assert (4.1 * gains.correction(drafts=False), gains.correction(drafts=True)) == (pytest.approx(3, abs=0.1), 1)
    for _ in range(6000):
        gains.observe(replace(copied, forecast=None))
    assert gains.correction(drafts=False) > 0.99


def drops_upkeep(step):
    return step.drops_upkeep


@pytest.mark.parametrize("users", [1, 8])
def test_a_useless_drafters_upkeep_fades_and_it_is_found_once_it_mends(users, monkeypatch):
    monkeypatch.setattr(tuning, "STEPS_TO_FALL_DORMANT", 200)
    monkeypatch.setattr(tuning, "MAX_STEPS_BETWEEN_PROBES", 1600)
    server = Server(users, 0.01)
    shares = [share(server.run(steps)[0], drops_upkeep) for steps in (200, 1500, 3500)]
    assert 0 == shares[0] < shares[1] < shares[2] < 1
    assert shares[2] > 0.85
    server.chance = 0.8
    server.run(2000)
    assert share(server.run(200)[0], lambda step: step.plan.draft) > 0.9


def test_a_drafter_that_lost_only_to_the_load_wakes_soon_after_it_falls_to_one_never_seen(monkeypatch):
    monkeypatch.setattr(tuning, "STEPS_TO_FALL_DORMANT", 300)
    server = Server(64, 0.4, cost=replace(GPU, verify=Curve((0, 32, 64), (0, 0, 0.02))), passes=False)
    assert server.run(550)[0][-1].drops_upkeep
    server.users = 2
    assert not server.run(200)[0][-1].plan.admits_dormant
    assert share(server.run(ANSWER_TOKENS) and server.run(100)[0], lambda step: step.plan.draft) > 0.8


@pytest.mark.parametrize(("chance", "cached_tokens"), [(0.7, 0), (0.01, 2000)], ids=["it pays", "prefixes are in use"])
def test_it_stays_awake(chance, cached_tokens, monkeypatch):
    monkeypatch.setattr(tuning, "STEPS_TO_FALL_DORMANT", 200)
    assert (
        share(Server(4, chance, cached_tokens=cached_tokens).run(1000)[0], lambda step: step.plan.admits_dormant) == 0
    )


def test_even_a_failed_controller_never_drafts_for_a_dormant_request():
    server = Server(2, 0.7)
    server.controller.plan = None
    awake, dormant = Request("awake"), Request("dormant", is_dormant=True)
    assert server.planner.plan(Batch((awake, dormant), [9, 9])).plan.resting == {"dormant"}
    assert not server.planner.plan(Batch((dormant,), [9])).plan.draft


@pytest.mark.parametrize(
    ("prompts", "passes", "shared"), [(1, 1, 0), (9, 0, 0), (9, 1, 1), (9, 2, 2), (3, 2, 1), (1, 5, 0)]
)
def test_each_prefill_pass_that_prompts_share_is_charged_to_the_step(prompts, passes, shared):
    prefills = SharedPrefills()
    prefills.add_times([StepSample(requests=1, tokens=1, context_tokens=9, drafted=0, seconds=0.5)])
    for _ in range(500):
        prefills.count_step(prompts=prompts, passes=passes)
    assert prefills.seconds_per_step == pytest.approx(0.5 * shared)
