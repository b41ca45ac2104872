"""The path that GPUs run: vLLM's own graphs, captured and replayed on the stand-in."""

import itertools
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file
from vllm import SamplingParams

from dspark_plugin.cpu._graph import CaptureError, Graph
from dspark_plugin.cpu._metadata import ReplayError
from dspark_plugin.scheduler._controller import Controller
from dspark_plugin.scheduler._step import Plan
from tests.laws import NEW_TOKENS, SIGNIFICANCE, exact_law, skewed_prompt
from tests.support import PAIRS, chi_square, expected
from tests.vllm_engine.engines import EAGER, UNIFORM, counted, engine, speculation
from vllm_ext.models import _heads

ROWS = expected()
PROMPTS, OUTPUTS = [row["prompt_ids"] for row in ROWS], [row["output_ids"] for row in ROWS]
# Three requests are padded, and twelve with their blocks are past the largest graph.
GRAPHS = {"max_num_seqs": 12}
LOADS = 1, 3, 8, 12
MODES = pytest.mark.parametrize("mode", [{}, UNIFORM], ids=["ragged", "lora"])
POLICIES = pytest.mark.parametrize("options", [{}, {"budget_fraction": 0.5}], ids=["auto", "fixed"])


def at(concurrency, vllm, prompts=PROMPTS, params=None):
    params = params or [SamplingParams(temperature=0, max_tokens=96)] * len(prompts)
    turns = [slice(first, first + concurrency) for first in range(0, len(prompts), concurrency)]
    return [output for turn in turns for output in vllm.generate(prompts[turn], params[turn])]


@pytest.fixture
def plain_every_third_step(monkeypatch):
    plan, steps = Controller.plan, itertools.count()

    def interleaved(controller, shape):
        made = plan(controller, shape)
        return Plan(budget=made.budget, length=made.length, draft=next(steps) % 3 > 0)

    monkeypatch.setattr(Controller, "plan", interleaved)


def all_replayed(count, options, mode):
    """Left alone, `fixed` takes no plain step, so with one length it has no graph for those."""
    return (
        count["replayed_steps"] > 0.5 * count["steps"]
        if options and mode
        else count["replayed_steps"] == count["steps"]
    )


@pytest.mark.every_release
@MODES
@POLICIES
def test_greedy_output_at_every_load(options, mode, steep, plain_every_third_step):
    with engine(speculation(options=steep | options), **GRAPHS, **mode) as vllm:
        for load in LOADS:
            with counted() as count:
                assert at(load, vllm) == OUTPUTS
            assert 0 < count["accepted_tokens"] <= count["verified_tokens"]
            # With one length, a lone request's shorter block would be padded up to the size of its whole one.
            assert count["verified_tokens"] < count["proposed_tokens"] or (load == 1 and mode and not options)
            assert 0 == count["nan_rounds"] == count["controller_errors"] < count["plain_rounds"]
            assert load == 12 or all_replayed(count, options, mode)


@MODES
@POLICIES
def test_the_law_at_every_load(options, mode, steep, plain_every_third_step):
    spec, drawn = speculation(options=steep | options, draft_sample_method="probabilistic"), []
    limits = GRAPHS | {"max_num_seqs": 72}  # past the graphs even with no draft
    with engine(spec, **limits, **mode, enable_prefix_caching=False) as vllm, counted() as total:
        for load, samples in {1: 150, 3: 210, 8: 320, 72: 720}.items():
            params = [SamplingParams(max_tokens=NEW_TOKENS, detokenize=False)] * samples
            with counted() as count:
                texts = list(map(tuple, at(load, vllm, [skewed_prompt()] * samples, params)))
            assert chi_square(texts, exact_law()) > SIGNIFICANCE
            assert min(count["accepted_tokens"], count["plain_rounds"]) > 0
            assert all_replayed(count, options, mode) if load < 72 else count["replayed_steps"] < count["steps"]
            drawn += texts
    assert chi_square(drawn, exact_law()) > SIGNIFICANCE
    assert total["verified_tokens"] < total["proposed_tokens"]


@pytest.mark.every_release
@pytest.mark.parametrize("async_scheduling", [True, False], ids=["async", "sync"])
@MODES
def test_whole_blocks_take_deepspecs_rounds_at_every_load(mode, async_scheduling):
    with engine(speculation(options={"policy": "fixed"}), async_scheduling=async_scheduling, **GRAPHS, **mode) as vllm:
        for load in LOADS:
            with counted() as count:
                assert at(load, vllm) == OUTPUTS
            assert count["rounds"] == sum(len(row["accepted_drafts_per_round"]) for row in ROWS)
            assert 0 < count["replayed_steps"] <= count["steps"]
            assert (count["replayed_steps"] < count["steps"]) == (load == 12)


@pytest.fixture
def replays(monkeypatch):
    """Of each graph."""
    seen, replay = Counter(), Graph.replay
    monkeypatch.setattr(Graph, "replay", lambda graph: (seen.update([graph]), replay(graph)))
    return seen


