"""Drafts that are copied from a request's own text, under graphs."""

import itertools
import json

import pytest
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from dspark_plugin.scheduler import Controller, Plan
from tests import copying
from tests.copying import NEW_TOKENS, SIZE, both_sources, copies_alone, every_kind, repeating
from tests.laws import SIGNIFICANCE, exact_law, skewed_prompt
from tests.support import linear_profile
from tests.vllm_engine.engines import UNIFORM, configure, counted, engine, leave_out_the_check, speculation
from tests.vllm_engine.test_sampling import p_value
from vllm_ext.worker._matching import Matcher
from vllm_ext.worker._step import WorkerSide

SYNC = {"async_scheduling": False}


def greedy(vllm):
    return lambda prompts, tokens, *stop: vllm.generate(
        prompts, SamplingParams(temperature=0, max_tokens=tokens, stop_token_ids=list(stop))
    )


@pytest.fixture
def outcomes(monkeypatch):
    found, observe = [], Controller.observe

    def noted(controller, outcome):
        lengths = outcome.lookups["copy"].lengths if outcome.lookups else []
        found.append({"accepted": outcome.accepted, "delivered": outcome.delivered, "copy_lengths": lengths})
        found[-1]["past_the_joins"] = copying.past_the_joins(outcome)
        observe(controller, outcome)

    monkeypatch.setattr(Controller, "observe", noted)
    return found


@pytest.mark.every_release
@pytest.mark.parametrize("mode", [{}, UNIFORM, SYNC], ids=["ragged", "uniform", "sync"])
def test_greedy_output_is_exact_in_every_kind_of_step(mode, steep, outcomes, monkeypatch):
    with engine(speculation("weak", options=steep), **mode) as vllm:
        for plan in (every_kind, copies_alone, both_sources):
            monkeypatch.setattr(Controller, "plan", plan())
            count = copying.check_exact_and_long(greedy(vllm), counted)
            assert plan is every_kind or count["replayed_steps"] >= count["steps"] - 3  # but for those that prefill
            check_no_empty_slot_is_counted(count)
        assert copying.most_accepted(outcomes) == SIZE
        copying.check_joins(outcomes)
        copying.check_ends_inside_a_copy(greedy(vllm))
        monkeypatch.setattr(Controller, "plan", copying.planning((False, 0.001, False)))  # slots, but no budget
        with counted() as count:
            greedy(vllm)([repeating()[0]["prompt_ids"][:8]], 8)
        assert count["plain_rounds"] > 0
        check_no_empty_slot_is_counted(count)


def check_no_empty_slot_is_counted(count):
    assert count["vllm:spec_decode_num_draft_tokens"] == count["proposed_tokens"]
    assert count["vllm:spec_decode_num_drafts"] == count["rounds"] - count["plain_rounds"]


def test_left_to_itself_it_copies_and_leaves_a_dear_draft_pass_out(tmp_path, outcomes, plugin_log):
    profile = linear_profile(tmp_path / "p.json", fixed=1, per_token=0.01, draft=1)
    with engine(speculation("weak", options={"profile": str(profile), "learn": False})) as vllm:
        manager, passes = vllm.runner.speculator.query_cudagraph_manager, []
        replay, manager.run_fullgraph = manager.run_fullgraph, lambda graph: (passes.append(1), replay(graph))[1]
        count = copying.check_exact_and_long(greedy(vllm), counted)
        assert len(passes) < count["steps"] / 2
        assert copying.most_accepted(outcomes) > copying.BLOCK
        outcomes.clear()
        copying.check_delivered(greedy(vllm), lambda: outcomes)
    assert "; copies of up to 15 tokens" in plugin_log[-1]


