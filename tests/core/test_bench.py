"""`dspark bench`: its traffic, its order and its figures. Each engine's tests run it whole."""

import subprocess
import sys
import time
from collections import Counter
from itertools import groupby, product
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from dspark_plugin.commands import EngineCommand
from dspark_plugin.commands.bench._arms import Arm, added, fixed, plugin
from dspark_plugin.commands.bench._figures import Figures, Limits
from dspark_plugin.commands.bench._intervals import estimate
from dspark_plugin.commands.bench._pausing import PausableServer, with_paused_clock
from dspark_plugin.commands.bench._readings import refusal
from dspark_plugin.commands.bench._rehearsal import Rehearsal
from dspark_plugin.commands.bench._run import Design, Match, Results, _order
from dspark_plugin.commands.load._traffic import Cell, Question, Traffic
from dspark_plugin.commands.load._users import Answer, Turn
from dspark_plugin.scheduler.confidence._trace import Trace
from dspark_plugin.scheduler.cost._model import CostModel, Curve
from dspark_plugin.support._errors import InputError
from dspark_plugin.support.servers import EngineServer
from tests.support import CLEAN_ENV

ONE, FOUR = (Cell(context=0, temperature=0, concurrency=users) for users in (1, 4))


@pytest.fixture(scope="module")
def traffic():
    prompts = [("a", [10, 11]), ("a", [12, 13, 14]), ("a", [15]), ("b", [20, 21])]
    return Traffic(lambda ids, number: ids, prompts, 8)


def test_domains_take_turns_and_prompts_are_lengthened_in_front(traffic):
    assert [(each := traffic.question(n, 0)).domain + str(each.lap) for n in range(5)] == ["a0", "b0", "a0", "a0", "a1"]
    long = [traffic.question(n, 20).ids for n in range(4)]
    assert [len(ids) for ids in long] == [20] * 4
    assert long[1][-2:] == [20, 21]
    assert len({tuple(ids[:2]) for ids in long}) == 4, "none is in the prefix cache of another"


@pytest.mark.parametrize(("texts", "filling"), [([[10, 11], [12]], {10, 11, 12}), ([[10]], {1, 2, 10, 3})])
def test_what_lengthens_a_prompt_holds_no_unanswered_turn_unless_there_is_nothing_else(texts, filling):
    chats = Traffic(lambda ids, number: [1, 2, *ids, 3], [("", ids) for ids in texts], 8)
    assert set(chats.question(0, 30).ids[:20]) == filling


@pytest.mark.parametrize("together", [True, False])
def test_every_arm_runs_every_repeat_and_none_is_always_first(together):
    options = {"kinds": (), "lengths": (), "added": (), "relaunch": False, "engine_arguments": ()}
    arms = [Arm("a"), Arm("b"), Arm("c"), Arm("for long prompts", context=512)]
    order = _order(arms, Design(cells=[ONE, FOUR], repeats=3, requests=6, **options), together=together)
    for cell, arm in product((ONE, FOUR), arms[:3]):
        assert [repeat for group, at, repeat in order if at == cell and arm in group] == [0, 1, 2]
    assert {len(group) for group, _, _ in order} == {3 if together else 1}
    if not together:
        assert {next(group[0].name for group, _, n in order if n == repeat) for repeat in range(3)} == {"a", "b", "c"}
        assert len(list(groupby(group[0].name for group, _, _ in order))) <= 9, "starts"


