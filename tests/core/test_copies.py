"""Finding copies, and what the controller makes of them."""

import dataclasses
import random

import numpy as np
import pytest
from scipy.special import expit

from dspark_plugin.commands.plan import Scene, SimulatedServer, oracle, recorded, synthetic
from dspark_plugin.runtime.serving._recording import append
from dspark_plugin.runtime.serving._writers import _lines
from dspark_plugin.scheduler import Abilities, Options, Outcome, Proposals, Sources
from dspark_plugin.scheduler._forecast import Forecast, as_blocks
from dspark_plugin.scheduler.confidence import COPY, COPY_SIZE, Calibration, load_recording, lookup_logits
from dspark_plugin.scheduler.cost import CostModel, Curve
from dspark_plugin.scheduler.sources._runs import Runs
from dspark_plugin.support import InputError

COST = CostModel(fixed_seconds=0.05, verify=Curve((0, 1), (0, 0.002)), draft=Curve((1, 2), (0.015, 0.018)))
ABILITIES = Abilities(block_size=5, ragged=True, copy_size=COPY_SIZE)


def text(drafted, match, odds=0.0):
    """Blocks of 5 with that accepted length, and copies after matches of this length, likelier by these log-odds."""
    workload = synthetic(drafted, 5)
    matched = np.broadcast_to(match, len(workload.kinds))
    return dataclasses.replace(workload, matched=matched, copy_chances=expit(lookup_logits(matched, COPY_SIZE) + odds))


def served(workload, users=1, cost=COST, **options):
    server = SimulatedServer(Scene(cost=cost, workload=workload, concurrency=users, context=512), Options(**options))
    server.run(300)
    return server


@pytest.mark.parametrize("users", [1, 8])
@pytest.mark.usefixtures("any_seed")
def test_in_long_copies_the_draft_pass_is_left_out_and_blocks_pass_the_drafters(users):
    server = served(text(1.5, 16, odds=1.5), users)
    step = server.run(300)
    assert step.drafted < 0.1
    assert step.verified > 10 * users
    assert step.tokens_per_s > 0.97 * oracle(server.scene).tokens_per_s


@pytest.mark.parametrize("users", [1, 8])
@pytest.mark.usefixtures("any_seed")
def test_copies_that_look_good_and_fail_are_learned_and_cost_nothing(users):
    workload = text(3.5, 16, odds=-7)
    with_copies, without = (served(workload, users, copy=copy) for copy in (True, False))
    assert with_copies.run(400).tokens_per_s > 0.98 * without.run(400).tokens_per_s
    assert np.mean([with_copies.step() and with_copies._plan.lookup_slots > 5 for _ in range(600)]) < 0.05


@pytest.mark.usefixtures("any_seed")
def test_both_sources_together_beat_either_alone():
    workload = text(2.8, np.random.default_rng(0).choice([0, 1, 16], 50_000, p=[0.5, 0.3, 0.2]))
    alone = dataclasses.replace(workload, chances=0 * workload.chances, logits=workload.logits - 99)
    rates = [each.run(600).tokens_per_s for each in (served(workload), served(workload, copy=False), served(alone))]
    assert rates[0] > 1.1 * max(rates[1:])


@pytest.mark.usefixtures("any_seed")
def test_a_plain_server_notices_text_that_repeats_and_a_copying_one_its_end():
    server = served(hard := text(1.01, 0))
    assert server.run(100).plain > 0.85
    server.scene = dataclasses.replace(server.scene, workload=text(1.01, 16, odds=1.5))
    server.run(30)
    assert server.run(30).tokens > 5
    server.scene = dataclasses.replace(
        server.scene,
        workload=dataclasses.replace(synthetic(4, 5), matched=hard.matched, copy_chances=hard.copy_chances),
    )
    server.run(200)
    assert server.run(50).drafted > 0.9


@pytest.mark.usefixtures("any_seed")
def test_copies_fill_the_graphs_and_take_no_batch_past_their_end():
    server = served(text(1.5, 16, odds=3), 8, dataclasses.replace(COST, buckets=(8, 16, 32, 64)))
    assert max(server.step().verified for _ in range(200)) == 64 - 8