@pytest.mark.every_release
@pytest.mark.parametrize("mode", [{}, UNIFORM | SYNC], ids=["ragged", "uniform and sync"])
def test_on_short_answers_only_the_tokens_that_are_returned_count(mode, steep, outcomes, monkeypatch):
    with engine(speculation(options=steep), enable_prefix_caching=False, **mode) as vllm:
        monkeypatch.setattr(Controller, "plan", copies_alone())
        copying.check_a_copy_stops_at_a_stop_token(greedy(vllm), counted, lambda: outcomes)
        check_the_models_own_stop_token_ends_a_copy_unless_it_is_ignored(vllm, outcomes)
        monkeypatch.setattr(Controller, "plan", lambda controller, shape: Plan(budget=shape.max_drafts))
        _, count = copying.check_only_returned_tokens_count(
            lambda prompts: greedy(vllm)(prompts, NEW_TOKENS, copying.FULL_STOP), counted
        )
        assert count["vllm:spec_decode_num_accepted_tokens"] == count["accepted_tokens"]


def check_the_models_own_stop_token_ends_a_copy_unless_it_is_ignored(vllm, outcomes):
    for ignored in (False, True):
        outcomes.clear()
        vllm.generate([copying.ending_again()], SamplingParams(temperature=0, max_tokens=4, ignore_eos=ignored))
        assert copying.first_copys_length(outcomes) == (SIZE if ignored else 2)


def test_output_that_vllm_throws_away_is_no_gain(steep, monkeypatch):
    monkeypatch.setattr(Controller, "plan", both_sources())
    prompts, outputs = ([row[name] for row in repeating()] for name in ("prompt_ids", "output_ids"))
    with engine(speculation(options=steep)) as vllm, counted() as count:
        step, steps = vllm.llm.llm_engine.step, itertools.count(1)

        def resetting():
            if next(steps) % 4 == 0:
                vllm.core.scheduler.reset_prefix_cache(reset_running_requests=True)
            return step()

        vllm.llm.llm_engine.step = resetting
        assert greedy(vllm)(prompts, NEW_TOKENS) == outputs
    prefills = len(prompts) + count["vllm:num_preemptions"]  # each gives a token
    assert prefills > 2 * len(prompts)
    assert count["rounds"] + count["accepted_tokens"] == sum(map(len, outputs)) - prefills


@pytest.mark.parametrize("mode", [{}, UNIFORM], ids=["ragged", "uniform"])
def test_options_change_while_long_copies_are_in_flight(mode, tmp_path):
    profile = linear_profile(tmp_path / "p.json", fixed=1, per_token=0.01, draft=1)
    options = {"profile": str(profile), "learn": False, "control": True}
    changes = [{"copy": False}, {"policy": "cap-accept"}, {"budget_fraction": 0.5}, {"policy": "plain"}]
    prompts, outputs = ([row[name] for row in repeating()] for name in ("prompt_ids", "output_ids"))
    with engine(speculation("weak", options=options), **mode) as vllm, counted() as count:
        side, waiting = vllm.core.scheduler.dspark, []
        plan = side.plan

        def steer(change):
            assert "error" not in vllm.core.dspark_steer(json.dumps(change), True)

        def changing(step, requests):
            if waiting and any(len(block) == SIZE for block in step.scheduled_spec_decode_tokens.values()):
                steer(waiting.pop())
            plan(step, requests)

        side.plan = changing
        for change in changes:
            steer({"policy": "auto", "copy": True})
            assert greedy(vllm)(prompts, NEW_TOKENS) == outputs
            waiting.append(change)
            assert greedy(vllm)(prompts, NEW_TOKENS) == outputs
            assert not waiting
    assert count["controller_errors"] == 0


def answers(vllm):
    requests = [
        SamplingParams(temperature=0, max_tokens=40, repetition_penalty=1.05, frequency_penalty=0.1),
        SamplingParams(temperature=0, max_tokens=40, structured_outputs=StructuredOutputsParams(regex=r"[a-y .]{150}")),
        SamplingParams(temperature=0.3, max_tokens=40, seed=1),
        SamplingParams(temperature=1, top_k=2, max_tokens=40, seed=2),
        SamplingParams(temperature=0, max_tokens=None, ignore_eos=True),  # up to the context's end
    ]
    return vllm.generate([repeating()[3]["prompt_ids"]] * len(requests), requests)


