"""Sampled output against the target's exact law. SGLang samples its drafts, so a leak would show."""

import functools

import pytest
import torch

from tests.laws import NEW_TOKENS, SAMPLES, SIGNIFICANCE, exact_law, skewed_prompt
from tests.sglang_engine import spies
from tests.sglang_engine.servers import server, speculation
from tests.support import chi_square, expected, linear_profile

WIDE = "--max-running-requests=64", "--cuda-graph-bs-decode", 2, 8, 32, 48, 64, "--random-seed=0"
# The seed is the server's, so a run repeats only if its batches do. A real bias gives far less than this.
UNSEEDED_SIGNIFICANCE = SIGNIFICANCE / 100


def p_value(sglang, samples=SAMPLES):
    texts = sglang.generate([skewed_prompt()] * samples, {"temperature": 1, "max_new_tokens": NEW_TOKENS})
    return chi_square(list(map(tuple, texts)), exact_law())


@pytest.mark.parametrize(("drafter", "kernels"), [("weak", "graphs"), ("markov", "1"), ("weak", "interpret")])
def test_trimmed_blocks_keep_the_law(drafter, kernels):
    with server(*speculation(drafter, budget_fraction=0.4), *WIDE, env={"DSPARK_CPU": kernels}) as sglang:
        with sglang.counted() as count:
            assert p_value(sglang, 400 if kernels == "interpret" else SAMPLES) > UNSEEDED_SIGNIFICANCE
        assert count["verified_tokens"] / count["proposed_tokens"] == pytest.approx(0.4, abs=0.06)
        assert 0 < count["accepted_tokens"] < count["verified_tokens"]


@pytest.mark.parametrize("policy", ["auto", "cap-accept"])
def test_the_other_policies_keep_the_law(policy, tmp_path):
    profile = linear_profile(tmp_path / "p.json", fixed=1.0, per_token=0.002)
    watching = [spies.on_controller, *[spies.plain_every_third_step] * (policy == "auto")]
    with server(*speculation("weak", policy=policy, profile=profile), *WIDE, spies=watching) as sglang:
        with sglang.counted() as count:
            assert p_value(sglang) > UNSEEDED_SIGNIFICANCE
        assert any(0 < plan["budget"] < plan["most"] for plan in sglang.notes("plan"))
        assert (count["plain_rounds"] > 0) == (policy == "auto")


def looking_ahead(likeliest):
    """SGLang verifies one token past the cut, so it takes a later token to leak than in vLLM."""
    from sglang_ext.worker import WorkerSide

    make_blocks = WorkerSide.make_blocks

    def by_next_token(side, batch, drafter, tokens, chances, **more):
        make_blocks(side, batch, drafter, tokens, chances, **more)
        side.worker._verify_planner._schedule_cfg.survival_eps = 0.5  # what is given no chance is not verified
        chances.copy_(torch.isin(tokens, torch.tensor(likeliest)).roll(-1, dims=1))

    WorkerSide.make_blocks = by_next_token


@pytest.mark.parametrize("fault", ["lenient", "looking ahead"])
def test_a_biased_server_fails_the_same_test(fault):
    likeliest = max(exact_law(), key=exact_law().get)
    drafter, spy = (
        ("weak", spies.lenient) if fault == "lenient" else ("markov", functools.partial(looking_ahead, likeliest))
    )
    flags = speculation(drafter, budget_fraction=0.4 if fault == "lenient" else 0.9)
    with server(*flags, *WIDE, env={"DSPARK_CPU": "1"}, spies=[spy]) as sglang:
        assert p_value(sglang) < UNSEEDED_SIGNIFICANCE


def flush_every_step():
    from sglang.srt.speculative.dspark_components import dspark_observability

    dspark_observability._STS_COLLECT_FLUSH_EVERY = 1


@pytest.mark.parametrize("plugin", ["on", "off"])
def test_labels_are_the_real_acceptances_at_temperature_1_and_stocks_are_not(plugin, tmp_path):
    env = {"DSPARK_PLUGIN": plugin, "SGLANG_DSPARK_STS_COLLECT_PATH": str(tmp_path / "sts")}
    env |= {"SGLANG_RAGGED_VERIFY_MODE": "compact"}
    watching = [spies.on_controller, flush_every_step]
    with server(*speculation(), "--disable-overlap-schedule", env=env, spies=watching) as sglang:
        outputs = sglang.outputs(
            [row["prompt_ids"] for row in expected()] * 4, {"temperature": 1, "max_new_tokens": 48}
        )
        outcomes, plans = sglang.notes("outcome"), sglang.notes("plan")
    histograms = [output["meta_info"]["spec_correct_drafts_histogram"] for output in outputs]
    real = sum(drafts * rounds for histogram in histograms for drafts, rounds in enumerate(histogram))
    recorded = sum(torch.load(shard, weights_only=True)["prefix_mask"].sum().item() for shard in tmp_path.glob("*.pt"))
    print(f"{real} drafts were accepted, and {recorded} recorded")
    if plugin == "on":
        assert sum(sum(outcome["accepted"]) for outcome in outcomes) == recorded == real
        assert {kind for outcome in outcomes for kind in outcome["kinds"]} == {1}
        assert {plan["sampled"] for plan in plans} == {1}
    else:
        assert recorded < 0.9 * real
