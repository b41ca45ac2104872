"""What `auto` learns and decides in the real engine."""

import numpy as np
import pytest
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from dspark_plugin.runtime.device import Backlog
from dspark_plugin.scheduler._controller import Controller
from dspark_plugin.scheduler.confidence._trace import load_trace
from tests.scenarios import PLANNED_PROMPTS, miscounted_rounds, pausing, reference_budgets
from tests.support import eventually, expected, linear_profile
from tests.vllm_engine.engines import EAGER, UNIFORM, counted, engine, speculation

ROWS = expected("weak")
PROMPTS, OUTPUTS = [row["prompt_ids"] for row in ROWS], [row["output_ids"] for row in ROWS]
SYNC = {"async_scheduling": False}


@pytest.fixture
def steps(monkeypatch):
    """Each step's shape and plan, and each outcome."""
    seen, plan, observe = {"plans": [], "outcomes": []}, Controller.plan, Controller.observe
    monkeypatch.setattr(
        Controller, "plan", lambda *args: (made := plan(*args), seen["plans"].append((args[1], made)))[0]
    )
    monkeypatch.setattr(Controller, "observe", lambda *args: (seen["outcomes"].append(args[1]), observe(*args)))
    return seen


@pytest.mark.parametrize("mode", [{}, SYNC, UNIFORM, UNIFORM | SYNC], ids=["async", "sync", "uniform", "uniform-sync"])
def test_it_learns_and_changes_no_token(mode, steep, steps, monkeypatch):
    caught_up, begin = [], Backlog.begin
    monkeypatch.setattr(Backlog, "begin", lambda *args: (wrote := begin(*args), caught_up.append(wrote))[0])
    with engine(speculation("weak", options=steep | {"learn": True}), **mode) as vllm, counted() as count:
        caught_up.clear()
        assert vllm.generate(PROMPTS) == OUTPUTS
        assert [vllm.generate([prompt])[0] for prompt in PROMPTS[:3]] == OUTPUTS[:3]
        timed = vllm.controller.live_cost.steps
    assert count["controller_errors"] == 0 < count["plain_rounds"] < count["rounds"]
    assert not any(map(miscounted_rounds, steps["outcomes"]))
    assert count["proposed_tokens"] == sum(each.proposed.sum() for each in steps["outcomes"])
    assert count["proposed_tokens"] == count["vllm:spec_decode_num_draft_tokens"]
    # A step that also catches up on the drafter's cache says nothing of its own cost.
    assert timed > 0.8 * (len(steps["plans"]) - sum(caught_up))


def test_the_same_rounds_give_the_plans_that_they_give_anywhere(tmp_path, steps):
    """The SGLang adapter is held to the same list."""
    profile = linear_profile(tmp_path / "p.json", fixed=0.04, per_token=0.002, draft=1e-6)
    with engine(
        speculation("weak", options={"profile": str(profile), "learn": False, "copy": False}), **SYNC, **EAGER
    ) as vllm:
        for prompt in PLANNED_PROMPTS:
            vllm.generate([prompt])
    assert [plan.budget for shape, plan in steps["plans"] if shape.blocks] == reference_budgets(profile)


def test_after_a_pause_the_drafter_is_as_if_it_had_never_stopped(steep, steps, monkeypatch):
    until, runs = 0, []
    monkeypatch.setattr(Controller, "plan", pausing(lambda shape: shape.context_tokens < until))
    with engine(speculation(options=steep), enable_prefix_caching=False, **SYNC) as vllm:
        for until in (0, len(PROMPTS[0]) + 19):  # noqa: B007
            steps["outcomes"].clear()
            assert vllm.generate(PROMPTS[:1]) == OUTPUTS[:1]
            runs.append([outcome.confidence_logits for outcome in steps["outcomes"] if len(outcome.proposed)])
    unbroken, paused = runs
    assert paused[:20] == [None] * 20
    assert np.array(paused[20:]) == pytest.approx(np.array(unbroken[20:]), abs=0.05)


def test_each_kind_of_request_is_told_apart_and_recorded(steep, tmp_path, steps):
    grammar = StructuredOutputsParams(regex=r"([0-9]{2}, ){9}")
    kinds = [{"temperature": 0}, {"temperature": 1}, {"temperature": 0, "structured_outputs": grammar}]
    with engine(speculation(options=steep | {"trace": str(tmp_path / "t.jsonl")})) as vllm:
        rounds = []
        for kind in kinds:
            with counted() as count:
                vllm.generate(PROMPTS[:2], SamplingParams(max_tokens=16, **kind))
            rounds.append(count["rounds"])
            assert steps["plans"][-1][0].sampled == kind["temperature"]
    eventually(lambda: (tmp_path / "t.jsonl").read_text().count('"logits"') == sum(rounds))
    assert np.bincount(load_trace(tmp_path / "t.jsonl").kinds).tolist() == rounds


def test_what_it_learned_starts_the_next_server_with_the_same_set_up(profile_cache, plugin_log):
    with engine(speculation("weak")) as vllm:
        for prompt in PROMPTS[:4]:
            vllm.generate([prompt])
    eventually(lambda: list(profile_cache.glob("*.json")))
    for drafter, flags, costs in [
        ("weak", {}, "from"),
        ("markov", {}, "timed"),
        ("weak", {"dtype": "bfloat16"}, "timed"),
    ]:
        plugin_log.clear()
        with engine(speculation(drafter), max_num_seqs=1, **flags):
            assert f"costs {costs} " in plugin_log[-1]


def test_a_floor_that_no_batch_meets_admits_one_request_at_a_time(steep, steps):
    with engine(speculation("weak", options=steep | {"min_user_tokens_per_s": 1e9})) as vllm:
        vllm.generate(PROMPTS[:1])
        assert vllm.generate(PROMPTS[:4]) == OUTPUTS[:4]
    assert max(shape.requests for shape, _ in steps["plans"]) == 1