@pytest.mark.usefixtures("any_seed")
def test_a_trace_of_copies_replays_as_the_traffic_that_it_recorded(tmp_path):
    workload = text(2.5, np.random.default_rng(0).choice([0, 2, 16], 50_000), odds=0.7)
    server, outcomes = served(workload, 8), []
    server.observe = lambda outcome: (outcomes.append(outcome), server.controller.observe(outcome))
    server.run(300)
    append(tmp_path / "t.jsonl", 5, "".join(_lines(*each) for each in enumerate(outcomes)).encode())
    again = dataclasses.replace(server.scene, workload=recorded(load_recording(tmp_path / "t.jsonl")))
    assert oracle(again).tokens_per_s == pytest.approx(oracle(server.scene).tokens_per_s, rel=0.05)


@pytest.mark.parametrize("verified", [0, 3, 15])
def test_a_run_of_copies_is_worth_the_same_however_many_steps_it_takes(verified):
    """Of each 32 tokens, the first 16 are a sure copy. Whole copies gain 15 tokens in every 17 rounds."""
    sure = Calibration.identity(5).model_copy(update={"copies": Calibration(scale=[9.0] * 15, bias=[0.0] * 15)})
    sources, at = Sources(sure, ABILITIES), 0
    sources.lookups[COPY].runs.hear = lambda *_: None
    for step in range(1000):
        hit, no = np.array([at % 32 < 16]), np.array([False])
        lengths = np.array([verified])
        copies = Proposals(searched=~no, matched=16 * hit, lengths=15 * hit, chosen=~no, first_was_right=hit)
        outcome = Outcome(ids=[step], proposed=lengths, verify_lens=lengths, accepted=lengths * hit)
        outcome = outcome.with_lookups({COPY: copies}, 0 * lengths, no)
        sources.count_step(outcome)
        sources.learn(outcome, 0.0, calibrates=False)
        at += 1 + verified * hit.item()
    assert sources.expect(["new"], [0]).with_lookups[0][0, :COPY_SIZE].sum() == pytest.approx(15 / 17, rel=0.1)


def sure_rounds(copy_lengths=(15, 15)):
    """Two requests, one with the drafter's block and one with a copy. The target accepts every slot."""
    lengths, every = np.array([5, 15]), np.ones(2, bool)
    matched, chosen = np.array([0, 16]), np.array([False, True])
    copies = Proposals(
        searched=every, matched=matched, lengths=np.array(copy_lengths), chosen=chosen, first_was_right=every
    )
    given = {"proposed": lengths, "verify_lens": lengths, "accepted": lengths, "contexts": lengths}
    given |= {"lookups": {COPY: copies}, "drafter_slots": 5 * every, "first_draft_was_right": every}
    return Outcome(ids="ab", confidence_logits=np.full((2, 5), 5.0), **given)


def test_slots_after_the_end_of_an_answer_are_no_gain_and_no_rejection():
    ended, sources = sure_rounds().as_taken({0: 3, 1: 3}), Sources(Calibration.identity(5), ABILITIES)
    assert (ended.delivered, ended.gained.tolist()) == (6, [2, 2])
    assert [each[0] for each in ended.drafter_labels()] == [each[1] for each in ended.lookup_labels(COPY)] == [3, 3]
    before = sources.lookups[COPY].calibration.table
    for _ in range(300):
        sources.count_step(ended)
        sources.learn(ended, 0.0, calibrates=True)
    for request in "ab":
        assert sources.expect([request], [0]).with_drafter[0, :COPY_SIZE].sum() == pytest.approx(2, abs=0.1)
    assert (sources.lookups[COPY].calibration.table[..., 3:] == before[..., 3:]).all()


def test_a_copy_is_worth_only_its_slots_before_a_stop_token_even_while_it_is_not_verified():
    rounds, none = sure_rounds(copy_lengths=(0, 2)), np.zeros(2, int)
    noted = dataclasses.replace(rounds.lookups[COPY], chosen=none > 0)
    outcome = Outcome(ids="ab", proposed=none, verify_lens=none, accepted=none).with_lookups(
        {COPY: noted}, none, none > 0
    )
    sources = Sources(Calibration.identity(5), ABILITIES)
    for _ in range(300):
        sources.count_step(outcome)
        sources.learn(outcome, 0.0, calibrates=True)
    assert 1.5 < sources.expect(["b"], [0]).with_lookups[0][0, :COPY_SIZE].sum() < 2


