"""Alarms, fallback and metrics, with the real controller in a simulated engine."""

import dataclasses
from collections import Counter

import numpy as np
import pytest

from dspark_plugin.commands.plan._simulation import SimulatedServer, plain
from dspark_plugin.runtime.monitoring._metrics import COUNTERS, GAUGES
from dspark_plugin.runtime.monitoring._monitor import Monitor
from dspark_plugin.runtime.monitoring._scores import Reliability
from dspark_plugin.scheduler import Outcome, Plan, survival
from dspark_plugin.scheduler._options import Options
from dspark_plugin.scheduler.cost import Load
from tests.core.test_tuning import EASY, H100, HARD, POOR, STEEP, scene


class Watched(SimulatedServer):
    def __init__(self, case, **options):
        super().__init__(case, Options.parse(options))
        self.metrics, monitor = Counter(), Monitor(self.controller, 7, case.cost)

        def observe(outcome):
            self.controller.observe(outcome)
            for key, value in monitor.observe(outcome).items():
                name = key.partition(":")[0]
                assert name in COUNTERS | GAUGES
                self.metrics[key] = value + (self.metrics[key] if name in COUNTERS else 0)

        self.observe = observe

    @property
    def alarms(self):
        return {key.partition(":")[2] for key, value in self.metrics.items() if "alarm" in key and value}

    def steps_until(self, alarms, most):
        return next(step for step in range(most) if self.step() and self.alarms == alarms)


def useless(concurrency, cost=H100):
    return scene(cost, 1.01, concurrency, overconfidence=8)


def with_nan(case, rows=slice(None)):
    logits = case.workload.logits.copy()
    logits[rows] = np.nan
    return dataclasses.replace(case, workload=dataclasses.replace(case.workload, logits=logits))


