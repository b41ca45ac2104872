"""How a server's controller starts, and the files that it keeps."""

import dataclasses
import json
import threading
import time

import numpy as np
import pytest
import torch

from dspark_plugin._errors import InputError
from dspark_plugin._options import Options
from dspark_plugin.confidence._trace import load_trace
from dspark_plugin.cost._fit import StepSample
from dspark_plugin.cost._profile import load_profile
from dspark_plugin.scheduler._controller import Drafting
from dspark_plugin.scheduler._step import Outcome, Plan, StepShape, untimed_sample
from dspark_plugin.serving import _keeper
from dspark_plugin.serving._cache import Key, fingerprint
from dspark_plugin.serving._device import Calibrator, StepClock, _HostEvent
from dspark_plugin.serving._start import Settings, start_controller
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
SHAPE = StepShape(requests=4, anchors=4, blocks=4, max_drafts=12, context_tokens=400)


@pytest.fixture(autouse=True)
def short_pause(monkeypatch):
    monkeypatch.setattr(_keeper, "PAUSE_SECONDS", 0.02)


def start(key=KEY, **options):
    settings = Settings.read(Options.parse(options), key.block_size)
    return start_controller(settings, key, ragged=True, drafting=Drafting.AT_START, buckets=())


def serve(guard, steps=150):
    """A step takes 10 ms, 2 ms a token and 5 ms to draft. The head is sure of drafts that are never accepted."""
    for _ in range(steps):
        plan = guard.plan(SHAPE)
        sample = untimed_sample(SHAPE, plan, drafted=plan.draft)
        outcome = Outcome(
            proposed=np.full(4, 3 * plan.draft),
            verify_lens=np.bincount(np.arange(plan.budget) % 4, minlength=4),
            accepted=np.zeros(4, int),
            confidence_logits=np.full((4, 3), 2.0) if plan.draft else None,
            timed=[dataclasses.replace(sample, seconds=0.01 + 0.002 * sample.tokens + 0.005 * plan.draft)],
        )
        guard.observe(outcome)
    assert guard.errors == 0


def wait_for_files():
    for thread in threading.enumerate():
        if thread.name == "dspark-keeper":
            thread.join(30)


def learned():
    serve(start()[0])
    wait_for_files()
    return KEY.path


def test_what_is_learned_is_saved_and_starts_the_next_server(profile_cache):
    assert "costs assumed" in start()[1]
    assert list(profile_cache.iterdir() if learned() else []) == [KEY.path]
    guard, line = start()
    assert f"costs from {KEY.path}" in line
    assert guard.controller.cost.seconds(requests=4, tokens=8, context_tokens=400) == pytest.approx(0.031, rel=0.05)
    assert guard.controller.calibration.confidences(np.full((1, 3), 2.0))[0, 0] < 0.2


@pytest.mark.parametrize("field", [field.name for field in dataclasses.fields(Key)])
def test_another_set_up_does_not_reuse_it_even_by_name(field, caplog):
    path, other = learned(), dataclasses.replace(KEY, **{field: 5 if field == "block_size" else "other"})
    assert "costs assumed" in start(other)[1]
    assert "Ignoring" not in caplog.text
    assert "costs assumed" in start(other, profile=path)[1]
    assert f"was learned with {field} " in caplog.text


@pytest.mark.parametrize("damage", [lambda text: text[:90], lambda text: "", lambda text: text.replace('"at"', '"to"')])
@pytest.mark.parametrize("named", [False, True])
def test_a_corrupt_profile_is_ignored_with_a_warning_and_replaced(damage, named, caplog):
    path = learned()
    path.write_text(damage(path.read_text()))
    assert "costs assumed" in start(**{"profile": path} if named else {})[1]
    assert f"Ignoring a profile: {path}" in caplog.text
    with pytest.raises(InputError):  # with nothing to learn from, the file was the only source
        start(profile=path, learn=False)
    assert load_profile(learned()).key == KEY.as_text()


def test_a_model_is_never_taken_for_a_measurement(caplog):
    assert "costs assumed" in start(profile=ROOT / "sps_profiles/qwen3-8b_roofline_b200.json")[1]
    assert "not a measurement" in caplog.text


def test_a_cache_that_cannot_be_written_does_no_harm(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()  # even root cannot make a folder under a file
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    guard, _ = start()
    for _ in range(2):
        serve(guard)
        wait_for_files()
    assert caplog.text.count("Cannot write") == 1


def test_two_servers_at_once_leave_a_whole_profile_at_every_moment(profile_cache, caplog):
    path, guards = learned(), [start()[0] for _ in range(2)]
    for guard in guards:
        serve(guard)
    writers = [threading.Thread(target=lambda g=guard: [g._watchers[0].write() for _ in range(40)]) for guard in guards]
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        assert load_profile(path).key == KEY.as_text()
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


def test_a_trace_goes_on_across_starts_and_stops_at_its_limit(tmp_path, monkeypatch):
    path, rounds = tmp_path / "t.jsonl", []
    for _ in range(2):
        serve(start(trace=path, policy="fixed")[0], 10)
        wait_for_files()
        path.write_text(path.read_text() + '{"logits": [1.0, ')  # as a server that is killed leaves it
        rounds.append(len(load_trace(path).logits))
    assert rounds == [40, 80]
    assert json.loads(path.read_text().splitlines()[1]) == {
        "logits": [2] * 3,
        "verified": 3,
        "accepted": 0,
        "kind": "greedy",
    }
    monkeypatch.setattr(_keeper, "MAX_RECORDED_BYTES", 10_000)
    serve(start(trace=path, policy="fixed")[0], 500)
    wait_for_files()
    assert 10_000 <= path.stat().st_size < 10_500


def test_a_trace_is_not_written_over_another_file(tmp_path):
    (path := tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="is not a trace"):
        start(trace=path)
    assert path.read_text() == "mine"


def test_a_step_that_is_mostly_prefill_is_no_sample():
    assert untimed_sample(dataclasses.replace(SHAPE, prefill_tokens=500), Plan(budget=12), drafted=True) is None
    assert untimed_sample(dataclasses.replace(SHAPE, prefill_tokens=2), Plan(budget=12), drafted=True).tokens == 18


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
    for _ in range(10):  # with no reader, it reuses its events
        clock.mark(None)
    assert len(clock._marks) + len(clock._free) == 4


def test_the_device_calibrates_as_the_controller_does():
    rng, controller = np.random.default_rng(0), start()[0].controller
    controller.calibration.restart_from(rng.random((3, 2, 3)))
    logits, kinds = rng.choice([-np.inf, -2, 0.5, 3, np.nan], (8, 3)), rng.integers(0, 3, 8)
    calibrate = Calibrator(slots=2, requests=16, block_size=3, device=torch.device("cpu"))
    found = calibrate(torch.tensor(logits, dtype=torch.float32), controller.calibration.table, kinds)
    assert found.numpy() == pytest.approx(controller.calibration.confidences(logits, kinds), abs=1e-6)
