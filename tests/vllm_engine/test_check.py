"""The check at start, with faults planted in the real engine's graphs."""

import pytest
from prometheus_client import REGISTRY
from vllm import SamplingParams
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from dspark_plugin.runtime.monitoring._metrics import INFO, _families
from dspark_plugin.support import EngineError
from tests.copying import NEW_TOKENS, repeating
from tests.support import expected
from tests.vllm_engine.engines import UNIFORM, counted, engine, leave_out_the_check, speculation
from tests.vllm_engine.miscapture import raises, stale_mask, with_faults, wrong_positions
from vllm_ext import _entry
from vllm_ext.worker._matching import Matcher
from vllm_ext.worker.starting._rehearsal import Rehearsal

ROWS = [*expected()[:4], *repeating()]
PROMPTS, OUTPUTS = [row["prompt_ids"] for row in ROWS], [row["output_ids"][:NEW_TOKENS] for row in ROWS]


@pytest.fixture(autouse=True)
def hooked():
    """Before a test patches what the plugin's hooks wrap."""
    _entry.activate()
    _families()[INFO].clear()  # it holds the labels of every engine that this process has run


def answers(vllm):
    """Together, one by one, and for requests that want no drafts."""
    greedy = SamplingParams(temperature=0, max_tokens=NEW_TOKENS)
    declining = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, extra_args={"dspark": False})
    alone = [vllm.generate([prompt], greedy)[0] for prompt in PROMPTS]
    return [vllm.generate(PROMPTS, greedy), alone, vllm.generate(PROMPTS, declining)]


def info():
    [labels] = [each.labels for metric in REGISTRY.collect() for each in metric.samples if each.name == "dspark_info"][
        -1:
    ]
    return labels


@pytest.mark.every_release
@pytest.mark.parametrize(
    ("mode", "kinds"),
    [
        ({}, "seeded, plain, trimmed, copies, wide, resting, shortlist"),
        (UNIFORM, "seeded, plain, length 1, length 3, copies, wide, shortlist"),
    ],
    ids=["ragged", "one length"],
)
def test_every_kind_passes_in_its_graph_and_leaves_no_trace(mode, kinds, steep, plugin_log, monkeypatch):
    decodes, sample_tokens = [], GPUModelRunner.sample_tokens

    def noted(runner, grammar):
        batch, replayed = runner.execute_model_state.input_batch, vars(runner.cudagraph_manager).get("dspark_replayed")
        if hasattr(runner, "dspark") and not batch.has_prefill:
            decodes.append((batch.num_reqs, int(batch.cu_num_logits.diff().max()), bool(replayed)))
        return sample_tokens(runner, grammar)

    monkeypatch.setattr(GPUModelRunner, "sample_tokens", noted)
    with counted() as count, engine(speculation(options=steep | {"learn": True}), **mode) as vllm:
        assert vllm.runner.req_states.req_id_to_index == {}
        assert info()["check"] == "passed"
        assert {(1, 1, True), (8, 1, True), (1, 16, True)} <= set(decodes)
        assert max(requests for requests, width, _ in decodes if width == 16) > 1
        assert all(replayed for *_, replayed in decodes)
        vllm.generate(PROMPTS[:1], SamplingParams(max_tokens=2))
        assert vllm.controller.live_cost.steps <= 2
    assert count["rounds"] == 1
    assert f"the check at start passed these steps: {kinds}." in plugin_log[0]


@pytest.mark.parametrize(
    ("mode", "faults", "turned_off"),
    [
        (UNIFORM, {2: wrong_positions, 4: stale_mask}, "length 1,length 3"),
        ({}, {1: stale_mask, 16: wrong_positions}, "plain,wide"),
        (UNIFORM, {1: raises}, "plain"),
    ],
    ids=["two lengths", "plain and wide", "an error"],
)
def test_a_faulty_width_is_turned_off_and_answers_are_exact(mode, faults, turned_off, steep, plugin_log, monkeypatch):
    monkeypatch.setattr(GPUModelRunner, "prepare_inputs", with_faults(faults))
    with engine(speculation(options=steep), faulty=True, **mode) as vllm, counted() as count:
        assert answers(vllm) == [OUTPUTS] * 3
        assert (info()["check"], info()["turned_off"]) == ("failed", turned_off)
    assert count["controller_errors"] == 0 < count["accepted_tokens"]
    *lines, startup = (line for line in plugin_log if "check at start" in line)
    assert [line.split("'")[2] for line in lines] == turned_off.split(",")
    assert f"turned off these steps: {turned_off.replace(',', ', ')}." in startup


