"""SGLang's own graph runner and attention metadata, on the stand-in for a CUDA graph.

Right output proves little here: a wrong draft is only rejected, and an eager step is exact too. So rounds and replays
are counted as well.
"""

import functools
import json

import httpx
import numpy as np
import pytest
import torch
from scipy.special import expit

from dspark_plugin.cpu import capturing
from dspark_plugin.support import EngineError
from tests.laws import NEW_TOKENS, exact_law, skewed_prompt
from tests.sglang_engine import spies
from tests.sglang_engine.servers import EAGER, NO_OVERLAP, note, server, speculation
from tests.sglang_engine.test_drafters import check_rounds
from tests.sglang_engine.test_sampling import UNSEEDED_SIGNIFICANCE
from tests.support import chi_square, expected

ROWS = expected()
PROMPTS, OUTPUTS = [row["prompt_ids"] for row in ROWS], [row["output_ids"] for row in ROWS]
ROUNDS = [len(row["accepted_drafts_per_round"]) for row in ROWS]
LARGEST_GRAPH, CONCURRENCIES = 8, (1, 3, 8, 12)
# Three requests are padded to four, and twelve fit no graph.
FEW_GRAPHS = "--max-running-requests=12", "--cuda-graph-bs-decode", 1, 2, 4, LARGEST_GRAPH
STOCK = {"DSPARK_PLUGIN": "off"}
SAMPLES = 240


def column(outputs, name):
    return [output.get(name, output["meta_info"].get(name)) for output in outputs]


def check_replays(sglang, models=("target", "drafter")):
    for model in models:
        passes = sglang.notes(model)
        assert [each["replayed"] for each in passes] == [each["requests"] <= LARGEST_GRAPH for each in passes]
        assert {each["replayed"] for each in passes} == {True, False}


@pytest.mark.parametrize(
    ("flags", "env"),
    [
        (speculation(policy="fixed"), {}),
        ([*speculation(policy="fixed"), NO_OVERLAP], {}),
        ([*speculation(policy="fixed"), "--attention-backend=triton"], {}),
        ([*speculation(), NO_OVERLAP], STOCK),
        (speculation(), STOCK | {"SGLANG_RAGGED_VERIFY_MODE": "compact"}),
    ],
    ids=["ragged", "ragged without overlap", "whole blocks on Triton", "stock without overlap", "stock ragged"],
)
def test_whole_blocks_take_deepspecs_rounds(flags, env):
    with server(*flags, *FEW_GRAPHS, env=env, spies=[spies.on_passes]) as sglang:
        for concurrency in CONCURRENCIES:
            with sglang.counted() as count:
                outputs = sglang.in_batches(PROMPTS, concurrency)
            assert (column(outputs, "output_ids"), column(outputs, "spec_verify_ct")) == (OUTPUTS, ROUNDS)
            if not env:
                assert 0 < count["replayed_steps"] <= count["steps"]
                assert (count["replayed_steps"] == count["steps"]) == (concurrency <= LARGEST_GRAPH)
        check_replays(sglang)


def test_stock_sglangs_ragged_graphs_lose_their_acceptance_without_overlap():
    """When this fails, the adapter need no longer copy the lengths that a graph returns."""
    with server(*speculation(), NO_OVERLAP, env=STOCK | {"SGLANG_RAGGED_VERIFY_MODE": "compact"}) as stock:
        outputs = stock.in_batches(PROMPTS[:3], 1)
    assert column(outputs, "output_ids") == OUTPUTS[:3]
    assert sum(column(outputs, "spec_verify_ct")) > 1.5 * sum(ROUNDS[:3])


@pytest.mark.parametrize("back_end", ["fa3", "triton"])
def test_plain_decoding_replays_too(back_end):
    with server(f"--attention-backend={back_end}", *FEW_GRAPHS, spies=[spies.on_passes]) as sglang:
        assert sglang.generate(PROMPTS) == OUTPUTS
        check_replays(sglang, ["target"])