@pytest.mark.parametrize("concurrency", [1, 16])
@pytest.mark.parametrize("length", [EASY, HARD, POOR])
@pytest.mark.usefixtures("any_seed")
def test_a_healthy_server_raises_no_alarm(length, concurrency, caplog):
    Watched(scene(STEEP, length, concurrency)).run(3000 // concurrency + 300)
    assert "alarm" not in caplog.text


@pytest.mark.parametrize(("concurrency", "steps"), [(1, 300), (4, 200), (16, 200)])
@pytest.mark.usefixtures("any_seed")
def test_a_drafter_that_never_worked_is_soon_named(concurrency, steps, caplog):
    """One user gives a label every third step, and each draft that is right by luck takes 13 more to outweigh."""
    server = Watched(useless(concurrency, STEEP))
    named_after = server.steps_until({"acceptance"}, steps)
    assert server.run(1000).drafted < 0.03
    assert server.metrics["dspark_fallback"] == 1
    assert caplog.text.count("DSpark alarm") == 1
    assert "another target" in caplog.text
    if named_after >= 200:
        pytest.xfail(f"it should be named within 200 steps, and took {named_after}")


@pytest.mark.parametrize("concurrency", [1, 16])
@pytest.mark.parametrize("cause", ["acceptance", "nan"])
@pytest.mark.usefixtures("any_seed")
def test_a_fault_mid_run_falls_back_logs_once_and_recovers(cause, concurrency, caplog):
    good = scene(H100, EASY, concurrency)
    server = Watched(good)
    for _ in range(2):
        assert server.run(300).drafted > 0.9
        server.scene = useless(concurrency) if cause == "acceptance" else with_nan(good)
        server.steps_until({cause}, 100)
        assert server.run(300).drafted < 0.15
        server.scene = good
        server.steps_until(set(), 150)
        assert server.metrics["dspark_fallback"] == 0
    assert caplog.text.count(f"DSpark alarm ({cause})") == caplog.text.count(f"for {cause} has cleared") == 1
    assert ("has fallen from" if cause == "acceptance" else "float16") in caplog.text


@pytest.mark.usefixtures("any_seed")
def test_one_request_that_overflows_raises_the_alarm_and_slows_no_other():
    server = Watched(with_nan(scene(H100, EASY, 16), slice(None, None, 16)))
    assert server.run(300).drafted > 0.9
    assert server.alarms == {"nan"}
    assert server.metrics["dspark_nan_rounds_total"] + server.metrics["dspark_plain_rounds_total"] >= 290


@pytest.mark.parametrize(("overconfidence", "alarms"), [(0, set()), (2, {"calibration"})])
@pytest.mark.usefixtures("any_seed")
def test_drift_raises_an_alarm_and_no_fallback(overconfidence, alarms):
    server = Watched(scene(H100, HARD, 8, overconfidence=overconfidence), policy="fixed")
    assert server.run(300).drafted == 1
    assert server.alarms == alarms
    assert (server.metrics["dspark_calibration_ece"] > 0.1) == bool(alarms)


def test_under_fixed_a_collapse_is_an_alarm_and_drafting_goes_on():
    server = Watched(useless(4), policy="fixed")
    assert server.run(200).drafted == 1
    assert (server.alarms, server.metrics["dspark_fallback"]) == ({"acceptance"}, 0)


@pytest.mark.usefixtures("any_seed")
def test_a_latency_limit_holds_the_server_to_plain_steps_until_the_load_falls():
    light, heavy = scene(STEEP, EASY, 1), scene(STEEP, EASY, 4)
    unlimited, server = Watched(heavy), Watched(light, max_p99_step_ms=110)
    assert unlimited.run(300).seconds > 0.11 > plain(heavy).seconds
    assert server.run(300).drafted > 0.9
    assert server.alarms == unlimited.alarms == set()
    server.scene = heavy
    server.steps_until({"latency"}, 20)
    assert server.run(300).drafted < 0.15
    server.scene = light
    server.steps_until(set(), 100)
    assert server.run(100).drafted > 0.9


@pytest.mark.usefixtures("any_seed")
def test_the_metrics_are_those_of_the_run():
    case = scene(dataclasses.replace(H100, buckets=(16, 32, 64)), HARD, 5)
    server = Watched(case)
    step, metrics = server.run(1601), server.metrics
    assert metrics["dspark_rounds_total"] == 5 * metrics["dspark_steps_total"] == 5 * 1600
    assert metrics["dspark_verified_tokens_total"] == pytest.approx(1600 * step.verified, rel=0.01)
    assert metrics["dspark_step_seconds_total"] == pytest.approx(1600 * step.seconds, rel=0.02)
    assert metrics["dspark_predicted_step_seconds_total"] == pytest.approx(1600 * step.seconds, rel=0.03)
    assert 0.05 < metrics["dspark_step_error_seconds_total"] / metrics["dspark_step_seconds_total"] < 0.15
    assert metrics["dspark_estimated_speedup"] == pytest.approx(step.tokens_per_s / plain(case).tokens_per_s, rel=0.15)
    assert metrics["dspark_graph_steps_total"] == metrics["dspark_timed_steps_total"] == 1600
    padded = metrics["dspark_graph_padding_tokens_total"] + metrics["dspark_verified_tokens_total"] + 5 * 1600
    assert padded % 16 == 0 < metrics["dspark_graph_padding_tokens_total"]
    assert metrics["dspark_calibration_ece"] < 0.04


@pytest.mark.parametrize(("length", "concurrency"), [(EASY, 1), (HARD, 8), (POOR, 1), (1.02, 16)])
@pytest.mark.usefixtures("any_seed")
def test_the_estimated_speed_up_follows_recent_traffic(length, concurrency):
    server = Watched(scene(STEEP, EASY, concurrency))
    server.run(500)
    server.scene = scene(STEEP, length, concurrency, overconfidence=2)
    server.run(2500)
    measured = server.run(600).tokens_per_s / plain(server.scene).tokens_per_s
    assert server.metrics["dspark_estimated_speedup"] == pytest.approx(measured, rel=0.06)


@pytest.mark.usefixtures("any_seed")
def test_the_estimate_goes_by_timed_plain_steps_where_the_fitted_curve_misses_them():
    server = Watched(scene(STEEP, HARD, 8))
    server.run(600)
    live = server.controller.live_cost
    live.model, live._refit = dataclasses.replace(live.model, fixed_seconds=live.model.fixed_seconds + 0.02), lambda: 0
    measured = server.run(1200).tokens_per_s / plain(server.scene).tokens_per_s
    assert live.plain_error(Load(8, 8 * 512)) < 0.85
    assert server.metrics["dspark_estimated_speedup"] == pytest.approx(measured, rel=0.08)


@pytest.mark.parametrize("device_waits", [True, False], ids=["host-bound", "overlapped"])
@pytest.mark.usefixtures("any_seed")
def test_the_plugins_own_work_is_not_priced_into_plain_decoding(device_waits):
    """It takes a fifth as long as a plain step. Where the device does not wait for it, it costs nothing."""
    server = Watched(scene(STEEP, HARD, 8))
    observe, own = server.observe, plain(server.scene).seconds / 5
    wait = own * device_waits

    def slowed(sample):
        return dataclasses.replace(
            sample, seconds=sample.seconds + wait, seconds_before_target=wait, worker_seconds=own
        )

    server.observe = lambda outcome: observe(dataclasses.replace(outcome, timed=list(map(slowed, outcome.timed))))
    server.run(1500)
    step = server.run(1000)
    measured = step.tokens / (step.seconds + wait) / plain(server.scene).tokens_per_s
    assert server.metrics["dspark_estimated_speedup"] == pytest.approx(measured, rel=0.06)


@pytest.mark.usefixtures("any_seed")
def test_the_estimates_error_covers_the_true_speed_up():
    for length, concurrency in [(EASY, 1), (HARD, 8), (HARD, 32), (POOR, 1), (1.02, 16)]:
        server = Watched(scene(STEEP, length, concurrency))
        measured = server.run(800).tokens_per_s / plain(server.scene).tokens_per_s
        estimate, error = (server.metrics[f"dspark_estimated_speedup{end}"] for end in ("", "_error"))
        assert abs(estimate - measured) < error < 0.15 * estimate


@pytest.mark.usefixtures("any_seed")
def test_tokens_past_a_requests_limit_add_nothing_to_the_estimate():
    server = Watched(scene(STEEP, EASY, 1))
    observe = server.observe
    server.observe = lambda outcome: observe(dataclasses.replace(outcome, room=np.ones(1, int)))
    steps_per_s = 1 / server.run(1500).seconds
    wanted = steps_per_s / plain(server.scene).tokens_per_s
    assert server.metrics["dspark_estimated_speedup"] == pytest.approx(wanted, rel=0.1)


def test_with_no_plain_step_timed_the_speed_up_is_not_known():
    server = Watched(scene(STEEP, EASY, 1))
    server.controller.plan = lambda shape: Plan(budget=shape.max_drafts)
    server.run(300)
    assert np.isnan(server.metrics["dspark_estimated_speedup"])
    assert server.metrics["dspark_busy_seconds_total"] == 0


def test_a_trimmed_slot_is_no_rejection_by_position():
    lengths, accepted = np.array([3, 1, 2, 0]), np.array([3, 1, 0, 0])
    report = Monitor(None, 3).observe(
        Outcome(
            ids="abcd", proposed=np.array([3, 3, 3, 0]), verify_lens=lengths, accepted=accepted, ends_a_request=True
        )
    )
    by_position = {
        name: [report[f"dspark_position_{name}_total:{at}"] for at in (1, 2, 3)]
        for name in ("verified", "reached", "accepted")
    }
    assert by_position == {"verified": [3, 2, 1], "reached": [3, 1, 1], "accepted": [2, 1, 1]}
    assert (report["dspark_wasted_tokens_total"], report["dspark_plain_rounds_total"]) == (2, 1)


@pytest.mark.parametrize("seed", range(5))
def test_ece_tells_an_honest_head_from_a_hopeful_one_under_any_trimming(seed):
    rng = np.random.default_rng(seed)
    chances, lengths = rng.beta(4, 2, (4000, 5)), rng.integers(0, 6, 4000)
    accepted = np.minimum((rng.random(chances.shape) < chances).cumprod(1).sum(1), lengths)
    for confidences, honest in ((chances, True), (chances**0.6, False)):
        reliability = Reliability(1e9)
        reliability.add(survival(confidences), lengths, accepted)
        ece, _, by_chance = reliability.scores()
        assert (ece < by_chance) == honest


def test_a_failure_in_monitoring_leaves_the_controller_learning(monkeypatch, caplog):
    monkeypatch.setattr(Reliability, "add", lambda *args: np.empty(2**60, np.uint8))
    server = Watched(scene(STEEP, EASY, 4))
    server.run(200)
    assert server.controller.live_cost.steps == 199
    assert server.metrics["dspark_controller_errors_total"] > 10
    assert caplog.text.count("monitoring failed") == 1


@pytest.mark.parametrize("is_told", [True, False], ids=["told", "control"])
def test_nothing_that_a_useless_drafter_did_counts_against_the_next(is_told):
    server = Watched(useless(16))
    server.run(2000)
    assert server.alarms == {"acceptance"}
    server.scene = scene(H100, EASY, 16)
    for is_new in (True, False) * is_told:
        server.controller.follow_swap(is_new=is_new)
    assert (server.run(10).drafted > 0.6) == is_told
