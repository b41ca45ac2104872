"""The rules that keep the step path safe on a GPU, checked in the real engine."""

import functools
import itertools
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from vllm import SamplingParams
from vllm.distributed.parallel_state import GroupCoordinator
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.engine.core import EngineCore
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.worker.gpu import kv_connector

from dspark_plugin.runtime.device._clock import _HostEvent
from dspark_plugin.scheduler import Sources, allocate, survival
from dspark_plugin.scheduler._controller import Controller
from tests.step_counts import check_step_counts
from tests.support import expected, write_json
from tests.syncs import SyncWatch, buffers
from tests.vllm_engine.engines import UNIFORM, counted, engine, speculation
from vllm_ext.worker._step import WorkerSide

ROWS = expected()
PROMPTS, OUTPUTS = [row["prompt_ids"] for row in ROWS], [row["output_ids"] for row in ROWS]


@contextmanager
def watching(vllm):
    side = getattr(vllm.runner, "dspark", None)
    watch = SyncWatch(
        [ring._slots.data_ptr() for ring in (side._lengths_ring, side.device_step._notes_ring)] if side else []
    )

    def waited(*args, **kwargs):
        watch.note("synchronize")

    with pytest.MonkeyPatch.context() as patch, watch:
        # On a CPU every event's and stream's `synchronize` is a no-op. Make them all report.
        for placeholder in (torch.cuda.Event, torch.cuda.Stream):
            patch.setattr(
                placeholder, "synchronize", property(lambda self: waited, lambda self, value: None), raising=False
            )
        patch.setattr(torch.accelerator, "synchronize", waited)
        patch.setattr(torch.cuda, "synchronize", waited)
        yield watch.syncs


@functools.cache
def stock_syncs(**mode):
    with engine(speculation(), env={"DSPARK_PLUGIN": "off"}, **mode) as vllm, watching(vllm) as syncs:
        vllm.generate(PROMPTS)
    assert ("vllm.v1.worker.gpu.async_utils", "synchronize") in syncs, "the watch should see vLLM wait for its tokens"
    return set(syncs)


def violations(vllm, allowed):
    before, moved = buffers(vllm.runner.dspark), set()
    assert len(before) >= 5
    step = vllm.core.step_fn

    def checked_step():
        result = step()
        moved.update(key for key, _ in buffers(vllm.runner.dspark).items() ^ before.items())
        return result

    vllm.core.step_fn = checked_step
    with watching(vllm) as syncs:
        assert vllm.generate(PROMPTS) == OUTPUTS
    return moved | (set(syncs) - allowed)


@pytest.mark.parametrize("mode", [{}, {"async_scheduling": False}, UNIFORM], ids=["ragged", "sync", "uniform"])
@pytest.mark.parametrize("policy", ["auto", "cap-accept"])
def test_no_sync_is_added_and_no_buffer_replaced(policy, mode, steep):
    allowed = stock_syncs(**mode)
    with engine(speculation(options=steep | {"policy": policy, "learn": True}), **mode) as vllm:
        assert violations(vllm, allowed) == set()


@pytest.mark.parametrize(
    ("fault", "caught"),
    [
        (lambda side: side._blocks.sum().item(), (__name__, "item")),
        (lambda side: side.device_step._notes_ring._slots[0].copy_(side.device_step._notes), (__name__, "copy_")),
        (lambda side: torch.cuda.Stream().synchronize(), (__name__, "synchronize")),
        (
            lambda side: setattr(side.device_step, "_matched", side.device_step._matched.clone()),
            ("device_step", "_matched"),
        ),
    ],
    ids=["read", "blocking-copy", "wait", "new-buffer"],
)
def test_the_check_catches_a_fault(fault, caught, steep, monkeypatch):
    allowed, begin = stock_syncs(), WorkerSide.begin
    monkeypatch.setattr(WorkerSide, "begin", lambda side, plan: (fault(side), begin(side, plan)))
    with engine(speculation(options=steep)) as vllm:
        assert violations(vllm, allowed) == {caught}


