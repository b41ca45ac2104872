"""The rules that keep the step path safe on a GPU, and that make it the same as vLLM's."""

import functools
import os

import numpy as np
import pytest
import torch

from dspark_plugin.scheduler import Sources, allocate, survival
from dspark_plugin.scheduler._controller import Controller
from dspark_plugin.scheduler.confidence._calibration import load_calibration
from tests import sparing
from tests.scenarios import PLANNED_PROMPTS, pausing, reference_budgets
from tests.sglang_engine import spies
from tests.sglang_engine.servers import EAGER, NO_OVERLAP, note, server, speculation
from tests.step_counts import check_step_counts
from tests.support import expected, linear_profile, write_json
from tests.syncs import SyncWatch, buffers

ROWS = expected()
PROMPTS, OUTPUTS = [row["prompt_ids"] for row in ROWS], [row["output_ids"] for row in ROWS]
STEEP_TABLE = {"sample_batch_tokens": [1, 4, 16, 64], "sample_steps_per_sec": [170, 80, 28, 8], "max_batch_tokens": 64}
# The plan, and results that SGLang has already brought to the host. On a device these would raise, not wait.
HOST_ARRAYS = ("sglang_ext.scheduler._scheduling", "numpy")
# Calls of SGLang's ragged mode that look like waits and are none, or are made once for each number of requests.
HARMLESS = {
    ("sglang.srt.speculative.ragged_verify", "tensor"),  # the layout of whole blocks, which it keeps
    ("sglang.srt.speculative.dspark_components.dspark_planner", "to"),  # from the device to the device
    *(("sglang.srt.speculative.dspark_components.dspark_verify", name) for name in ("tensor", "__int__")),  # host lists
    *(("sglang.srt.utils.device", name) for name in ("tensor", "to")),  # through pinned memory, if there is a GPU
}


def watch_steps(fault=None):
    from sglang.srt.managers.scheduler import Scheduler

    loop = Scheduler.run_event_loop

    def watched_loop(scheduler):
        side = getattr(vars(scheduler).get("dspark"), "worker_side", None)
        watch = SyncWatch([side.device._notes_ring._slots.data_ptr()] if side else [])
        before, process = buffers(side) if side else {}, scheduler.process_batch_result
        assert side is None or len(before) >= 5

        def checked(batch, result):
            if fault:
                FAULTS[fault](side)
            process(batch, result)
            moved = [path for path, _ in (buffers(side) if side else {}).items() ^ before.items()]
            note("violations", found=[*watch.syncs, *moved])

        scheduler.process_batch_result = checked
        torch.cpu.synchronize = lambda *args: watch.note("synchronize")
        with watch:
            loop(scheduler)

    Scheduler.run_event_loop = watched_loop


FAULTS = {
    "item": lambda side: side.zero_logits.sum().item(),
    "_stop_tokens": lambda side: setattr(side.device, "_stop_tokens", side.device._stop_tokens.clone()),
}


def violations(*flags, fault=None, env=None, more=()):
    watching = [*more, functools.partial(watch_steps, fault)]
    # SGLang reads some figures only when it logs, which must not hang on how many steps a run takes.
    with server(*flags, "--decode-log-interval=1", env=env, spies=watching) as sglang:
        assert sglang.generate(PROMPTS) == OUTPUTS
        found = {tuple(found) for row in sglang.notes("violations") for found in row["found"]}
    # On a GPU these modules launch kernels. What they do on a CPU is their reference for them.
    return {
        each for each in found if not each[0].startswith(("sglang.kernels.", "dspark_plugin.runtime.device.kernels."))
    }


@functools.cache
def allowed(*flags, more):
    """What stock SGLang does with the same flags, and so with whole blocks."""
    syncs = violations(*speculation(), *flags, env={"DSPARK_PLUGIN": "off"}, more=more)
    assert any(name == "tolist" for _, name in syncs)
    return syncs | HARMLESS | {HOST_ARRAYS}


