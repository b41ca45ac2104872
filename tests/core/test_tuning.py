"""The whole controller against a simulated engine whose true costs and acceptance rates are known."""

import dataclasses
import functools
import gc
import itertools
import pickle

import numpy as np
import pytest
from scipy.optimize import brentq

from dspark_plugin.commands.plan._simulation import Scene, SimulatedServer, auto, fixed, mean_step, oracle, plain
from dspark_plugin.commands.plan._workload import Workload, synthetic
from dspark_plugin.scheduler import tuning
from dspark_plugin.scheduler._options import Options
from dspark_plugin.scheduler._step import StepShape
from dspark_plugin.scheduler.cost._live import Load
from dspark_plugin.scheduler.cost._model import CostModel, Curve
from dspark_plugin.scheduler.cost._profile import load_profile
from tests.mixes import MixedServer, easy_and_hard, under_the_oracle
from tests.support import ROOT, SHARED

H100 = load_profile(ROOT / "sps_profiles/qwen3-8b_roofline_h100-sxm.json").cost
# Like a small model on a CPU: a draft pass and each verified token cost much of a step.
STEEP = CostModel(fixed_seconds=0.03, verify=Curve((0, 1), (0, 0.004)), draft=Curve((1, 2), (0.014, 0.018)))
text = functools.cache(synthetic)
EASY, HARD, POOR = 5.5, 2.5, 1.3


def scene(cost, length, concurrency, context=512, **more):
    return Scene(cost=cost, workload=text(length, **more), concurrency=concurrency, context=context)


def share_of_oracle(server, steps):
    return server.run(steps).tokens_per_s / oracle(server.scene).tokens_per_s


@pytest.mark.parametrize(
    ("length", "concurrency", "context"),
    [(EASY, 1, 512), (EASY, 64, 512), (HARD, 64, 8192), (HARD, 256, 512), (EASY, 16, 131072), (POOR, 64, 512)],
)
@pytest.mark.usefixtures("any_seed")
def test_auto_is_level_with_the_oracle_on_a_roofline(length, concurrency, context):
    case = scene(H100, length, concurrency, context)
    rivals = [oracle(case), plain(case), *(fixed(case, drafts) for drafts in (1, 3, 7))]
    assert auto(case).tokens_per_s >= 0.98 * max(step.tokens_per_s for step in rivals)


@pytest.mark.parametrize("concurrency", [32, 128])
@pytest.mark.usefixtures("any_seed")
def test_auto_is_level_with_the_oracle_on_a_trace_of_one_request_after_another(concurrency):
    rng, blocks = np.random.default_rng(0), easy_and_hard(EASY, POOR)
    half = len(blocks.logits) // 2
    rows = rng.integers(2, size=60).repeat(40) * half + rng.integers(half, size=2400)
    trace = Workload(blocks.logits[rows], blocks.chances[rows], blocks.kinds[rows])
    case = Scene(cost=H100, workload=trace, concurrency=concurrency, context=3000)
    assert auto(case).tokens_per_s >= 0.98 * max(oracle(case).tokens_per_s, fixed(case, 7).tokens_per_s)


@pytest.mark.usefixtures("any_seed")
def test_the_same_check_fails_a_controller_that_learns_nothing():
    server = SimulatedServer(scene(H100, HARD, 256), Options())
    server.controller.observe = lambda outcome: None
    assert share_of_oracle(server, 300) < 0.9


@pytest.mark.skipif(not SHARED.exists(), reason="../shared is absent")
@pytest.mark.parametrize("table", ["dsv4-pro", "inkling-small", "qwen3-14b"])
@pytest.mark.usefixtures("any_seed")
def test_auto_is_level_with_the_oracle_on_operators_tables(table):
    (path,) = (SHARED / "field/sps").glob(f"{table}*")
    case = scene(load_profile(path).cost.with_assumed_draft(), HARD, 16)
    assert auto(case).tokens_per_s >= 0.98 * oracle(case).tokens_per_s


