import dataclasses
import pickle

import numpy as np
import pytest

from dspark_plugin.commands.plan import synthetic
from dspark_plugin.scheduler import Abilities, Drafting, Outcome, Plan, StepShape, survival, untimed_sample
from dspark_plugin.scheduler._controller import Controller
from dspark_plugin.scheduler._options import Options
from dspark_plugin.scheduler.confidence._calibration import Calibration
from dspark_plugin.scheduler.cost._model import CostModel, Curve
from tests.yields import Unlabelled

BLOCK = 5
LINEAR = CostModel(fixed_seconds=1.0, verify=Curve((0, 1), (0.0, 0.05)))


def controller(cost=LINEAR, *, ragged=True, calibration=None, **options):
    calibration = calibration or Calibration.identity(BLOCK)
    return Controller(
        options=Options.parse(options),
        calibration=calibration,
        cost=cost,
        abilities=Abilities(block_size=BLOCK, ragged=ragged),
    )


def shape(requests, **more):
    return StepShape(requests=requests, ids=range(requests), blocks=requests, max_drafts=requests * BLOCK, **more)


def outcome(confidences):
    confidences = np.asarray(confidences, dtype=float)
    full = np.full(len(confidences), BLOCK)
    return Outcome(
        ids=range(len(full)),
        proposed=full,
        verify_lens=full,
        accepted=full * 0,
        confidence_logits=np.log(confidences / (1 - confidences)),
    )


def taught(confidence, requests=1, **kwargs):
    learner = controller(**kwargs)
    learner.observe(outcome(np.full((requests, BLOCK), confidence)))
    return learner


def test_before_any_round_it_verifies_everything():
    assert controller().plan(shape(4)).budget == 20


def test_easy_text_gets_more_budget_than_hard_text():
    assert (
        taught(0.9).plan(shape(1)).budget > taught(0.3).plan(shape(1)).budget > taught(0.01).plan(shape(1)).budget == 0
    )


def test_the_verified_share_falls_with_load():
    shares = [taught(0.6, requests).plan(shape(requests)).budget / requests for requests in (1, 8, 64)]
    assert shares[0] > shares[1] > shares[2]


def test_where_cost_is_flat_whole_blocks_are_verified():
    assert taught(0.1, 8, cost=CostModel(fixed_seconds=1.0)).plan(shape(8)).budget == 8 * BLOCK


def test_a_long_context_makes_drafts_cheaper():
    learner = taught(0.5, 16, cost=dataclasses.replace(LINEAR, kv_seconds_per_token=1e-4))
    assert learner.plan(shape(16, context_tokens=200_000)).budget > learner.plan(shape(16)).budget


def test_a_prefill_does_not_make_drafts_look_cheap():
    learner = taught(0.5, 16)
    assert learner.plan(shape(16, prefill_tokens=2000)).budget == learner.plan(shape(16)).budget < 16 * BLOCK


@pytest.mark.parametrize("ragged", [True, False])
def test_nor_does_a_curve_that_flattens_past_the_sizes_that_are_timed(ragged):
    cost = CostModel(fixed_seconds=1.0, verify=Curve((0, 100, 101), (0.0, 5.0, 5.001)))
    learner = taught(0.5, 16, cost=cost, ragged=ragged)
    assert learner.plan(shape(16, prefill_tokens=200)).budget == learner.plan(shape(16)).budget < 16 * BLOCK


def test_drafts_fill_the_padding_of_a_step_that_prefills():
    learner = taught(0.5, 16, cost=dataclasses.replace(LINEAR, buckets=(*range(8, 97, 8), 256, 512)))
    assert learner.plan(shape(16)).budget < learner.plan(shape(16, prefill_tokens=180)).budget == 256 - 180 - 16


def test_the_search_crosses_a_step_in_the_cost_curve():
    cost = CostModel(fixed_seconds=1.0, verify=Curve((1, 2, 6), (0.0, 1.0, 1.0)))
    assert taught(0.9, cost=cost).plan(shape(1)).budget == BLOCK