def p_values(sglang, concurrencies):
    """At each concurrency, and then of all together."""
    params = {"temperature": 1, "max_new_tokens": NEW_TOKENS}
    runs = [
        column(sglang.in_batches([skewed_prompt()] * SAMPLES, size, params), "output_ids") for size in concurrencies
    ]
    pooled = [ids for run in runs for ids in run]
    return [chi_square(list(map(tuple, run)), exact_law()) for run in (*runs, pooled)]


@pytest.mark.parametrize("policy", ["auto", "fixed"])
def test_trimmed_and_plain_steps_change_no_token_and_keep_the_law(policy, steep):
    flags = speculation(**steep) if policy == "auto" else speculation(budget_fraction=0.5)
    watching = [spies.plain_every_third_step, spies.on_controller, spies.on_passes]
    with server(*flags, *FEW_GRAPHS, "--random-seed=0", spies=watching) as sglang:
        for concurrency in CONCURRENCIES:
            with sglang.counted() as count:
                assert column(sglang.in_batches(PROMPTS, concurrency), "output_ids") == OUTPUTS
            assert count["controller_errors"] == 0 < count["plain_rounds"] < count["rounds"]
            assert count["accepted_tokens"] > 0.5 * (count["rounds"] - count["plain_rounds"])
            # One request fills the smallest graph with or without its drafts, so trimming them would save nothing.
            assert count["verified_tokens"] < count["proposed_tokens"] or (policy, concurrency) == ("auto", 1)
            assert (count["replayed_steps"] == count["steps"]) == (concurrency <= LARGEST_GRAPH)
        assert min(p_values(sglang, CONCURRENCIES)) > UNSEEDED_SIGNIFICANCE
        check_replays(sglang)


def test_a_lenient_server_fails_that_many_samples():
    with server(*speculation("weak", budget_fraction=0.5), *FEW_GRAPHS, spies=[spies.lenient]) as sglang:
        assert max(p_values(sglang, [8])) < UNSEEDED_SIGNIFICANCE


def test_an_eager_server_counts_no_replays():
    with server(*speculation(), "--disable-decode-cuda-graph") as sglang, sglang.counted() as count:
        assert sglang.generate(PROMPTS) == OUTPUTS
    assert count["replayed_steps"] == 0 < count["steps"]


@pytest.mark.parametrize("flags", [[], [NO_OVERLAP]], ids=["overlap", "no overlap"])
def test_past_the_largest_graph_a_step_runs_what_was_planned(flags):
    watching = [spies.plain_every_third_step, spies.on_controller, spies.on_passes]
    with server(*speculation(budget_fraction=0.5), "--cuda-graph-max-bs-decode=2", *flags, spies=watching) as sglang:
        assert sglang.generate(PROMPTS) == OUTPUTS
        steps = list(zip(sglang.notes("plan"), sglang.notes("target"), strict=False))
    eager = [(plan, run) for plan, run in steps if not run["replayed"]]
    assert [run["tokens"] for _, run in eager] == [plan["requests"] + plan["budget"] for plan, _ in eager]
    assert {plan["budget"] > 0 for plan, _ in eager} == {True, False}


def size_indices_as_flashinfer_does():
    from sglang.srt.speculative.dflash_info import DFlashVerifyInput

    prepare = DFlashVerifyInput.prepare_for_verify

    def noted(verify_input, batch, worker):
        made = prepare(verify_input, batch, worker)
        indices, ends, *_ = verify_input.generate_attn_arg_prefill(
            req_pool_indices=batch.req_pool_indices,
            paged_kernel_lens=batch.seq_lens,
            paged_kernel_lens_sum=int(batch.seq_lens.sum()),
            runner_ids=worker.model_runner.runner_ids,
            plan=made[0].iteration_ids,
        )
        note("indices", size=len(indices), needed=int(ends[-1]))
        return made

    DFlashVerifyInput.prepare_for_verify = noted