@pytest.mark.parametrize("concurrency", [1, 4, 16])
@pytest.mark.usefixtures("any_seed")
def test_a_useless_but_confident_drafter_costs_little_after_200_steps(concurrency):
    server = SimulatedServer(scene(STEEP, 1.02, concurrency, overconfidence=8), Options())
    server.run(200)
    assert share_of_oracle(server, 400) >= 0.97


def steps_until(server, drafts):
    return next(step for step in range(1000) if server.step() and server.controller.drafts == drafts)


def steps_to_stop_and_to_resume(change, seed):
    if change == "text":
        good, bad = scene(STEEP, 3.0, 1, seed=seed), scene(STEEP, 1.2, 1, seed=seed)
    else:
        good = scene(dataclasses.replace(STEEP, fixed_seconds=0.06), 1.9, 1)
        bad = dataclasses.replace(good, concurrency=16)
    assert oracle(good).drafted == 1 != oracle(bad).drafted
    server = SimulatedServer(good, Options(), seed=seed)
    for _ in range(2):
        assert server.run(400).drafted > 0.85
        server.scene = bad
        to_stop = steps_until(server, False)
        assert server.run(400).drafted < 0.2
        server.scene = good
        yield to_stop, steps_until(server, True)


@pytest.mark.parametrize("change", ["text", "load"])
@pytest.mark.usefixtures("any_seed")
def test_drafting_stops_and_nearly_always_resumes_within_100_steps(change):
    to_stop, to_resume = np.array([each for seed in range(5) for each in steps_to_stop_and_to_resume(change, seed)]).T
    assert to_stop.max() < 100
    # An idle drafter is tried about every 40 steps, and two trials in a row can meet a poor block of good text.
    assert np.quantile(to_resume, 0.75) < 100
    assert to_resume.max() < 200
    if to_resume.max() >= 100:
        pytest.xfail(f"drafting should always resume within 100 steps, and took {to_resume.max()}")


def gaining(gain):
    """A scene in which the draft pass costs just so much that drafting gives this many times plain decoding."""

    def case(draft_seconds):
        return scene(dataclasses.replace(STEEP, draft=Curve((0,), (draft_seconds,))), HARD, 4)

    return case(brentq(lambda d: oracle(case(d)).tokens_per_s / plain(case(d)).tokens_per_s - gain, 0, 0.05, xtol=1e-5))


@pytest.mark.parametrize("gain", [1.001, 1.03])
@pytest.mark.usefixtures("any_seed")
def test_little_is_lost_near_the_break_even_point(gain):
    server = SimulatedServer(gaining(gain), Options())
    server.run(500)
    assert share_of_oracle(server, 1500) > 0.98


@pytest.mark.parametrize(("noise", "drafts"), [(0.0, True), (0.1, False)])
@pytest.mark.usefixtures("any_seed")
def test_a_gain_within_the_error_of_a_plain_steps_time_is_not_taken(noise, drafts, monkeypatch):
    server = SimulatedServer(gaining(1.04), Options())
    server.run(600)
    live = server.controller.live_cost
    assert 0 < live.plain_noise(Load(4, 4 * 512)) < 0.03
    monkeypatch.setattr(live, "plain_noise", lambda *_: noise)
    spells = [(server.run(20).drafted, server.controller.drafts) for _ in range(30)]
    assert np.mean(spells, axis=0).tolist() == pytest.approx([float(drafts)] * 2, abs=1 / 3)


@pytest.mark.usefixtures("any_seed")
def test_drafting_stops_where_its_cost_grows_with_context():
    cost = dataclasses.replace(H100, draft_kv_seconds_per_token=4 * H100.kv_seconds_per_token)
    server = SimulatedServer(scene(cost, HARD, 8), Options())
    assert server.run(300).drafted > 0.9
    server.scene = scene(cost, HARD, 8, 131072)
    server.run(300)
    assert share_of_oracle(server, 1000) >= 0.97
    assert not server.controller.drafts