def as_with_a_drafter_on_flashinfer():
    spies.once_started(lambda scheduler: setattr(scheduler.future_map, "needs_cpu_seq_lens", True))


@pytest.mark.parametrize(
    ("policy", "flags", "more"),
    [
        ("auto", [], ()),
        ("cap-accept", [], ()),
        ("auto", [NO_OVERLAP], ()),
        ("auto", [], (as_with_a_drafter_on_flashinfer,)),
        ("auto", ["--cuda-graph-max-bs-decode=2"], ()),
    ],
    ids=["auto", "cap-accept", "no overlap", "lengths on the host", "past the largest graph"],
)
def test_no_sync_is_added_and_no_buffer_replaced(policy, flags, more, steep):
    ours = *speculation(policy=policy, profile=steep["profile"]), *flags
    plain = [spies.plain_every_third_step] * (policy == "auto")
    assert violations(*ours, more=[*more, *plain]) - allowed(*flags, more=more) == set()


def resting_by_turns():
    Controller.plan = sparing.resting_by_turns(drafts_ahead=False)


def test_nor_where_requests_rest():
    assert violations(*speculation(), more=[resting_by_turns]) - allowed(more=()) == set()


@pytest.mark.parametrize("fault", FAULTS)
def test_the_check_catches_a_fault(fault, steep):
    assert [found[-1] for found in violations(*speculation(**steep), fault=fault) - allowed(more=())] == [fault]


def break_controller():
    Controller.plan = Controller.observe = lambda *args: 1 / 0


def test_an_exception_in_the_controller_fails_no_request():
    with server(*speculation(), spies=[break_controller]) as sglang:
        with sglang.counted() as count:
            assert sglang.generate(PROMPTS) == OUTPUTS
        assert sglang.log().count("controller failed") == 1
    assert count["controller_errors"] > 10
    assert count["verified_tokens"] == count["proposed_tokens"]


def break_shifts():
    Sources.shifts = lambda *args: 1 / 0


def test_an_exception_in_the_requests_shifts_fails_no_request(steep):
    with server(*speculation(**steep), env=EAGER, spies=[break_shifts]) as sglang, sglang.counted() as count:
        assert sglang.generate(PROMPTS[:2]) == OUTPUTS[:2]
    assert count["controller_errors"] > 0


def test_sglangs_own_files_are_honoured_and_the_device_cuts_blocks_as_the_core_says(tmp_path):
    table, sts = (
        write_json(tmp_path / "t.json", STEEP_TABLE),
        write_json(tmp_path / "s.json", {"temperatures": [9, 0.3] * 4}),
    )
    flags = *speculation(sps_table_path=table, confidence_sts_path=sts, learn=False, copy=False), NO_OVERLAP
    with server(*flags, spies=[spies.on_controller]) as sglang:
        assert sglang.generate(PROMPTS) == OUTPUTS
        assert f"costs from {table}, calibrated by {sts}" in sglang.startup_line
        steps = list(zip(sglang.notes("plan"), sglang.notes("outcome"), strict=True))
    calibration_mattered = ragged = False
    for plan, outcome in steps:
        if "confidence_logits" not in outcome:
            continue
        logits, lengths = np.array(outcome["confidence_logits"]), np.array(outcome["verify_lens"])
        survivals = survival(load_calibration(sts, 7).confidences(logits))

        def gain(lengths, survivals=survivals):
            return survivals[np.arange(7) < lengths[:, None]].sum()

        assert lengths.sum() == plan["budget"]
        assert gain(lengths) == pytest.approx(gain(allocate(survivals, plan["budget"])), abs=1e-4)
        calibration_mattered |= (
            gain(allocate(survival(1 / (1 + np.exp(-logits))), plan["budget"])) < gain(lengths) - 1e-2
        )
        ragged |= np.ptp(lengths) > 1
    assert calibration_mattered
    assert ragged


