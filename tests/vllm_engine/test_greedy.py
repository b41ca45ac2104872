"""Greedy output against DeepSpec's, which equals plain decoding."""

import pytest

from tests.support import expected
from tests.vllm_engine.engines import UNIFORM, counted, engine, leave_out_the_check, speculation

ROWS = expected()
PROMPTS, OUTPUTS = [row["prompt_ids"] for row in ROWS], [row["output_ids"] for row in ROWS]
POLICIES = ["auto", "fixed", "cap-accept"]


def check_counters(count):
    """Ours agree with each other, and with vLLM's own."""
    blocks = count["rounds"] - count["plain_rounds"]
    assert count["proposed_tokens"] == 7 * blocks == count["vllm:spec_decode_num_draft_tokens"]
    assert blocks == count["vllm:spec_decode_num_drafts"]
    assert count["accepted_tokens"] == count["vllm:spec_decode_num_accepted_tokens"] > 0
    assert count["vllm:spec_decode_num_verified_tokens"] == count["verified_tokens"]
    assert count["controller_errors"] == 0


def check_policy(policy, count, rows):
    check_counters(count)
    whole_block_rounds = sum(len(row["accepted_drafts_per_round"]) for row in rows)
    assert (count["verified_tokens"] < count["proposed_tokens"]) == (policy == "auto")
    assert count["rounds"] == whole_block_rounds if policy == "fixed" else count["rounds"] > whole_block_rounds


@pytest.mark.parametrize("async_scheduling", [True, False], ids=["async", "sync"])
@pytest.mark.parametrize("policy", POLICIES)
def test_each_policy_alone_and_at_concurrency_8(policy, async_scheduling, steep):
    with engine(speculation(options=steep | {"policy": policy}), async_scheduling=async_scheduling) as vllm:
        assert vllm.core.async_scheduling == async_scheduling
        with counted() as alone:
            for row in ROWS:
                with counted() as count:
                    assert vllm.generate([row["prompt_ids"]]) == [row["output_ids"]]
                assert policy != "fixed" or count["rounds"] == len(row["accepted_drafts_per_round"])
        with counted() as together:
            assert vllm.generate(PROMPTS) == OUTPUTS
    check_policy(policy, alone, ROWS)
    check_policy(policy, together, ROWS)


@pytest.mark.parametrize("kernels", ["1", "interpret"], ids=["torch kernels", "the engine's own kernels"])
@pytest.mark.parametrize("policy", POLICIES)
def test_each_policy_with_no_graphs(policy, kernels, steep, monkeypatch):
    if kernels == "interpret" and policy != "auto":  # under auto it takes the same steps, and more
        leave_out_the_check(monkeypatch)
    # Sampled drafts are slow in Triton's interpreter, so only one policy takes that default.
    drafts = {} if policy == "auto" else {"draft_sample_method": "greedy"}
    rows = 3 if kernels == "interpret" else 8  # the interpreter takes seconds for each request
    with engine(speculation(options=steep | {"policy": policy}, **drafts), env={"DSPARK_CPU": kernels}) as vllm:
        with counted() as count:
            assert vllm.generate(PROMPTS[:rows]) == OUTPUTS[:rows]
        check_policy(policy, count, ROWS[:rows])


@pytest.mark.parametrize("async_scheduling", [True, False], ids=["async", "sync"])
@pytest.mark.parametrize("policy", POLICIES)
def test_each_policy_with_one_length_for_the_batch(policy, async_scheduling, steep):
    spec = speculation(options=steep | {"policy": policy})
    with engine(spec, async_scheduling=async_scheduling, **UNIFORM) as vllm, counted() as count:
        assert vllm.runner.adaptive_verification is None
        assert vllm.generate(PROMPTS) == OUTPUTS
    check_policy(policy, count, ROWS)


@pytest.mark.parametrize("mode", [{}, UNIFORM], ids=["ragged", "uniform"])
def test_a_budget_of_nothing(mode):
    with engine(speculation(options={"budget_fraction": 0.001}), **mode) as vllm, counted() as count:
        assert vllm.generate(PROMPTS) == OUTPUTS
    assert count["verified_tokens"] == count["accepted_tokens"] == 0
    assert count["rounds"] == count["vllm:spec_decode_num_drafts"] == sum(len(output) - 1 for output in OUTPUTS)


def test_cap_accept_accepts_what_auto_would(steep):
    counts = {}
    for policy in ("auto", "cap-accept"):
        with (
            engine(speculation(options=steep | {"policy": policy, "copy": False})) as vllm,
            counted() as counts[policy],
        ):
            vllm.generate(PROMPTS)
    for name in ("rounds", "accepted_tokens"):
        assert counts["cap-accept"][name] == counts["auto"][name]


def test_rounds_with_no_draft_are_counted_as_plain(steep):
    spec = speculation(options=steep, num_speculative_tokens_per_batch_size=[[1, 2, 7], [3, 8, 0]])
    with engine(spec) as vllm, counted() as count:
        assert vllm.generate(PROMPTS) == OUTPUTS
    assert 0 < count["plain_rounds"] < count["rounds"]
    assert count["proposed_tokens"] == 7 * (count["rounds"] - count["plain_rounds"])