def test_a_paused_server_and_its_benchmark_keep_the_same_time(tmp_path):
    """The plugin must not take a pause for a slow step."""
    program = """
import time
first = time.perf_counter()
print(flush=True), input(), print(first, time.perf_counter())
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(
        [sys.executable, "-c", program], env=with_paused_clock(CLEAN_ENV, tmp_path), **pipes
    ) as child:
        server = PausableServer(SimpleNamespace(url="http://127.0.0.1:1", pid=child.pid, log_path=None), tmp_path)
        child.stdout.readline()
        server.pause()
        stood_at = server.now()
        time.sleep(0.5)
        assert (server.now(), psutil.Process(child.pid).status()) == (stood_at, psutil.STATUS_STOPPED)
        server.resume()
        before, after = map(float, child.communicate("\n")[0].split())
    assert before < stood_at < after < server.now() < time.perf_counter() - 0.5


def turn(number, *, ttft, tpot, text="same"):
    arrivals = [(ttft, 1), (ttft + 4 * tpot, 4), (ttft + 10 * tpot, 6)]
    return Turn([Answer(Question(number, "code", [1], 0), 0, arrivals, text)], 11, arrivals[-1][0])


def test_the_figures_of_turns_that_are_worked_out_by_hand(traffic):
    timings = {
        "plain": [{"ttft": 1, "tpot": 1}, {"ttft": 1, "tpot": 1}],
        "slow": [{"ttft": 3, "tpot": 3}, {"ttft": 1, "tpot": 1, "text": "other"}],
        "quick": [{"ttft": 1, "tpot": 0.7}, {"ttft": 1, "tpot": 0.7}],
        "plugin": [{"ttft": 1, "tpot": 0.3}, {"ttft": 1, "tpot": 0.7}],
    }
    results = Results(
        turns={(ONE, arm): [turn(n, **each) for n, each in enumerate(both)] for arm, both in timings.items()},
        drafts={(ONE, arm): Counter(rounds=10, verified=40, accepted=10, plain_ms=3, busy_ms=2) for arm in timings},
        memory={(ONE, arm): (2**30, None) for arm in timings},
    )
    figures = Figures(results, traffic, Limits(None, None))
    rows, [verdict] = {row.arm: row for row in figures.rows}, figures.verdicts
    assert figures.limits.tpot_ms == pytest.approx(2000)
    assert (rows["slow"].tokens_per_s.value, rows["slow"].goodput, rows["slow"].same_as_plain) == (0.5, 0.25, 0.5)
    assert (rows["slow"].ttft_ms["p50"], rows["slow"].user_tokens_per_s) == (2000, 0.5)
    assert (rows["plugin"].accepted_length, rows["plugin"].verify_waste) == (2, 0.75)
    assert rows["plugin"].speed_up_by_domain == {"code": pytest.approx(22 / 12)}
    assert verdict.best_other == "quick"
    assert verdict.over_best_other.value == pytest.approx(16 / 12)
    assert verdict.estimated_speed_up == 1.5
    assert Figures(results, traffic, Limits(500, None)).rows[0].goodput == 0


@pytest.mark.parametrize(("bias", "covers"), [(1, True), (1.05, False)], ids=["as it is", "negative control"])
def test_an_interval_holds_the_true_ratio_19_times_in_20(bias, covers):
    rng, held = np.random.default_rng(0), []
    for _ in range(2000):
        text = rng.lognormal(0, 0.3, 4)  # which both arms meet
        own, other = ([Turn([], 100, each) for each in text * rng.lognormal(0, 0.02, 4) / by] for by in (1.3, 1))
        found = estimate(own, other)
        held.append(found.low <= 1.3 * bias <= found.high)
    assert (0.93 < np.mean(held) < 0.97) == covers
    assert f"{estimate(own[:1], own[:1]):.2f}" == "1.00"


@pytest.mark.parametrize(("seconds", "settled"), [([1, 1.001], False), ([1, 1.001, 1], True), ([1.03] * 3, False)])
def test_a_load_is_repeated_until_the_control_is_near_plain(seconds, settled):
    options = {"kinds": (), "lengths": (), "added": (), "relaunch": False, "engine_arguments": (), "requests": 1}
    timings = {"plain": [1] * len(seconds), "plain-control": seconds}
    results = Results(turns={(ONE, arm): [Turn([], 9, each) for each in own] for arm, own in timings.items()})
    match = Match(None, None, Design(cells=[ONE], repeats=9, within=0.02, **options), results)
    assert match._settled(ONE, 8) == settled


def test_an_added_arm_has_variables_and_flags():
    arm = added("""eagle3=A_B=1 --speculative-config '{"method": "eagle3"}' --x=Y=2""")
    assert arm == Arm("eagle3", ["--speculative-config", '{"method": "eagle3"}', "--x=Y=2"], {"A_B": "1"})


@pytest.mark.parametrize(
    ("text", "words"), [("--flag", "a name, then ="), ("mine='open", "Quote"), ("stock-3=--x", "built-in")]
)
def test_a_bad_arm_is_named(text, words):
    with pytest.raises(InputError, match=words):
        added(text)


@pytest.mark.parametrize(("accepted_length", "allowed"), [(3.0, 2.0), (1.2, 1.0)])
def test_the_allowed_speed_up_follows_the_acceptance_that_was_measured(accepted_length, allowed, traffic):
    """Drafts are free to verify, and a draft pass takes half a step."""
    cost = CostModel(fixed_seconds=1.0, draft=Curve((0,), (0.5,)))
    rng, rounds = np.random.default_rng(0), 2000
    trace = Trace(
        logits=rng.normal(size=(rounds, 5)),
        verify_lens=np.full(rounds, 5),
        accepted=rng.integers(0, 6, rounds),
        kinds=np.zeros(rounds, dtype=int),
    )
    found = Rehearsal(SimpleNamespace(cost=cost), trace).allowed_speed_up(ONE, traffic, 64, accepted_length)
    assert found == pytest.approx(allowed, abs=0.01)


@pytest.mark.parametrize("lines_after", [0, 40])
@pytest.mark.parametrize(("last_words", "cause"), [("ValueError: no room", "no room"), ("", "it was killed")])
def test_a_warning_that_quotes_an_error_is_not_given_as_the_cause(tmp_path, lines_after, last_words, cause):
    warning = "WARNING 12-30 Found ulimit of 20000. This can cause `OSError: [Errno 24] Too many open files`"
    (log := tmp_path / "log").write_text("\n".join([warning, last_words, *["INFO waiting"] * lines_after]))
    assert refusal(EngineServer("http://127.0.0.1:1", 0, log).failure("it was killed")).startswith(cause)


@pytest.mark.parametrize(
    ("engine", "method", "drafter", "wanted"),
    [
        ("vllm", "mtp", "", '{"method": "mtp", "num_speculative_tokens": 3'),
        ("vllm", "eagle3", "d", '{"method": "eagle3", "model": "d", "num_speculative_tokens": 3'),
        ("sglang", "mtp", "", "=NEXTN --speculative-num-steps=3 --speculative-eagle-topk=1"),
        ("sglang", "dflash", "d", "=DFLASH --speculative-draft-model-path=d --speculative-num-draft-tokens=4"),
    ],
)
def test_only_the_plugins_arm_opts_another_drafter_in(engine, method, drafter, wanted):
    launch = EngineCommand(engine=engine, device="CPU", target="t", drafter=drafter, block_size=3, method=method)
    stock, own = (" ".join(arm.arguments) for arm in (fixed(launch, 3), plugin(launch)))
    assert wanted in stock
    assert wanted in own
    assert ("policy" in stock, "policy" in own) == (False, True)
