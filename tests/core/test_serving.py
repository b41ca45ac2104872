"""How a server's controller starts, and the files that it keeps."""

import dataclasses
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import torch

from dspark_plugin.drafter import fingerprint
from dspark_plugin.runtime.device._buffers import DeviceGuard
from dspark_plugin.runtime.device._clock import StepClock, _HostEvent
from dspark_plugin.runtime.planning import Planner
from dspark_plugin.runtime.serving import _writers
from dspark_plugin.runtime.serving._cache import Key
from dspark_plugin.runtime.serving._start import Settings, start_controller
from dspark_plugin.scheduler import Abilities, Plan, StepShape, untimed_sample
from dspark_plugin.scheduler._controller import Drafting
from dspark_plugin.scheduler._options import Options
from dspark_plugin.scheduler.cost import Graphs, Timing
from dspark_plugin.scheduler.cost._fit import StepSample
from dspark_plugin.scheduler.cost._profile import load_profile
from dspark_plugin.support._errors import InputError
from tests import planning
from tests.support import PAIRS, ROOT, linear_profile, with_config, with_tensors

KEY = Key(
    hardware="a GPU",
    engine="an engine 1",
    target="t",
    drafter="d",
    block_size=3,
    dtype="bf16",
    parallelism="1",
    back_end="b",
)
SHAPE = StepShape(requests=4, ids="abcd", blocks=4, max_drafts=12, context_tokens=400)


@pytest.fixture(autouse=True)
def short_pause(monkeypatch):
    monkeypatch.setattr(_writers, "PAUSE_SECONDS", 0.02)


def start(key=KEY, **options):
    settings = Settings.read(Options.parse(options), key.block_size)
    abilities = Abilities(block_size=key.block_size, ragged=True, drafting=Drafting.AT_START)
    controller, watchers, scheduling = start_controller(settings, key, abilities, Graphs())
    return Planner(abilities, controller, watchers=watchers), scheduling.description


def serve(planner, steps=150):
    """A step takes 10 ms, 2 ms a token and 5 ms to draft. The head is sure of drafts that are never accepted."""
    batch, rng = planning.batch_of(SHAPE.ids), np.random.default_rng(0)
    for _ in range(steps):
        step = planner.plan(batch)
        sample = dataclasses.replace(step.sample, seconds=0.01 + 0.002 * step.sample.tokens + 0.005 * step.plan.draft)
        lengths = np.bincount(np.arange(step.plan.budget) % 4, minlength=4)
        verified = planning.verified(step, planner.abilities, rng, lengths=lengths, accepted=[0] * 4, timed=[sample])
        if step.has_notes:
            verified.notes[:, :3] = 2.0
        planner.observe(step, verified)
    assert planner.errors == 0


def wait_for_files():
    for thread in threading.enumerate():
        if thread.name == "dspark-writer":
            thread.join(30)


def learned():
    serve(start()[0])
    wait_for_files()
    return KEY.path


def test_what_is_learned_is_saved_and_starts_the_next_server(profile_cache):
    assert "costs assumed" in start()[1]
    assert list(profile_cache.iterdir() if learned() else []) == [KEY.path]
    planner, line = start()
    assert f"costs from {KEY.path}" in line
    assert planner.controller.cost.seconds(requests=4, tokens=8, context_tokens=400) == pytest.approx(0.031, rel=0.05)
    assert planner.controller.sources.drafter.calibration.confidences(np.full((1, 3), 2.0))[0, 0] < 0.2


@pytest.mark.parametrize("field", [field.name for field in dataclasses.fields(Key)])
def test_another_set_up_reuses_it_only_by_name_and_then_only_its_costs(field, caplog):
    path, other = learned(), dataclasses.replace(KEY, **{field: 5 if field == "block_size" else "other"})
    assert "costs assumed" in start(other)[1]
    assert "Ignoring" not in caplog.text
    planner, line = start(other, profile=path)
    assert f"costs from {path}" in line
    assert (planner.controller.sources.drafter.calibration.table[:, 1] == 0).all()
    assert f"was learned with {field} " in caplog.text