def test_without_the_check_such_a_fault_spoils_the_answers(steep, monkeypatch):
    monkeypatch.setattr(GPUModelRunner, "prepare_inputs", with_faults({2: wrong_positions, 4: stale_mask}))
    leave_out_the_check(monkeypatch)
    with engine(speculation(options=steep), **UNIFORM) as vllm:
        assert answers(vllm) != [OUTPUTS] * 3


def test_faulty_trimming_leaves_whole_blocks(steep, plugin_log, monkeypatch):
    from vllm.v1.worker.gpu.cudagraph_utils import ModelCudaGraphManager

    prepare, replay, ragged = GPUModelRunner.prepare_inputs, ModelCudaGraphManager.run_fullgraph, []

    def noted(runner, *given):
        batch = prepare(runner, *given)
        ragged[:] = [runner.input_buffers.positions] * (len(set(batch.cu_num_logits.diff().tolist())) > 1)
        return batch

    monkeypatch.setattr(GPUModelRunner, "prepare_inputs", noted)
    monkeypatch.setattr(
        ModelCudaGraphManager, "run_fullgraph", lambda *given: ([each.add_(3) for each in ragged], replay(*given))[1]
    )
    with engine(speculation(), faulty=True) as vllm, counted() as count:
        assert answers(vllm) == [OUTPUTS] * 3
    assert count["verified_tokens"] == count["proposed_tokens"] > 0
    assert "whole blocks, as in stock vLLM, because trimmed steps failed the check at start" in plugin_log[-1]


def test_a_seeded_path_that_accepts_wrong_drafts_is_left_to_vllm(steep, plugin_log, monkeypatch):
    sample = Matcher.sample

    def careless(*given, **more):
        tokens, counts = sample(*given, **more)
        return tokens.roll(1, dims=1).clamp(0, 600), counts

    monkeypatch.setattr(Matcher, "sample", careless)
    with engine(speculation(options=steep), faulty=True) as vllm:
        nearly_greedy = SamplingParams(temperature=0.01, seed=1, max_tokens=12)
        assert vllm.generate(PROMPTS[:2], nearly_greedy) == [output[:12] for output in OUTPUTS[:2]]
        assert info()["turned_off"] == "seeded,copies"
    assert "a token came out that the target's logits rule out" in plugin_log[0]


def test_a_policy_that_needs_the_faulty_kind_stops_the_launch(monkeypatch):
    monkeypatch.setattr(GPUModelRunner, "prepare_inputs", with_faults({1: wrong_positions}))
    refused = pytest.raises(ValueError, match=r"'policy' cannot be honoured.*plain steps failed the check at start")
    with refused, engine(speculation(options={"policy": "plain"})):
        pass


def test_a_fault_that_leaves_the_device_broken_stops_the_launch(steep, monkeypatch):
    faults = {}

    def illegal_access(*given):
        faults[8] = raises
        raises(*given)

    faults[1] = illegal_access
    monkeypatch.setattr(GPUModelRunner, "prepare_inputs", with_faults(faults))
    stopped = pytest.raises(EngineError, match=r"'plain' steps failed.*no kernel image.*DSPARK_PLUGIN=off")
    with stopped, engine(speculation(options=steep)):
        pass


def test_where_vllm_zeroes_new_blocks_the_made_up_requests_get_zeroed_ones(steep):
    """It does so for hybrid models, whose blocks may have held a recurrent state."""
    with engine(speculation(options=steep)) as vllm:
        vllm.runner._init_kv_zero_meta()
        batch = Rehearsal(vllm.core.model_executor.driver_worker.worker, PROMPTS[:2], [SamplingParams()] * 2)
        step = batch.first_step(all_tokens=100, next_slots=0)
    held = [block for request in step.scheduled_new_reqs for group in request.block_ids for block in group]
    assert step.new_block_ids_to_zero == held != []


def test_an_engine_too_small_for_the_check_says_so(steep, plugin_log):
    with engine(speculation(options=steep), max_model_len=64):
        assert info()["check"] == "not run"
    assert "The check at start could not run (there is no room for a request of 143 tokens)" in plugin_log[-1]