@pytest.mark.usefixtures("any_seed")
def test_where_trimming_gains_less_than_it_costs_whole_blocks_are_verified():
    gentle = CostModel(fixed_seconds=0.01, verify=Curve((0, 128), (0, 0.004)), draft=Curve((0,), (0.001,)))
    verified = []
    for ragged_seconds in (0, 0.003):
        server = SimulatedServer(scene(dataclasses.replace(gentle, ragged_seconds=ragged_seconds), HARD, 16), Options())
        server.run(1000)
        verified.append(np.median([server.step().verified for _ in range(500)]))
    assert verified[0] < verified[1] == 16 * 7


WRONG = {
    "flat": CostModel(fixed_seconds=1.0),
    "a wall": CostModel(fixed_seconds=1e-4, verify=Curve((16, 17), (0, 1)), draft=Curve((0,), (1.0,))),
    "a thousand times too slow": dataclasses.replace(STEEP, fixed_seconds=30, verify=Curve((0, 1), (0, 4))),
}


@pytest.mark.parametrize("name", WRONG)
@pytest.mark.usefixtures("any_seed")
def test_a_wrong_profile_is_overruled(name):
    server = SimulatedServer(scene(STEEP, EASY, 16), Options(), start=WRONG[name])
    server.run(600)
    assert share_of_oracle(server, 1000) >= 0.97


@pytest.mark.usefixtures("any_seed")
def test_a_profile_is_followed_from_the_first_step_and_kept_if_it_is_right(caplog):
    for profile, dropped in ((STEEP, False), (WRONG["flat"], True)):
        server = SimulatedServer(scene(STEEP, EASY, 16), Options(), start=profile)
        assert server.controller.cost.verify == profile.verify
        server.run(600)
        assert ("contradict the cost profile" in caplog.text) == dropped


@pytest.mark.usefixtures("any_seed")
def test_outliers_and_a_slow_spell_move_nothing():
    server, rng, slow = SimulatedServer(scene(STEEP, HARD, 4), Options()), np.random.default_rng(0), 1
    add = server.controller.live_cost.add

    def disturbed(sample):
        add(dataclasses.replace(sample, seconds=sample.seconds * slow * (50 if rng.random() < 0.03 else 1)))

    server.controller.live_cost.add = disturbed
    server.run(800)
    for slow in (2, 1):  # noqa: B007
        assert share_of_oracle(server, 500) >= 0.96


@pytest.mark.parametrize("floor", [200, 330])
@pytest.mark.usefixtures("any_seed")
def test_under_a_floor_it_runs_the_largest_batch_that_meets_it(floor):
    case = scene(H100, HARD, 256, 2048)
    step = auto(case, Options(min_user_tokens_per_s=floor / 2))
    speeds = {n: oracle(dataclasses.replace(case, concurrency=n, steps=200)).tokens_per_s for n in range(4, 257, 4)}
    best = max(speed for requests, speed in speeds.items() if speed / requests >= floor / 2)
    assert step.tokens_per_s / step.requests >= 0.95 * floor / 2
    assert step.tokens_per_s >= 0.9 * best
    assert step.requests < 256


def test_memory_is_bounded_under_any_load():
    server, rng, sizes = SimulatedServer(scene(H100, HARD, 1), Options()), np.random.default_rng(0), []
    for _ in range(3):
        for _ in range(300):
            server.scene = scene(H100, HARD, int(2 ** rng.uniform(0, 8)), int(2 ** rng.uniform(0, 17)))
            mean_step([server.step() for _ in range(5)])
        gc.collect()
        sizes.append(len(pickle.dumps(server.controller)))
    assert max(sizes) < 600_000


@pytest.mark.usefixtures("any_seed")
def test_plain_steps_are_soon_timed_at_a_new_load_though_trials_are_in_debt():
    server = SimulatedServer(scene(STEEP, EASY, 1), Options())
    server.run(300)
    server.scene, server.controller._exploration._debt_steps = scene(STEEP, EASY, 1, 8192), 10
    server.run(40)
    assert server.controller.live_cost.times_known(Load(1, 8192))[0] > 4