def test_the_same_rounds_give_the_plans_that_they_give_anywhere(tmp_path):
    """The vLLM adapter is held to the same list."""
    profile = linear_profile(tmp_path / "p.json", fixed=0.04, per_token=0.002, draft=1e-6)
    flags = *speculation("weak", profile=profile, learn=False, copy=False, tree=False), NO_OVERLAP
    with server(*flags, env=EAGER, spies=[spies.on_controller]) as sglang:  # the reference decoder has no buckets
        for prompt in PLANNED_PROMPTS:
            sglang.generate([prompt])
        assert [plan["budget"] for plan in sglang.notes("plan")] == reference_budgets(profile)


def pause_the_second_request():
    lengths = []

    def paused(shape):
        lengths.append(shape.context_tokens)
        return lengths.count(lengths[0]) == 2 and shape.context_tokens < lengths[0] + 20

    Controller.plan = pausing(paused)


def test_after_a_pause_the_drafter_is_as_if_it_had_never_stopped():
    """Without graphs, since with them one request's whole block is verified whatever the budget."""
    watching = [pause_the_second_request, spies.on_controller]
    with server(*speculation(), NO_OVERLAP, "--disable-radix-cache", env=EAGER, spies=watching) as sglang:
        assert [sglang.generate(PROMPTS[:1])[0] for _ in range(2)] == OUTPUTS[:1] * 2
        logits = [outcome.get("confidence_logits") for outcome in sglang.notes("outcome")]
    unbroken, paused = logits[: len(logits) // 2], logits[len(logits) // 2 :]
    assert paused[:20] == [None] * 20
    assert np.array(paused[20:]) == pytest.approx(np.array(unbroken[20:]), abs=1e-3)


def skew_the_second_rank():
    """Its clock runs wild, and its confidences are a little off."""
    import msgspec

    from dspark_plugin.runtime.device import _clock
    from sglang_ext.worker._layout import VerifyPlanner

    record, layout = _clock._HostEvent.record, VerifyPlanner.schedule_layout

    def skewed_record(event):
        record(event)
        event._seconds += torch.distributed.get_rank() * os.urandom(1)[0]

    def skewed_logits(proposer, proposal):
        noise = torch.distributed.get_rank() * np.random.default_rng().normal(size=proposal.confidence_raw.shape)
        return msgspec.structs.replace(proposal, confidence_raw=proposal.confidence_raw + torch.from_numpy(noise))

    def noted_layout(planner, **given):
        made = layout(planner, **given)
        lengths = [] if made is None else made.verify_lens.tolist()  # a plain step has graphs of its own, and no layout
        note(f"rank {torch.distributed.get_rank()}", draft=planner.dspark.step.planned.plan.draft, lengths=lengths)
        return made

    _clock._HostEvent.record, VerifyPlanner.schedule_layout = skewed_record, noted_layout
    spies.after_each_draft_pass(skewed_logits)


def test_two_ranks_follow_one_plan_down_to_an_empty_batch():
    with server(*speculation("weak"), "--tp-size=2", spies=[skew_the_second_rank]) as sglang:
        with sglang.counted() as count:
            assert [sglang.generate(PROMPTS) for _ in range(2)] == [OUTPUTS] * 2
        first, second = ([(row["draft"], row["lengths"]) for row in sglang.notes(f"rank {rank}")] for rank in (0, 1))
    assert abs(len(first) - len(second)) <= 1
    assert first[: len(second)] == second[: len(first)]
    assert {draft for draft, _ in first} == {True, False}
    assert any(len(set(lengths)) > 1 for _, lengths in first)
    assert count["replayed_steps"] == count["steps"] > 0


def test_a_floor_that_no_batch_meets_admits_one_request_at_a_time():
    with server(*speculation(min_user_tokens_per_s=1e9), spies=[spies.on_controller]) as sglang:
        sglang.generate(PROMPTS[:1])
        assert sglang.generate(PROMPTS) == OUTPUTS
        assert max(plan["requests"] for plan in sglang.notes("plan")) == 1


def test_a_steady_step_keeps_to_its_counts():
    """Most of these launches are SGLang's own for a ragged batch, which by default it does not take."""
    check_step_counts("sglang", outside_graphs=30, kernels=52, python_calls=380)