def test_an_exception_in_the_requests_shifts_fails_no_request(steep, monkeypatch):
    monkeypatch.setattr(Sources, "shifts", lambda *args: 1 / 0)
    with engine(speculation(options=steep)) as vllm, counted() as count:
        assert vllm.generate(PROMPTS[:2]) == OUTPUTS[:2]
    assert count["controller_errors"] > 0


@pytest.mark.parametrize("mode", [{}, UNIFORM], ids=["ragged", "uniform"])
@pytest.mark.parametrize("method", ["plan", "observe"])
def test_an_exception_in_the_controller_fails_no_request(method, mode, steep, monkeypatch, plugin_log):
    with engine(speculation(options=steep), **mode) as vllm, counted() as count:
        monkeypatch.setattr(Controller, method, lambda *args: 1 / 0)
        assert vllm.generate(PROMPTS) == OUTPUTS
    assert count["controller_errors"] > 10
    assert count["verified_tokens"] == count["proposed_tokens"]
    assert sum("controller failed" in message for message in plugin_log) == 1


def test_the_device_cuts_blocks_as_the_core_says(tmp_path, steep, monkeypatch):
    """Every budget is the controller's, and is spent on the best slots by calibrated survival."""
    content = {"format": "dspark-calibration", "version": 1, "scale": [0.5, 0.3] * 4, "bias": [1, -1, 0, 0.5] * 2}
    options = steep | {"copy": False, "calibration": str(write_json(tmp_path / "c.json", content))}
    budgets, outcomes = [], []
    plan, observe = Controller.plan, Controller.observe
    monkeypatch.setattr(Controller, "plan", lambda *args: (made := plan(*args), budgets.append(made.budget))[0])
    monkeypatch.setattr(Controller, "observe", lambda self, seen: (outcomes.append(seen), observe(self, seen)))
    with engine(speculation(options=options), async_scheduling=False) as vllm:
        assert vllm.generate(PROMPTS) == OUTPUTS
        calibration = vllm.controller.sources.drafter.calibration
    calibration_mattered = ragged = False
    for budget, outcome in zip(budgets, outcomes, strict=True):
        if outcome.confidence_logits is None:  # a prefill
            continue
        survivals = survival(calibration.confidences(outcome.confidence_logits))

        def gain(lengths, survivals=survivals):
            return survivals[np.arange(7) < lengths[:, None]].sum()

        assert outcome.verify_lens.sum() == budget
        assert gain(outcome.verify_lens) == pytest.approx(gain(allocate(survivals, budget)), abs=1e-4)
        uncalibrated = allocate(survival(1 / (1 + np.exp(-outcome.confidence_logits))), budget)
        calibration_mattered |= gain(uncalibrated) < gain(outcome.verify_lens) - 1e-2
        ragged |= np.ptp(outcome.verify_lens) > 1
    assert calibration_mattered
    assert ragged


@pytest.mark.parametrize("async_scheduling", [True, False], ids=["async", "sync"])
@pytest.mark.parametrize("mode", [{}, UNIFORM], ids=["ragged", "uniform"])
def test_the_placeholders_of_a_request_that_joins_from_the_cache_are_no_drafts(mode, async_scheduling, monkeypatch):
    row = next(row for row in ROWS if len(row["output_ids"]) > 60)
    whole = row["prompt_ids"] + row["output_ids"]
    prompt, params = whole[:33], SamplingParams(temperature=0, max_tokens=8)  # two cache blocks and a token
    steps, plan = [], Controller.plan
    monkeypatch.setattr(Controller, "plan", lambda *args: (steps.append(args[1]), plan(*args))[1])
    with engine(speculation(options={"budget_fraction": 0.5}), async_scheduling=async_scheduling, **mode) as vllm:
        vllm.generate([prompt], params)
        steps.clear()
        with counted() as count:
            assert vllm.generate([prompt] * 2, params) == [whole[33:41]] * 2
    assert count["vllm:prefix_cache_hits"] == 64
    assert (steps[0].anchors, steps[0].blocks, steps[0].max_drafts, steps[0].prefill_tokens) == (2, 0, 0, 0)
    assert count["vllm:spec_decode_num_drafts"] == count["rounds"]