@pytest.mark.parametrize("mode", [{}, UNIFORM], ids=["ragged", "uniform"])
def test_penalties_grammars_seeds_the_context_limit_and_preemption(mode, steep, monkeypatch):
    with engine(None, max_model_len=100) as vllm:
        wanted = answers(vllm)
    monkeypatch.setattr(Controller, "plan", every_kind())
    small = {"max_model_len": 100, "num_gpu_blocks_override": 16, "enable_prefix_caching": False}
    with engine(speculation("weak", options=steep), **small, **mode) as vllm, counted() as count:
        assert answers(vllm) == wanted
    assert count["vllm:num_preemptions"] > 0 == count["controller_errors"] < count["copied_accepted_tokens"]


@pytest.mark.every_release
@pytest.mark.parametrize("forgets", [False, True], ids=["as it is", "control"])
def test_sampled_output_keeps_its_law(forgets, steep, monkeypatch):
    """The control takes a copy for a draw from the drafter's law."""
    monkeypatch.setattr(Controller, "plan", every_kind())
    if forgets:
        leave_out_the_check(monkeypatch)
        monkeypatch.setattr(Matcher, "drawn_slots", property(lambda _: None, lambda *_: None), raising=False)
    with engine(speculation("weak", options=steep), max_num_seqs=64) as vllm, counted() as count:
        assert (p_value(vllm, skewed_prompt(1), exact_law(1)) < SIGNIFICANCE) == forgets
    assert 0 < count["copied_accepted_tokens"] < count["accepted_tokens"]


def test_one_requests_text_is_never_in_anothers_copies(steep, monkeypatch):
    story, other, secret = copying.strangers()
    drafts, blocks = {}, WorkerSide.make_blocks

    def noted(side, batch, *given, **more):
        made = blocks(side, batch, *given, **more)
        for request, tokens in zip(batch.req_ids, made.tolist(), strict=True):
            drafts.setdefault(int(request.split("-")[0]), set()).update(tokens)
        return made

    monkeypatch.setattr(WorkerSide, "make_blocks", noted)
    monkeypatch.setattr(Controller, "plan", copies_alone())
    with engine(speculation(options=steep), max_num_seqs=2) as vllm:
        # Beside the story, and then in the row that it has left.
        outputs = greedy(vllm)([story, other], NEW_TOKENS) + greedy(vllm)([other, other], NEW_TOKENS)
    assert drafts[0] & secret
    assert [drafts[at] & secret - set(outputs[at]) for at in (1, 2, 3)] == [set()] * 3


@pytest.mark.parametrize("mode", [{}, UNIFORM], ids=["ragged", "uniform"])
def test_no_batch_loses_a_graph_and_the_drafter_keeps_its_block(mode, steep):
    def graphs(copy):
        with engine(speculation(options=steep | {"copy": copy}), **mode) as vllm:
            speculator = vllm.runner.speculator
            own = [
                {(each.num_reqs, each.num_tokens) for each in manager.graphs}
                for manager in (vllm.runner.cudagraph_manager, speculator.query_cudagraph_manager)
            ]
            return *own, speculator.draft_logits.values.shape, vllm.core.vllm_config.num_lookahead_tokens

    (without, *same), (with_copies, *rest) = graphs(False), graphs(True)
    assert without <= with_copies
    assert same == rest


@pytest.mark.parametrize(
    ("spec", "slots"),
    [
        (speculation(), 15),
        (speculation(options={"copy": False}), 7),
        (speculation(options={"policy": "fixed"}), 7),
        (speculation(options={"policy": "cap-accept"}), 7),
        (speculation(enable_adaptive_verification=False), 7),
    ],
)
def test_only_a_launch_that_copies_is_widened(spec, slots):
    assert configure(spec).num_speculative_tokens == slots


def test_offline_the_series_come_with_vllms_own():
    def rounds():
        return sum(each.value for each in vllm.llm.get_metrics() if each.name == "dspark_rounds")

    with engine(speculation("weak")) as vllm, counted() as count:
        before = rounds()
        greedy(vllm)([repeating()[0]["prompt_ids"]], NEW_TOKENS)
        added, names = rounds() - before, {each.name for each in vllm.llm.get_metrics()}
    assert added == count["rounds"] > 0
    assert {"dspark_info", "vllm:generation_tokens"} <= names