@pytest.mark.parametrize("confidence", [0.2, 0.5, 0.8])
def test_a_graph_bucket_is_filled(confidence):
    cost = dataclasses.replace(LINEAR, buckets=(8, 16, 24, 32, 40, 48))
    assert 7 + taught(confidence, 7, cost=cost).plan(shape(7)).budget in (8, 16, 24, 32, 40, 42)


def test_it_follows_a_change_of_text():
    learner, hard = controller(), taught(0.2).plan(shape(1)).budget
    for confidence, rounds in ((0.95, 200), (0.2, 300)):
        for _ in range(rounds):
            learner.observe(outcome(np.full((1, BLOCK), confidence)))
    assert learner.plan(shape(1)).budget == hard


def test_a_mixed_batch_gains_from_being_ragged():
    mixed = outcome([[0.99] * BLOCK] * 8 + [[0.01] * BLOCK] * 8)
    ragged = controller()
    for _ in range(50):
        ragged.observe(mixed)
    assert ragged.plan(shape(16)).budget == pytest.approx(8 * BLOCK, abs=2)


@pytest.mark.parametrize("ragged", [True, False])
def test_a_request_is_judged_by_its_own_rounds_and_a_new_one_by_the_traffics(ragged):
    learner = controller(ragged=ragged)
    for _ in range(100):
        learner.observe(outcome([[0.95] * BLOCK, [0.05] * BLOCK]))
    easy, hard, new = (learner.plan(StepShape.decoding([request], BLOCK, 0)).budget for request in (0, 1, "new"))
    assert easy >= new > hard


def test_a_forecast_changes_nothing():
    yields = Unlabelled(BLOCK)
    yields.learn("ab", [9, 9], np.full((2, BLOCK), 0.5))
    before = pickle.dumps(yields)
    yields.forecast("abc", [9, 9, 900])
    assert pickle.dumps(yields) == before