@pytest.mark.parametrize("gap", ["idle", "paused"])
def test_time_in_which_the_engine_stood_still_is_no_steps_time(gap, steep, monkeypatch):
    """By a clock of the test's own, on which only the gap takes any time."""
    now, timed, observe = [0.0], [], Controller.observe
    monkeypatch.setattr(_HostEvent, "record", lambda event: setattr(event, "_seconds", now[0]))
    monkeypatch.setattr(Controller, "observe", lambda *args: (timed.extend(args[1].timed), observe(*args)))
    with engine(speculation(options=steep), async_scheduling=False) as vllm:
        step, steps = vllm.llm.llm_engine.step, itertools.count()

        def pausing():
            if gap == "paused" and next(steps) % 4 == 3:
                vllm.core.scheduler.set_pause_state(PauseState.PAUSED_ALL)
                now[0] += 60
                vllm.core.scheduler.set_pause_state(PauseState.UNPAUSED)
            return step()

        vllm.llm.llm_engine.step = pausing
        for _ in range(3):
            now[0] += 60 * (gap == "idle")
            vllm.generate([PROMPTS[0][:1]], SamplingParams(temperature=0, max_tokens=24, ignore_eos=True))
    assert len(timed) > 6
    assert {sample.seconds for sample in timed} == {0}


def test_ranks_exchange_nothing_unless_blocks_are_cut(steep, monkeypatch):
    sent, broadcast = [], GroupCoordinator.broadcast
    monkeypatch.setattr(
        GroupCoordinator, "broadcast", lambda *args, **more: (sent.append(1), broadcast(*args, **more))[1]
    )
    for options, cuts in (({"policy": "fixed"}, False), ({"policy": "cap-accept"}, True)):
        with engine(speculation(options=steep | options)) as vllm:
            sent.clear()
            assert vllm.generate(PROMPTS[:4]) == OUTPUTS[:4]
        assert bool(sent) == cuts


def test_the_ranks_group_is_opened_before_the_kv_cache_is_sized_even_by_a_rank_with_no_buffers(monkeypatch):
    events, broadcast, size = [], GroupCoordinator.broadcast, EngineCore._initialize_kv_caches
    monkeypatch.setattr(
        GroupCoordinator, "broadcast", lambda *args, **more: (events.append("broadcast"), broadcast(*args, **more))[1]
    )
    monkeypatch.setattr(EngineCore, "_initialize_kv_caches", lambda *args: (events.append("sized"), size(*args))[1])
    monkeypatch.setattr(WorkerSide, "__init__", lambda *args: torch.empty(2**60))
    with engine(speculation()):
        assert events[:2] == ["broadcast", "sized"]


def test_an_output_that_a_kv_connector_wraps_still_carries_its_rounds(monkeypatch):
    checksums = SimpleNamespace(copy_event=torch.cuda.Event())
    with engine(speculation(options={"budget_fraction": 0.5})) as vllm, counted() as count:

        def wrap(output):
            return (
                kv_connector.AsyncKVChecksumOutput(output, checksums)
                if isinstance(output, AsyncModelRunnerOutput)
                else output
            )

        monkeypatch.setattr(vllm.runner.kv_connector, "add_kv_checksums", wrap)
        assert vllm.generate(PROMPTS[:4]) == OUTPUTS[:4]
    assert 0 < count["verified_tokens"] < count["proposed_tokens"]
    assert count["replayed_steps"] == count["steps"]


def test_a_steady_step_keeps_to_its_counts():
    check_step_counts("vllm", outside_graphs=12, kernels=40, python_calls=340)
