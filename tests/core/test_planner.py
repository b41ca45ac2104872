"""The planner, between a made-up engine and the real controller."""

import dataclasses
import pickle

import numpy as np
import pytest

from dspark_plugin.runtime.monitoring import Monitor
from dspark_plugin.runtime.planning import DRAFTED, Batch, Planner, Request, StepLimits, StepPlan
from dspark_plugin.scheduler import Abilities, Controller, Drafting, Options, Plan, Sources
from dspark_plugin.scheduler.confidence import Calibration, Kind
from dspark_plugin.scheduler.cost import CostModel, Curve, Graphs, LiveCost
from tests import copying
from tests.planning import batch_of, verified

BLOCK = 7
COST = CostModel(fixed_seconds=0.05, verify=Curve((0, 1), (0, 0.001)), draft=Curve((1, 2), (0.01, 0.014)))
RAGGED = Abilities(block_size=BLOCK, ragged=True, drafting=Drafting.AT_START, may_rest=True, copy_size=15)


def planner_of(abilities=RAGGED, **options):
    controller = Controller(
        options=Options.parse(options),
        calibration=Calibration.identity(BLOCK),
        cost=LiveCost(COST, block_size=BLOCK, graphs=Graphs()),
        abilities=abilities,
    )
    return Planner(abilities, controller, Monitor(controller, abilities.max_draft_length))


def fails(*_):
    raise ZeroDivisionError


def is_whole(step):
    return step.plan == Plan(budget=BLOCK * len(step.ids)) and set(step.slots) == {BLOCK}


@pytest.mark.parametrize(
    "plan",
    [fails, lambda *_: Plan(budget=-1), lambda *_: Plan(budget=2 * BLOCK + 1)],
    ids=["raises", "below nothing", "beyond the drafts"],
)
def test_with_no_sound_plan_whole_blocks_are_verified_and_errors_are_counted_and_logged_once(plan, monkeypatch, caplog):
    planner, rng, counted = planner_of(), np.random.default_rng(0), 0
    monkeypatch.setattr(Controller, "plan", plan)
    for _ in range(3):
        step = planner.plan(batch_of("ab"))
        assert is_whole(step)
        counted += planner.observe(step, verified(step, RAGGED, rng))[1]["dspark_controller_errors_total"]
    assert planner.errors == counted == 3
    assert len(caplog.records) == 1


@pytest.mark.parametrize("told", [{"failed": True}, {"notes": None}, {}], ids=["device", "no notes", "controller"])
def test_after_a_missed_outcome_whole_blocks_are_verified_until_the_next_arrives(told, monkeypatch):
    planner, rng, batch = planner_of(budget_fraction=0.5), np.random.default_rng(0), batch_of("ab")
    step = planner.plan(batch)
    assert not is_whole(step)
    with monkeypatch.context() as patch:
        if not told:
            patch.setattr(Controller, "observe", fails)
        planner.observe(step, verified(step, RAGGED, rng, **told))
    step = planner.plan(batch)
    assert is_whole(step)
    planner.observe(step, verified(step, RAGGED, rng))
    assert not is_whole(planner.plan(batch))
    assert planner.errors == 1


def test_a_failure_in_the_shifts_or_in_a_watcher_is_counted_and_the_plans_go_on(monkeypatch):
    planner = planner_of(budget_fraction=0.5)
    planner.watchers["broken"] = fails
    monkeypatch.setattr(Sources, "shifts", fails)
    step = planner.plan(batch_of("ab"))
    assert np.isfinite(step.request_inputs).all()
    planner.observe(step, verified(step, RAGGED, np.random.default_rng(0)))
    assert planner.errors == 2
    assert planner.plan(batch_of("ab")).plan.budget == BLOCK


def test_with_no_controller_every_step_is_whole_and_is_counted():
    abilities = Abilities(block_size=BLOCK, ragged=False)
    planner = Planner(abilities, None, Monitor(None, BLOCK))
    step = planner.plan(batch_of("ab"))
    assert is_whole(step)
    _, report = planner.observe(step, verified(step, abilities, np.random.default_rng(0), last_tokens={0: 1}))
    assert (report["dspark_rounds_total"], report["dspark_verified_tokens_total"]) == (2, 2 * BLOCK)


def test_steady_steps_reuse_the_devices_inputs():
    planner, rng, batch, inputs = planner_of(copy=False), np.random.default_rng(0), batch_of("ab"), []
    for _ in range(300):
        step = planner.plan(batch)
        planner.observe(step, verified(step, RAGGED, rng))
        inputs.append(step.request_inputs)
    assert len({id(each) for each in inputs[200:]}) < 30


@pytest.mark.parametrize("users", ["a", "abcdefgh"])
def test_a_trial_runs_at_the_size_that_it_is_to_time(users, monkeypatch):
    """If the planner raised it to fill a wide graph, the same trial would be chosen for ever."""
    abilities = dataclasses.replace(RAGGED, wide_buckets=(16, 48, 112, 144))
    planner, rng, batch = planner_of(abilities), np.random.default_rng(0), batch_of(users)
    trial, chosen, budgets = Controller._trial, [], []
    monkeypatch.setattr(Controller, "_trial", lambda *given: chosen.append(made := trial(*given)) or made)
    for _ in range(300):
        chosen.clear()
        step = planner.plan(batch, StepLimits(max_lookup_slots=15))
        budgets += [(choice.budget, step.plan.budget) for choice in chosen if choice and choice.budget]
        timed = [dataclasses.replace(step.sample, seconds=0.05 + 0.001 * step.sample.tokens)]
        planner.observe(step, verified(step, abilities, rng, timed=timed))
    assert len(budgets) > 5
    assert [(wanted, taken) for wanted, taken in budgets if wanted != taken] == []