@pytest.mark.parametrize("flags", [[], ["--speculative-dspark-align-verify-tokens-to-graph-tier"]])
def test_every_layout_holds_the_total_that_flashinfer_sizes_its_indices_by(flags):
    watching = [spies.plain_every_third_step, size_indices_as_flashinfer_does]
    with server(*speculation(budget_fraction=0.5), *flags, spies=watching) as sglang:
        assert sglang.generate(PROMPTS[:8]) == OUTPUTS[:8]
        steps = sglang.notes("indices")
    assert [step["size"] for step in steps] == [step["needed"] for step in steps] != []


def hook_that_reads_on_the_host(config):
    return lambda module, inputs, output: note("hook", value=output.sum().item())


def on_the_confidence_relay():
    from sglang.srt.managers.overlap_utils import ConfidenceRelay

    scatter = ConfidenceRelay.scatter
    ConfidenceRelay.scatter = lambda *args: (note("relayed"), scatter(*args))[1]


def test_a_forward_hook_is_traced_into_no_graph():
    hook = {"target_modules": ["model.embed_tokens"], "hook_factory": f"{__name__}:hook_that_reads_on_the_host"}
    flags = *speculation(), "--cuda-graph-bs-decode", 1, "--forward-hooks", json.dumps([hook])
    with server(*flags) as sglang:
        assert "goes without steps" not in sglang.log()
        assert "copies of up to 15" in sglang.startup_line
        before = len(sglang.notes("hook"))
        assert sglang.generate(PROMPTS[:1]) == OUTPUTS[:1]
        assert len(sglang.notes("hook")) > before  # in the prefill


def test_sglang_relays_confidences_to_the_host_only_while_its_profiler_pins_the_budget():
    flags = *speculation(budget_fraction=0.5), "--cuda-graph-bs-decode", 1, 2, 4, "--admin-api-key=test"
    pinned, headers = {"server_args": {"dspark_force_budget_frac": 0.5}}, {"Authorization": "Bearer test"}
    with server(*flags, spies=[on_the_confidence_relay]) as sglang:
        assert sglang.generate(PROMPTS[:4]) == OUTPUTS[:4]
        assert sglang.notes("relayed") == []
        httpx.post(f"{sglang.url}/set_internal_state", json=pinned, headers=headers, trust_env=False).raise_for_status()
        assert sglang.generate(PROMPTS[:4]) == OUTPUTS[:4]
        assert sglang.notes("relayed")


def on_spread_logits():
    from sglang_ext.cpu import _kernels

    def noted(original, *, out, **given):
        if out.shape[1] == 640:
            note("spread", rows=len(out), in_a_graph=capturing())
        return scatter(original, out=out, **given)

    scatter, _kernels.scatter_into = _kernels.scatter_into, noted


def test_logits_are_spread_out_only_for_a_reader_and_only_for_the_requests_in_the_batch():
    greedy = {"temperature": 0, "max_new_tokens": 12, "ignore_eos": True}
    with server(*speculation(budget_fraction=0.5), spies=[on_spread_logits]) as sglang:
        sglang.generate(PROMPTS[:3], greedy)
        assert sglang.notes("spread") == []  # nor was any captured
        for params, more in ((greedy, {"return_logprob": True}), (greedy | {"temperature": 1}, {})):
            before = len(sglang.notes("spread"))
            sglang.outputs(PROMPTS[:1], params, **more)
            assert {(each["rows"], each["in_a_graph"]) for each in sglang.notes("spread")[before:]} == {(8, False)}


# The controls. Each fault is one that only a graph shows, or shows for certain.


def recalibrate(rebound):
    """SGLang's own calibration lies inside the drafter's graph."""

    def change(scheduler):
        head = scheduler.draft_worker.draft_model.confidence_head
        head.sts_temperatures = torch.tensor(4.0) if rebound else head.sts_temperatures.fill_(4.0)

    spies.on_drafts()
    spies.once_started(change)


