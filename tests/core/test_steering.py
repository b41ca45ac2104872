"""Changing a running controller's options, and saying what it does."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from dspark_plugin.cli import main
from dspark_plugin.commands.steering._status import report, status_text
from dspark_plugin.runtime.planning import Planner, declines_drafts
from dspark_plugin.runtime.serving import Steering, wanted_widths
from dspark_plugin.scheduler import Abilities, Controller, Drafting, Options, Outcome, Plan, Proposals, StepShape
from dspark_plugin.scheduler.confidence import COPY, Calibration
from dspark_plugin.scheduler.cost import CostModel, Curve, Graphs, LiveCost

SHAPE = StepShape.decoding(range(4), 7, 400)


def steerable(drafting=Drafting.AT_START, ragged=True, lengths=(), **options):
    controller = Controller(
        options=Options.parse({"control": True, **options}),
        calibration=Calibration.identity(7),
        cost=LiveCost(None, block_size=7, graphs=Graphs()),
        abilities=Abilities(block_size=7, ragged=ragged, lengths=tuple(lengths), drafting=drafting),
    )
    return controller, Steering(Planner(controller.abilities, controller), can_cap=True)


def test_a_rollback_keeps_the_options_of_auto_for_its_return():
    controller, steer = steerable(min_user_tokens_per_s=1e9, max_p99_step_ms=5)
    assert controller.plan(SHAPE).max_requests == 1
    steer({"policy": "plain"}, True)
    plan = controller.plan(SHAPE)
    assert (plan.draft, plan.budget, plan.max_requests) == (False, 0, None)
    assert steer({"policy": "auto", "max_p99_step_ms": None}, True)["options"]["max_p99_step_ms"] is None
    assert controller.plan(SHAPE).max_requests == 1


@pytest.mark.parametrize(
    ("changes", "apply"),
    [({"policy": "plain"}, False), ({"policy": "fixed", "budget_fraction": 2}, True), ({"copy": True}, True)],
    ids=["only checked", "bad", "cannot copy"],
)
def test_nothing_changes(changes, apply):
    controller, steer = steerable()
    before = controller.options
    assert ("error" in steer(changes, apply)) == apply
    assert controller.options is before


def test_ranks_that_step_together_keep_their_draft_pass_and_verify_none_of_it():
    controller, steer = steerable(Drafting.ALWAYS)
    steer({"policy": "plain"}, True)
    assert (controller.plan(SHAPE).draft, controller.plan(SHAPE).budget) == (True, 0)
    assert "error" in steer({"policy": "auto", "max_p99_step_ms": 9}, True)


def test_with_one_length_every_policy_has_graphs():
    widths = wanted_widths(Options(policy="plain", control=True), 7)
    assert widths == wanted_widths(Options(), 7) == [1, 4, 2]
    controller, steer = steerable(ragged=False, lengths=[0, 1, 3, 7])
    for fraction, length in ((0.01, 1), (0.6, 3), (0.9, 7)):
        steer({"budget_fraction": fraction}, True)
        assert controller.plan(SHAPE).length == length


CHANGES = [
    *({"policy": policy} for policy in ("auto", "cap-accept", "plain")),
    {"budget_fraction": 0.4},
    {"policy": "auto", "copy": False},
    {"policy": "auto", "copy": True},
    {"policy": "auto", "min_user_tokens_per_s": 20, "max_p99_step_ms": 50},
]
IN_FLIGHT = {
    "plain": Plan(budget=0, draft=False),
    "noted copies": Plan(budget=0, draft=False, lookups=(COPY,)),
    "drafts": Plan(budget=0),
    "some rest": Plan(budget=0, resting=frozenset([1])),
    "short copies": Plan(budget=0, lookups=(COPY,), lookup_slots=7),
    "long copies": Plan(budget=0, lookups=(COPY,), lookup_slots=15, resting=frozenset([1])),
    "long copies alone": Plan(budget=0, draft=False, lookups=(COPY,), lookup_slots=15),
}


def holding(blocks, requests):
    """The step whose requests hold the blocks of this plan, and which of them the drafter ran for."""
    shape = replace(StepShape.decoding(range(requests), 7, 400), max_lookup_slots=15)
    blocks = replace(blocks, resting=blocks.resting.intersection(shape.ids))
    drafted = np.array([blocks.draft and request not in blocks.resting for request in shape.ids])
    return shape.with_blocks_of(blocks) if blocks.draft or blocks.lookup_slots else shape.without_blocks(
        requests
    ), drafted


def verified(blocks, requests, rng):
    drafted, every = holding(blocks, requests)[1], np.ones(requests, bool)
    offered = np.full(requests, blocks.lookup_slots) if blocks.lookup_slots else 7 * drafted
    logits = rng.normal(1, 1, (requests, 7)) if blocks.draft else None
    accepted = rng.integers(offered + 1)
    outcome = Outcome(
        ids=range(requests), proposed=offered, verify_lens=offered, accepted=accepted, confidence_logits=logits
    )
    chosen = (~drafted | (accepted > 7)) & (blocks.lookup_slots > 0)
    copies = Proposals(
        searched=every, matched=16 * every, lengths=15 * every, chosen=chosen, first_was_right=accepted > 0
    )
    return outcome.with_lookups({COPY: copies}, 7 * drafted, accepted > 0) if blocks.lookups else outcome


@pytest.mark.parametrize("ragged", [True, False], ids=["ragged", "one length"])
@pytest.mark.parametrize("drafting", list(Drafting))
def test_every_change_of_option_meets_every_kind_of_step_in_flight(drafting, ragged):
    rng = np.random.default_rng(0)
    cost = CostModel(fixed_seconds=0.05, verify=Curve((0, 1), (0, 0.001)), draft=Curve((1, 2), (0.01, 0.011)))
    controller = Controller(
        options=Options(control=True),
        calibration=Calibration.identity(7),
        cost=LiveCost(cost, block_size=7, graphs=Graphs()),
        abilities=Abilities(
            block_size=7,
            ragged=ragged,
            lengths=() if ragged else (0, 1, 3, 7, 15),
            drafting=drafting,
            may_rest=True,
            copy_size=15,
        ),
    )
    steer = Steering(Planner(controller.abilities, controller), can_cap=True)
    for (before, change), kind in itertools.product(itertools.permutations(CHANGES, 2), IN_FLIGHT):
        blocks, requests = IN_FLIGHT[kind], int(rng.choice([1, 2, 5]))
        for options in (before, change, {}):
            limit = {"max_p99_step_ms": None} if drafting is Drafting.ALWAYS and "max_p99_step_ms" in options else {}
            assert "error" not in steer(options | limit, True)
            shape = holding(IN_FLIGHT["drafts"] if drafting is Drafting.AT_START else blocks, requests)[0]
            plan = controller.plan(shape)
            assert 0 <= plan.budget <= max(shape.max_drafts, plan.lookup_slots * shape.blocks), (before, change, kind)
            controller.sources.shifts(shape.ids, shape.each_context)
            controller.observe(verified(blocks, requests, rng))
            assert controller.options.copies or not (plan.lookups or plan.lookup_slots)
            blocks = plan if options is change else blocks


def test_a_controller_that_fails_to_take_a_change_says_so_and_fails_no_server(monkeypatch):
    _, steer = steerable()
    monkeypatch.setattr(Controller, "steer", lambda *args: 1 / 0)
    assert "failed" in steer({"policy": "plain"}, True)["error"]


def test_a_trace_may_return_to_the_launchs_own_file_and_to_no_other(tmp_path):
    _, steer = steerable(trace=tmp_path / "own.jsonl")
    assert steer({"trace": None}, True)["gauges"]["dspark_option:trace"] == 0
    assert "error" in steer({"trace": str(tmp_path / "other.jsonl")}, True)
    assert steer({"trace": str(tmp_path / "own.jsonl")}, True)["gauges"]["dspark_option:trace"] == 1
    assert [path.name for path in tmp_path.iterdir()] == ["own.jsonl"]


def test_the_ways_to_opt_out():
    assert all(declines_drafts({"dspark": value}) for value in (False, 0, 0.0, "False"))
    assert not any(map(declines_drafts, (None, {}, {"dspark": True}, {"other": False})))


@pytest.mark.parametrize(
    ("policy", "plain", "alarm", "words"),
    [
        ("auto", 0, 0, "drafts save more time than they cost"),
        ("auto", 50, 0, "drafts for some requests"),
        ("auto", 98, 0, "would cost more time than they save"),
        ("auto", 98, 1, "stopped the drafter because of an alarm"),
        ("plain", 100, 0, "because its policy is plain"),
        ("", 0, 0, "whole blocks"),
    ],
)
def test_status_says_why(policy, plain, alarm, words):
    def sample(name, value, **labels):
        return SimpleNamespace(name=f"dspark_{name}", value=value, labels=labels)

    now = [sample("info", 0, policy="fixed"), sample("info", 1, policy=policy), sample("fallback", alarm)]
    now += [sample("alarm", alarm, cause="nan"), sample("rounds_total", 1100), sample("plain_rounds_total", plain)]
    text = status_text([report([sample("rounds_total", 1000)], now)])
    assert words in text
    assert f"{100 - plain}% of 100 rounds" in text
    assert ("ALARM (nan)" in text) == bool(alarm)


@pytest.mark.parametrize(
    ("estimate", "open_sign", "slower"),
    [(1.3, False, False), (1.04, True, False), (0.97, True, False), (0.9, False, True)],
)
def test_status_says_when_the_estimate_leaves_the_sign_open(estimate, open_sign, slower):
    values = {"info": 1, "estimated_speedup": estimate, "estimated_speedup_error": 0.06}
    now = [SimpleNamespace(name=f"dspark_{name}", value=values[name], labels={"policy": "auto"}) for name in values]
    for gauge in now[1:]:
        gauge.labels = {}
    text = " ".join(status_text([report(now, now)]).split())
    assert f"{estimate:.2f} times as fast as with no drafts, give or take 0.06." in text
    assert ("cannot tell whether drafts gain or lose" in text, "SLOWER" in text) == (open_sign, slower)


@pytest.mark.parametrize(("errors_before", "exit_status"), [(3, 0), (2, 1)])
def test_status_fails_for_an_error_only_while_it_recurs(errors_before, exit_status, monkeypatch, capsys):
    def reading(errors):
        values = {"info": 1, "controller_errors_total": errors}
        return [SimpleNamespace(name=f"dspark_{name}", value=values[name], labels={}) for name in values]

    monkeypatch.setattr(
        "dspark_plugin.commands.steering.status", lambda _: [report(reading(errors_before), reading(3))]
    )
    assert main(["status", "--url", "unused"]) == exit_status
    assert "the plugin has met 3" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("plain", "accepted", "advice"), [(98, 10, "dspark train --init"), (98, 80, "Add a replica"), (0, 10, None)]
)
def test_status_says_what_to_try_where_drafts_do_not_pay(plain, accepted, advice):
    counts = {"rounds": 100, "plain_rounds": plain, "position_reached": 100, "position_accepted": accepted}
    now = [
        SimpleNamespace(name=f"dspark_{name}_total", value=counts[name], labels={"position": "1"}) for name in counts
    ]
    now.append(SimpleNamespace(name="dspark_info", value=1, labels={"policy": "auto"}))
    text = " ".join(status_text([report([], now)]).split())
    assert advice in text if advice else "TO TRY" not in text