def traffic(seed, monkeypatch):
    """Steps of a random launch, whose requests come, prefill and go, under limits that change in every step."""
    rng = np.random.default_rng(seed)
    ragged, drafting = bool(seed % 2), list(Drafting)[seed % 3]
    abilities = dataclasses.replace(
        RAGGED,
        ragged=ragged,
        drafting=drafting,
        lengths=() if ragged or rng.random() < 0.5 else (0, 1, 3, 7, 15),
        wide_buckets=(16, 32, 64) * ragged,
    )
    if seed % 12 >= 6 and drafting is not Drafting.ALWAYS:  # left alone, a short run takes few kinds of step
        monkeypatch.setattr(Controller, "plan", copying.every_kind())
    planner, held, holds_blocks = planner_of(abilities), {}, drafting is Drafting.AT_END
    for number in range(150):
        held = {request: slots for request, slots in held.items() if rng.random() > 0.03}
        new = [Request(number, int(rng.integers(len(Kind))), rng.random() < 0.1)] * (not held or rng.random() < 0.15)
        held |= dict.fromkeys(new, 0)
        batch = Batch(tuple(held), rng.integers(1, 5000, len(held)).tolist())
        if holds_blocks:
            new_tokens = tuple(int(rng.choice([2, 300])) if request in new else 1 for request in held)
            batch = batch._replace(new_tokens=new_tokens, held_slots=tuple(held.values()))
        limits = StepLimits(
            max_drafts=int(rng.integers(40)) if holds_blocks and rng.random() < 0.2 else None,
            max_lookup_slots=int(rng.choice([0, 15, 15, 99])),
            may_exclude_requests=holds_blocks or rng.random() < 0.8,
            may_pad=holds_blocks or not ragged or rng.random() < 0.8,
        )
        step = planner.plan(batch, limits)
        yield abilities, batch, limits, step
        held = dict.fromkeys(held, max(step.plan.lookup_slots, BLOCK * step.plan.draft))
        timed = [dataclasses.replace(step.sample, seconds=0.05 + 0.001 * step.sample.tokens)]
        planner.observe(step, verified(step, abilities, rng, timed=timed))
    assert planner.errors == 0


@pytest.mark.parametrize("seed", range(36))
def test_any_traffic_gives_plans_within_the_engines_limits(seed, monkeypatch):
    for abilities, batch, limits, step in traffic(seed, monkeypatch):
        plan, slots = step.plan, np.array(step.slots)
        declines = np.array([request.declines_drafts for request in batch.requests])
        assert not slots[declines].any()
        assert plan.lookup_slots <= max(min(limits.max_lookup_slots, abilities.copy_size), BLOCK)
        assert plan.resting <= set(step.ids)
        assert plan.draft or abilities.may_skip_drafter
        assert not plan.resting or abilities.ragged
        assert 0 <= plan.budget <= (np.inf if limits.max_drafts is None else limits.max_drafts)
        if batch.held_slots is not None:
            assert (slots <= batch.held_slots).all()
            assert plan.budget <= slots.sum()
        if not abilities.ragged:
            assert slots.max() <= plan.length
        if not limits.may_pad and plan.lookup_slots <= BLOCK:
            assert (plan.budget, plan.resting) == (BLOCK * len(slots), set())
        elif declines.any() and not limits.may_exclude_requests:
            assert plan.budget == plan.lookup_slots == 0


@pytest.mark.parametrize("seed", range(12))
def test_a_plan_reaches_a_worker_whole_as_a_pickle_and_as_an_array(seed, monkeypatch):
    for abilities, _, _, step in traffic(seed, monkeypatch):
        pickled, array = pickle.loads(pickle.dumps(step)), step.to_array(abilities)
        unpacked = StepPlan.from_array(array, step.ids, abilities)
        assert len(array) == StepPlan.array_size(len(step.ids), abilities)
        assert (pickled.plan, pickled.ids, pickled.sample, pickled.offer) == (step.plan, step.ids, step.sample, None)
        assert (pickled.has_notes, pickled.follows_on) == (step.has_notes, step.follows_on)
        resting = step.plan.resting if step.plan.draft else frozenset()
        price = float(np.float32(step.plan.slot_price))
        assert unpacked.plan == dataclasses.replace(step.plan, slot_price=price, resting=resting)
        for sent in (pickled, unpacked) if step.plan.draft or step.plan.lookups else ():
            assert (sent.scales_and_biases == step.scales_and_biases).all()
            assert (sent.request_inputs == step.request_inputs).all()
            assert sent.request_inputs[:, DRAFTED].sum() == (len(step.ids) - len(resting)) * step.plan.draft