@pytest.mark.parametrize("requests", [1, 2, 4, 16, 64])
def test_the_forecast_is_what_ranking_a_batch_of_that_size_gains(requests):
    blocks, contexts = synthetic(2.5).chances, [0] * requests
    steps = blocks[: len(blocks) // requests * requests].reshape(-1, requests, 7)
    true = np.sort(survival(steps).reshape(len(steps), -1))[:, ::-1].mean(axis=0).cumsum()
    yields, forecasts = Unlabelled(7), []
    for step in steps[:700]:
        yields.learn(range(requests), contexts, step)
        forecasts.append(yields.forecast(range(requests), contexts).gains[1:])
    assert requests + np.mean(forecasts[100:], axis=0) == pytest.approx(requests + true, rel=0.04)


@pytest.mark.parametrize("seed", range(3))
def test_a_lone_requests_luck_does_not_move_its_forecast(seed):
    rng, yields, own, forecasts = np.random.default_rng(seed), Unlabelled(BLOCK), [], []
    for _ in range(1500):
        yields.learn("a", [9], rng.random((1, BLOCK)))
        own.append(yields.mean_of("a", 9)[0])
        forecasts.append(yields.forecast("a", [9]).gains[1])
    assert np.std(forecasts[500:]) < 0.75 * np.std(own[500:])


def test_requests_that_have_ended_are_forgotten():
    yields, sizes = Unlabelled(BLOCK), []
    for step in range(6000):
        yields.learn(["lasting", step, -1 - step], [0] * 3, np.array([[0.9] * BLOCK, [0.1] * BLOCK, [0.1] * BLOCK]))
        sizes.append(len(yields._means))
    assert max(sizes[3000:]) <= 1.1 * max(sizes[:3000]) < 2000
    assert yields.forecast(["lasting"], [0]).gains[1] == pytest.approx(0.9)


def test_calibration_moves_the_budget():
    doubting = Calibration(scale=(1.0,) * BLOCK, bias=(-3.0,) * BLOCK)
    assert taught(0.7, calibration=doubting).plan(shape(1)).budget < taught(0.7).plan(shape(1)).budget


def test_plain_rounds_teach_nothing():
    learner = taught(0.9)
    before = learner.plan(shape(1))
    learner.observe(dataclasses.replace(outcome(np.full((50, BLOCK), 0.01)), proposed=np.zeros(50, int)))
    assert learner.plan(shape(1)) == before


def test_fixed_takes_its_share():
    assert controller(None, budget_fraction=0.4).plan(shape(3)) == Plan(budget=6)
    assert controller(None, budget_fraction=0.4, ragged=False).plan(shape(3)) == Plan(budget=6, length=2)
    assert controller(None, policy="fixed").plan(shape(3)) == Plan(budget=15)


def test_cap_accept_caps_at_the_budget_of_auto():
    auto = taught(0.5, 8).plan(shape(8))
    assert taught(0.5, 8, policy="cap-accept").plan(shape(8)) == dataclasses.replace(auto, cap_only=True)


@pytest.mark.parametrize("seed", range(30))
def test_any_traffic_gives_a_plan_that_fits(seed):
    rng = np.random.default_rng(seed)
    verify = Curve((0, 10, 100), tuple(np.cumsum(rng.random(3))))
    ragged, policy = bool(seed % 2), ["auto", "cap-accept", "fixed"][seed % 3]
    learner = controller(CostModel(fixed_seconds=0.1, verify=verify), ragged=ragged, policy=policy)
    for _ in range(20):
        blocks = int(rng.integers(0, 40))
        step = StepShape(
            requests=blocks + 2,
            ids=range(blocks + 1),
            blocks=blocks,
            max_drafts=int(rng.integers(0, blocks * BLOCK + 1)),
            prefill_tokens=int(rng.choice([0, 500])),
        )
        plan = learner.plan(step)
        assert 0 <= plan.budget <= step.max_drafts
        assert plan.length is None if ragged else plan.budget == min(plan.length * blocks, step.max_drafts)
        logits = rng.choice([-np.inf, -3, 0, 2, 1e30, np.inf, np.nan], size=(blocks, BLOCK))
        learner.observe(dataclasses.replace(outcome(np.full((blocks, BLOCK), 0.5)), confidence_logits=logits))


@pytest.mark.parametrize("seed", range(3))
def test_rounds_that_are_learned_together_give_the_means_that_they_give_one_by_one(seed):
    rng, ids = np.random.default_rng(seed), [*"abc"]
    apart, together = Unlabelled(BLOCK), Unlabelled(BLOCK)
    for _ in range(20):
        steps = rng.random((6, 3, BLOCK)) * [[0.3], [0.6], [1]]
        for step in steps:
            apart.learn(ids, [9] * 3, step)
        together.step += len(steps) - 1
        together.learn(ids * 6, [9] * 18, steps.reshape(18, BLOCK))
    for request in ("a", "b", "c", "new"):
        assert together.mean_of(request, 9) == pytest.approx(apart.mean_of(request, 9), abs=0.02)
        assert together.rounds([request], [9]) == pytest.approx(apart.rounds([request], [9]), rel=0.06)


@pytest.mark.parametrize("prompts", [True, False])
def test_drafts_are_made_for_the_padding_that_prompts_leave(prompts):
    """Alone, 64 requests fill a graph, and the next costs more than their drafts would gain."""
    cost = CostModel(
        fixed_seconds=0.1, verify=Curve((0, 1), (0, 0.05)), draft=Curve((0,), (0.1,)), buckets=(64, 128, 512)
    )
    abilities = Abilities(block_size=BLOCK, ragged=True, drafting=Drafting.AT_END)
    learner = Controller(options=Options(), calibration=Calibration.identity(BLOCK), cost=cost, abilities=abilities)
    steady = shape(64, context_tokens=6400)
    step = dataclasses.replace(steady, requests=65, prefill_tokens=9) if prompts else steady
    for _ in range(100):
        learner.observe(dataclasses.replace(outcome(np.full((64, BLOCK), 0.4)), accepted=np.arange(64) % 5 // 3))
        plan = learner.plan(step)
    assert (learner.drafts, plan.budget) == ((True, 128 - 64 - 9) if prompts else (False, 0))
    assert learner.plan(steady).budget == 0, "a step that has no padding gets no drafts for it"


@pytest.mark.parametrize("budget", [0, 1])
def test_a_step_with_no_drafts_is_timed_as_plain_beside_a_short_prompt(budget):
    step = dataclasses.replace(shape(64), requests=65, prefill_tokens=9)
    assert untimed_sample(step, Plan(budget=budget, draft=False), blocks=0).is_plain == (budget == 0)