@pytest.mark.parametrize("damage", [lambda text: text[:90], lambda text: "", lambda text: text.replace('"at"', '"to"')])
def test_a_corrupt_profile_stops_a_launch_that_names_it_and_is_otherwise_replaced(damage, caplog):
    path = learned()
    path.write_text(damage(path.read_text()))
    with pytest.raises(InputError, match=path.name):
        start(profile=path)
    assert "costs assumed" in start()[1]
    assert f"Ignoring a profile: {path}" in caplog.text
    assert load_profile(learned()).key == KEY.as_text()


def test_a_model_is_used_if_it_is_named_but_not_taken_for_a_measurement(caplog):
    assert "costs from" in start(profile=ROOT / "sps_profiles/qwen3-8b_roofline_b200.json")[1]
    assert "not a measurement" in caplog.text


@pytest.mark.parametrize(
    ("options", "with_whole_blocks", "always_drafting"),
    [
        ({}, None, None),
        ({"policy": "fixed", "learn": False, "trace": None}, None, None),
        ({"policy": "auto"}, "'policy'", None),
        ({"policy": "plain"}, "'policy'", "'policy'"),
        ({"budget_fraction": 0.5}, "'budget_fraction' and 'policy'", None),
        ({"max_p99_step_ms": 50}, "'max_p99_step_ms'", "'max_p99_step_ms'"),
        ({"min_user_tokens_per_s": 20}, "'min_user_tokens_per_s'", None),
        ({"policy": "fixed", "trace": "t.jsonl"}, "'trace'", None),
    ],
)
def test_an_option_that_a_launch_cannot_honour_stops_it(
    options, with_whole_blocks, always_drafting, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    settings = Settings.read(Options.parse(options), 3)
    checks = lambda: settings.require_whole_blocks_suffice("of LoRA"), settings.require_drafting_suffices
    for check, named in zip(checks, (with_whole_blocks, always_drafting), strict=True):
        with pytest.raises(InputError, match=f"^{named} cannot be honoured") if named else nullcontext():
            check()


def test_policy_plain_never_drafts_and_saves_nothing(profile_cache):
    planner, line = start(policy="plain")
    assert line == "Policy plain"
    assert {planner.controller.plan(SHAPE) for _ in range(300)} == {Plan(budget=0, draft=False)}
    serve(planner)
    wait_for_files()
    assert not profile_cache.exists()


def test_a_cache_that_cannot_be_written_does_no_harm(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()  # even root cannot make a folder under a file
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    planner, _ = start()
    for _ in range(2):
        serve(planner)
        wait_for_files()
    assert caplog.text.count("Cannot write") == 1


def test_two_servers_at_once_leave_a_whole_profile_at_every_moment(profile_cache, caplog):
    path, planners = learned(), [start()[0] for _ in range(2)]
    for planner in planners:
        serve(planner)
    fsync, halfway, read = os.fsync, threading.Barrier(3, timeout=60), []
    wait_for_files()
    with (
        mock.patch("os.fsync", lambda file: (halfway.wait(), halfway.wait(), fsync(file))),
        ThreadPoolExecutor() as pool,
    ):
        writes = [pool.submit(planner.watchers["profile"].write) for planner in planners]
        halfway.wait()
        read.append(load_profile(path))
        halfway.wait()
        read += [write.result() or load_profile(path) for write in writes]
    assert [profile.key for profile in read] == [KEY.as_text()] * 3
    wait_for_files()
    assert list(profile_cache.iterdir()) == [path]
    assert "Cannot write" not in caplog.text


@pytest.mark.parametrize("options", [{"learn": False}, {"policy": "cap-accept"}, {"policy": "fixed"}])
def test_only_auto_learns_costs_and_a_named_profile_is_never_written(options, tmp_path, profile_cache):
    before = (path := linear_profile(tmp_path / "p.json", fixed=1, per_token=0.1)).read_text()
    serve(start(profile=path, **options)[0])
    wait_for_files()
    assert not profile_cache.exists()
    assert path.read_text() == before


def test_a_fingerprint_follows_the_weights_and_not_the_path(tmp_path):
    source = PAIRS / "qwen3/drafter-markov"
    copy, retrained = (with_config(source, tmp_path / name) for name in "ab")
    assert fingerprint(copy) == fingerprint(retrained) != fingerprint(str(PAIRS / "qwen3/drafter-weak"))
    assert fingerprint(with_tensors(retrained, **{"fc.weight": torch.zeros(128, 384)})) != fingerprint(copy)
    assert fingerprint("no/such-model", "v2") == "no/such-model@v2"


def test_a_step_that_is_mostly_prefill_is_no_sample():
    assert (
        untimed_sample(dataclasses.replace(SHAPE, prefill_tokens=500), Plan(budget=12), blocks=4).timing
        is Timing.PREFILL
    )
    assert untimed_sample(dataclasses.replace(SHAPE, prefill_tokens=2), Plan(budget=12), blocks=4).tokens == 18


def test_the_clock_reports_a_step_once_the_device_has_finished_it(monkeypatch):
    now, reached = [0.0], [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(_HostEvent, "query", lambda event: event._seconds <= reached[0])
    clock, sample = (
        StepClock(2, torch.device("cpu")),
        StepSample(requests=1, tokens=1, context_tokens=0, drafted=True, seconds=0),
    )
    for now[0], marked in [(1, sample), (3, sample), (50, None), (54, sample)]:
        clock.mark(marked)
    assert clock.finished() == []
    for reached[0], seconds in [(50, [2]), (54, [4]), (99, [])]:
        assert [timed.seconds for timed in clock.finished()] == seconds
    for _ in range(12):  # with no reader, it reuses its events
        clock.mark(None)
    assert len(clock._marks) + len(clock._free) == 12


def test_upkeep_takes_none_of_the_time_of_the_step_that_it_interrupts(monkeypatch):
    now = [0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    clock = StepClock(2, torch.device("cpu"))
    step = StepSample(requests=1, tokens=1, context_tokens=0, drafted=False, seconds=0)
    clock.mark(None)
    now[0] += 4  # the host's work between two steps
    with clock.upkeep():
        now[0] += 1
    timed = clock.finished()
    for seconds in (40, 44):
        now[0] += seconds
        clock.mark(step)
    timed += clock.finished()
    assert [(each.timing.name, each.seconds) for each in timed] == [("OTHER", 1), ("DECODE", 44), ("DECODE", 44)]


def test_a_plain_step_tells_how_long_its_target_waited_and_how_much_of_that_was_the_plugins(monkeypatch):
    now = [0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    clock = StepClock(2, torch.device("cpu"))
    step = StepSample(requests=1, tokens=1, context_tokens=0, drafted=False, seconds=0)
    with clock.own_work:  # before the step
        now[0] += 100
    clock.mark(None)
    with clock.own_work:
        now[0] += 2
    now[0] += 1
    with clock.upkeep():
        now[0] += 7
    now[0] += 1
    clock.begin_plain_pass()
    for _ in range(2):
        now[0] += 40
        clock.mark(step)
    timed = [(each.seconds, each.seconds_before_target, each.worker_seconds) for each in clock.finished()]
    assert timed == [(7, 0, 0), (44, 4, 2), (40, 0, 0)]


def test_a_failure_on_the_device_is_logged_by_its_true_cause_and_each_cause_once(caplog):
    guard = DeviceGuard()
    for fail in [lambda: torch.ones(2) + torch.ones(3), lambda: torch.empty(2**60)] * 2:
        with guard:
            fail()
        assert guard.take_failure()
    mismatch, shortage = caplog.messages
    assert "must match the size" in mismatch
    assert ["short of memory" in message for message in (mismatch, shortage)] == [False, True]
