"""What `dspark doctor --serve` forces, and what it concludes. Each engine's tests run it whole."""

from dataclasses import replace

import pytest

from dspark_plugin.cli import main
from dspark_plugin.commands.doctor._drills import PAST_THE_GRAPHS, Drilled, judge
from dspark_plugin.commands.doctor._serving import _without_speculation
from dspark_plugin.runtime.serving._drill import DRILLS, DrilledController, choose_drill, drills_chosen_in
from dspark_plugin.scheduler import Abilities, Drafting
from dspark_plugin.scheduler._options import Options
from dspark_plugin.scheduler._step import StepShape
from dspark_plugin.scheduler.confidence._calibration import Calibration


def drilled(name, **changes):
    counts = {"answers": 18, "steps": 40, "replayed_steps": 40, "rounds": 200, "plain_rounds": 0, "nan_rounds": 0}
    counts |= {"proposed_tokens": 1000, "verified_tokens": 1000, "accepted_tokens": 400, "controller_errors": 0}
    return Drilled(name=name, **counts | changes)


SOUND = [
    drilled("plain steps", plain_rounds=200, proposed_tokens=0, verified_tokens=0, accepted_tokens=0),
    drilled("trimmed blocks", verified_tokens=500, near_ties=1),
    drilled("whole blocks"),
    drilled("all three in turn"),
    drilled(PAST_THE_GRAPHS, replayed_steps=10),
]


@pytest.mark.parametrize(
    ("place", "change", "found"),
    [
        (0, {}, None),
        (3, {"wrong_answers": 1}, ("fault", "1 of 18 answers")),
        (1, {"controller_errors": 2}, ("fault", "2 errors")),
        (4, {"nan_rounds": 3}, ("fault", "NaN")),
        (2, {"accepted_tokens": 100}, ("fault", "0.50 drafts in a graph and 2.00 past")),
        (2, {"verified_tokens": 0}, ("warning", "speculation was not tested")),
        (0, {"plain_rounds": 0}, ("warning", "no plain steps")),
        (1, {"verified_tokens": 1000}, ("warning", "no trimmed blocks")),
        (2, {"replayed_steps": 0}, ("warning", "graphs were not tested")),
        (0, {"replayed_steps": 3}, ("warning", "only 3 of 40")),
        (4, {"replayed_steps": 40}, ("warning", "none past the largest")),
    ],
)
def test_each_thing_that_went_wrong_or_was_not_tested_is_one_finding(place, change, found):
    drills = [replace(drill, **change) if at == place else drill for at, drill in enumerate(SOUND)]
    findings = list(judge(drills, schedules=True))
    assert [finding.severity for finding in findings] == ([found[0]] if found else [])
    assert all(found[1] in finding.cause for finding in findings)


def test_a_drafter_that_is_hardly_ever_right_is_a_fault():
    (finding,) = judge([replace(drill, accepted_tokens=2) for drill in SOUND], schedules=True)
    assert (finding.severity, finding.cause[-4:], "dspark train" in finding.fix) == ("fault", "1.01", True)


def test_a_server_follows_the_drill_as_it_changes(tmp_path):
    choose_drill(drill_file := tmp_path / "drill", "whole blocks")
    abilities = Abilities(
        block_size=7, ragged=False, lengths=(0, 1, 3, 7, 15), drafting=Drafting.AT_START, copy_size=15
    )
    given = {"options": Options(), "calibration": Calibration.identity(7), "abilities": abilities}
    controller = DrilledController(drills_chosen_in(drill_file), **given)
    taken = []
    for name in DRILLS:
        choose_drill(drill_file, name)
        plans = [controller.plan(replace(StepShape.decoding("ab", 7, 9), max_lookup_slots=15)) for _ in range(4)]
        taken.append([plan.length if plan.draft or plan.lookup_slots else None for plan in plans])
    assert taken == [[None] * 4, [3] * 4, [7] * 4, [None, 7, 3, 7], [15, 7, 3, None], [15, 15, None, 3]]


def test_the_plain_server_gets_every_flag_but_those_of_speculation():
    flags = ["--tp", "2", "--speculative-dspark-policy", "fixed", "--speculative_config={}", "--lora-paths", "a", "b"]
    assert _without_speculation(flags) == ["--tp", "2", "--lora-paths", "a", "b"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--serve", "--target=t"], "Give --target and --drafter"),
        (["--serve", "--static", "--target=t", "--drafter=d"], "leave out --static"),
        (["--target=t", "--", "--enable-lora"], "Add --serve"),
    ],
)
def test_flags_that_do_not_go_together(arguments, message, capsys):
    assert main(["doctor", *arguments]) == 2
    assert message in capsys.readouterr().err