@pytest.mark.parametrize(("prefill_tokens", "tries"), [(1, True), (3, False), (500, False)])
@pytest.mark.usefixtures("any_seed")
def test_no_trial_asks_for_the_time_of_a_step_that_mostly_prefills(prefill_tokens, tries):
    """The trial that is due is a plain step. Three prompt tokens are too much for it, though not for the best step."""
    server = SimulatedServer(scene(STEEP, EASY, 8), Options())
    server.run(1500)
    decoding = StepShape.decoding(range(8), 7, 8 * 8192)  # no step has been timed at this context
    shape = dataclasses.replace(decoding, requests=9, prefill_tokens=prefill_tokens)
    assert (len({server.controller.plan(shape).budget for _ in range(60)}) > 1) == tries


@pytest.mark.usefixtures("any_seed")
def test_plain_steps_share_their_reviews(monkeypatch):
    server, made = SimulatedServer(scene(STEEP, 1.02, 1), Options()), []
    server.run(500)
    expect = server.controller.sources.expect
    monkeypatch.setattr(server.controller.sources, "expect", lambda *a, **k: made.append(a) or expect(*a, **k))
    assert server.run(200).plain > 0.9
    assert 200 // tuning.MAX_STEPS_BETWEEN_REVIEWS <= len(made) < 30


@pytest.mark.usefixtures("any_seed")
@pytest.mark.parametrize(("cost", "least", "most"), [(H100, 25, 90), (STEEP, 100, 300)], ids=["short", "long"])
def test_short_steps_are_studied_only_every_few_even_while_requests_are_young(cost, least, most, monkeypatch):
    server, made = SimulatedServer(scene(cost, EASY, 1), Options()), []
    sources, batch, expect = server.controller.sources, server.batch, server.controller.sources.expect
    steps = itertools.count()
    monkeypatch.setattr(server, "batch", lambda requests: ([next(steps) // 15], *batch(requests)[1:]))
    server.run(300)
    before = sources.lessons
    monkeypatch.setattr(sources, "expect", lambda *a, **k: made.append(a) or expect(*a, **k))
    server.run(300)
    assert least <= sources.lessons - before <= most
    assert least <= len(made) <= most


@pytest.mark.usefixtures("any_seed")
def test_a_new_request_is_learned_from_at_once_and_an_old_one_every_few_steps():
    server = SimulatedServer(scene(STEEP, EASY, 1), Options())
    sources, batch = server.controller.sources, server.batch
    server.run(500)
    before = sources.lessons
    server.run(210)
    assert 25 < sources.lessons - before < 40
    server.batch = lambda requests: ([server._steps], *batch(requests)[1:])
    before = sources.lessons
    drafted = 50 * server.run(50).drafted
    assert sources.lessons - before >= drafted - 2 > 40


@pytest.mark.parametrize("told_apart", [True, False], ids=["as it is", "negative control"])
@pytest.mark.usefixtures("any_seed")
def test_a_request_is_not_judged_by_the_one_before(told_apart):
    case = Scene(cost=STEEP, workload=easy_and_hard(EASY, 1.2), concurrency=1, context=512)
    server, best = MixedServer(case), under_the_oracle(case)
    if not told_apart:
        batch = server.batch
        server.batch = lambda requests: ([0], *batch(requests)[1:])
    server.run(500), best.run(500)
    assert (server.run(3000).tokens_per_s > 0.94 * best.run(3000).tokens_per_s) == told_apart


@pytest.mark.parametrize(("overruns", "drafts"), [(0, True), (1, False)])
@pytest.mark.usefixtures("any_seed")
def test_steps_past_the_ends_of_short_answers_outweigh_a_small_gain(overruns, drafts):
    server = SimulatedServer(gaining(1.04), Options())
    observe = server.controller.observe
    server.controller.observe = lambda outcome: observe(dataclasses.replace(outcome, overruns=overruns))
    server.run(600)
    assert (server.run(1000).drafted > 0.5) == drafts