@pytest.mark.parametrize("copies", [True, False], ids=["with copies", "drafts alone"])
@pytest.mark.usefixtures("any_seed")
def test_a_trace_of_short_answers_replays_at_their_true_length_and_holds_no_false_rejection(copies, tmp_path):
    """Each round gives the last three tokens of its answer, and one copy has met its stop token."""
    ended = sure_rounds(copy_lengths=(15, 2)).as_taken({0: 3, 1: 3})
    ended = ended if copies else dataclasses.replace(ended, lookups={}, drafter_slots=None, first_draft_was_right=None)
    steps = (ended.as_taken({left_out: 0}) for left_out in random.Random(0).choices([0, 1], k=400))
    append(tmp_path / "t.jsonl", 5, "".join(_lines(*each) for each in enumerate(steps)).encode())
    recording = load_recording(tmp_path / "t.jsonl")
    assert (recording.drafted.accepted == recording.drafted.verify_lens).all()
    scene = Scene(cost=COST, workload=recorded(recording), concurrency=1, context=512)
    assert scene.workload.accepted_length == pytest.approx(3, abs=0.1)
    assert oracle(scene).tokens == pytest.approx(3, abs=0.1)
    assert 2.5 < served(scene.workload).run(100).tokens <= 3


def test_a_copy_that_was_stopped_replays_at_its_own_length_though_its_answer_went_on(tmp_path):
    rounds = dataclasses.replace(sure_rounds(copy_lengths=(15, 2)), accepted=np.array([5, 2]))
    append(tmp_path / "t.jsonl", 5, "".join(_lines(step, rounds) for step in range(100)).encode())
    assert (recorded(load_recording(tmp_path / "t.jsonl")).copy_chances[1] > 0).sum() == 2


def test_a_request_whose_output_is_thrown_away_has_had_no_round():
    outcome = sure_rounds().as_taken({0: 0})
    assert (outcome.ids, outcome.delivered, outcome.overruns) == (["b"], 16, 1)
    assert (outcome.lookups[COPY].matched.tolist(), len(outcome.drafter_rounds())) == ([16], 1)


@pytest.mark.usefixtures("any_seed")
def test_copy_belongs_to_auto():
    assert [Options.parse(given).copies for given in ({}, {"copy": "False"}, {"policy": "fixed"})] == [1, 0, 0]
    assert not Options.parse({"policy": "cap-accept", "copy": False}).copies
    with pytest.raises(InputError, match="'copy' needs policy 'auto'"):
        Options.parse({"policy": "fixed", "copy": True})


def test_a_large_batch_reaches_past_the_block_for_its_good_rounds():
    """Each request's copy is sure in two rounds of five, so its mean survival is under the price of a slot."""
    rounds = np.repeat([0.99, 0.99, 0.01, 0.01, 0.01], 15).reshape(5, 15)
    forecast = Forecast.of(np.tile(as_blocks(rounds).mean(axis=0), (64, 1)), 5, ragged=True, slots=15)
    assert forecast.past_the_block > forecast.slot_price(64 * 4) > rounds.mean()


class OneRun(SimulatedServer):
    """Each request copies well for a while in the middle of its answer, and has nothing else to draft."""

    ROUNDS, RUN = 80, range(20, 35)

    def __init__(self):
        workload = text(1.01, np.resize([0, 16], 50_000), odds=3)
        cost = dataclasses.replace(COST, verify=Curve((0, 1), (0, 0.008)))
        super().__init__(Scene(cost=cost, workload=workload, concurrency=1, context=512), Options())

    def batch(self, requests):
        request, age = divmod(self._steps, self.ROUNDS)
        return [request], np.array([2 * self._steps + (age in self.RUN)]), [512]


@pytest.mark.parametrize("heard", [True, False], ids=["as it is", "negative control"])
@pytest.mark.usefixtures("any_seed")
def test_long_copies_begin_and_end_soon_after_their_run_does(heard, monkeypatch):
    if not heard:
        monkeypatch.setattr(Runs, "hear", lambda *_: None)
    server = OneRun()
    server.run(10 * server.ROUNDS)
    verified = np.reshape([server.step().verified for _ in range(20 * server.ROUNDS)], (20, -1))
    in_run = verified[:, server.RUN.start + 5 : server.RUN.stop]
    assert (np.median(in_run, axis=0).min() > 10) == (in_run.mean(axis=0).min() > 10) == heard
    assert verified[:, server.RUN.stop + 5 :].mean() < 1