@pytest.mark.parametrize(
    ("rebound", "env", "seen"), [(False, {}, True), (True, {}, False), (True, EAGER, True)], ids=str
)
def test_a_calibration_buffer_that_is_rebound_is_lost_to_a_graph(rebound, env, seen):
    with server(*speculation(policy="fixed"), env=env, spies=[functools.partial(recalibrate, rebound)]) as sglang:
        sglang.generate(PROMPTS[:1])
        blocks = sglang.notes("block")
    logits, confidences = (np.array([block[name] for block in blocks]) for name in ("logits", "confidences"))
    assert np.allclose(confidences, expit(logits / 4), atol=1e-5) == seen


def read_a_token_on_the_host():
    from sglang_ext.models import _heads

    draft_slot = _heads.draft_slot
    spies.replacing(_heads, "draft_slot", lambda *args, **given: (args[2][0].item(), draft_slot(*args, **given))[1])


def test_a_read_on_the_host_in_the_drafters_head_stops_the_capture():
    with server(*speculation(policy="fixed"), env=EAGER, spies=[read_a_token_on_the_host]) as sglang:
        check_rounds(sglang, ROWS[:1])
    with (
        pytest.raises(EngineError, match="waits for the device"),
        server(*speculation(policy="fixed"), spies=[read_a_token_on_the_host]),
    ):
        pass


def take_the_last_rows_for_the_batch():
    """They are the batch only where it fills its graph."""
    from sglang_ext.cpu import _kernels

    def shifted(original, *, compact, verify_lens, **given):
        rows = (torch.arange(len(compact)) - verify_lens.sum()) % len(compact)
        return scatter(original, compact=compact[rows], verify_lens=verify_lens, **given)

    scatter, _kernels.scatter_into = _kernels.scatter_into, shifted


def test_a_graph_that_reads_its_padding_gives_other_tokens():
    for fraction, fills_its_graph in ((1, True), (0.5, False)):
        planted = [take_the_last_rows_for_the_batch, spies.unchecked]
        with server(*speculation(budget_fraction=fraction), spies=planted) as sglang:
            assert (sglang.generate(PROMPTS[:1]) == OUTPUTS[:1]) == fills_its_graph


def read_scratch_memory():
    from sglang_ext.models import _vocabulary

    def unwritten(original, drafter, hidden):
        logits, features = base_logits(original, drafter, hidden)
        return logits + 0 * torch.empty_like(logits), features

    base_logits = _vocabulary.base_logits
    spies.replacing(_vocabulary, "base_logits", unwritten)


def test_a_graph_that_reads_memory_which_nothing_wrote_takes_other_rounds():
    with server(*speculation(policy="fixed"), spies=[read_scratch_memory]) as sglang:
        outputs = sglang.outputs(PROMPTS[:3])
    assert column(outputs, "output_ids") == OUTPUTS[:3]
    assert sum(column(outputs, "spec_verify_ct")) > 1.5 * sum(ROUNDS[:3])


@pytest.mark.parametrize("options", [{"budget_fraction": 0.1}, {"policy": "plain"}], ids=["trimmed", "plain"])
def test_padding_does_not_take_a_request_past_the_end_of_its_page_table(options):
    """One graph of 64 tokens for eight requests, which all run up to the context's limit."""
    params = {"temperature": 0, "max_new_tokens": 60 - len(PROMPTS[0]), "ignore_eos": True}
    with server(*speculation(**options), "--context-length=64", "--cuda-graph-bs-decode", 8) as sglang:
        alone = sglang.generate(PROMPTS[:1], params)
        with sglang.counted() as count:
            assert sglang.generate(PROMPTS[:1] * 8, params) == alone * 8
    assert count["replayed_steps"] == count["steps"]