@pytest.mark.parametrize(
    ("spec", "more"),
    [
        (speculation(options={"policy": "cap-accept"}), {}),
        (speculation(enable_adaptive_verification=False), {}),
        (speculation(options={"policy": "fixed"}), {"enforce_eager": True}),
        (speculation(options={"policy": "fixed"}), EAGER),
    ],
    ids=["cap-accept", "whole blocks", "enforce-eager", "eager back end"],
)
def test_the_counter_counts_the_replays_of_the_targets_graphs(spec, more, replays):
    with engine(spec, async_scheduling=False, **GRAPHS, **more) as vllm, counted() as count:
        replays.clear()
        assert vllm.generate(PROMPTS) == OUTPUTS
        of_the_target = sum(replays[graph] for graph in vllm.runner.cudagraph_manager.graphs.values())
    assert count["replayed_steps"] == of_the_target < count["steps"]
    assert bool(of_the_target) == (not more)


@pytest.mark.parametrize(
    "spec",
    [None, speculation(), speculation(enable_adaptive_verification=True)],
    ids=["plain", "stock DSpark", "stock adaptive"],
)
def test_the_stand_in_serves_the_stock_engine(spec, replays):
    with engine(spec, env={"DSPARK_PLUGIN": "off"}, **GRAPHS) as vllm:
        assert at(3, vllm) == OUTPUTS
        targets = set(vllm.runner.cudagraph_manager.graphs.values())
    assert targets & replays.keys()
    assert bool(replays.keys() - targets) == bool(spec), "the drafter's"


@pytest.mark.every_release
def test_attention_metadata_is_built_for_the_graph_that_a_step_replays(steep, plain_every_third_step, monkeypatch):
    with engine(speculation(options=steep), async_scheduling=False) as vllm:
        with counted() as count:
            assert vllm.generate(PROMPTS[:3]) == OUTPUTS[:3]
        assert count["replayed_steps"] == count["steps"] > 0 < count["plain_rounds"]
        # The control: left to itself, vLLM builds a plain step's metadata for queries of one token.
        runner = type(vllm.runner)
        monkeypatch.setattr(runner, "prepare_inputs", runner.prepare_inputs.__wrapped__)
        vllm.controller.plan = lambda shape: Plan(budget=0, length=0, draft=False)
        with pytest.raises(ReplayError, match="max_query_len is 1, and was 2 to 8 at capture"):
            vllm.generate(PROMPTS[:1])


def confidences_are_deepspecs(vllm, monkeypatch):
    """From the head inside the drafter's graph, through the calibration's input and the ring, to the controller."""
    block, outcomes = load_file(PAIRS / "qwen3/expected/drafter-markov.safetensors"), []
    monkeypatch.setattr(Controller, "observe", lambda self, outcome: outcomes.append(outcome))
    context = block["block.context_ids"].flatten().tolist()
    outputs = vllm.generate([context] * 3, SamplingParams(temperature=0, max_tokens=9))
    assert {output[0] for output in outputs} == {block["block.anchor_id"].item()}
    wanted = block["block.confidence_logits"].flatten().expand(3, -1).numpy()
    return next(outcome for outcome in outcomes if len(outcome.proposed)).confidence_logits == pytest.approx(
        wanted, abs=5e-3
    )


@pytest.mark.parametrize("more", [{}, EAGER], ids=["graphs", "eager"])
def test_a_rebound_buffer_of_confidences_shows_only_under_graphs(more, monkeypatch):
    with engine(speculation(options={"policy": "fixed"}), enable_prefix_caching=False, **GRAPHS, **more) as vllm:
        assert confidences_are_deepspecs(vllm, monkeypatch)
        speculator = vllm.runner.speculator
        speculator.draft_token_confidence_probs = torch.zeros_like(speculator.draft_token_confidence_probs)
        assert confidences_are_deepspecs(vllm, monkeypatch) == bool(more)


def test_a_read_on_the_host_in_a_head_stops_the_capture(monkeypatch):
    step = _heads._AnyHead.markov_step
    monkeypatch.setattr(_heads._AnyHead, "markov_step", lambda *args: (args[1][0].item(), step(*args))[1])
    with engine(speculation("gated", options={"policy": "fixed"}), **EAGER) as vllm:
        assert vllm.generate(PROMPTS[:1]) == OUTPUTS[:1]
    with pytest.raises(CaptureError, match="waits for the device"), engine(speculation("gated")):
        pass


def test_a_read_of_padding_spoils_the_output():
    with engine(speculation(options={"policy": "fixed"}), async_scheduling=False, **GRAPHS, **UNIFORM) as vllm:
        sample = vllm.runner.sample
        vllm.runner.sample = lambda hidden, *rest: sample(hidden + 0 * hidden[-1], *rest)
        params = SamplingParams(temperature=0, max_tokens=2)
        assert vllm.generate(PROMPTS[:4], params) == [output[:2] for output in OUTPUTS[:4]], "with no padding"
        assert vllm.generate(PROMPTS[4:7], params) != [output[:2] for output in OUTPUTS[4:7]]
