"""Greedy output is DeepSpec's, token for token."""

import pytest

from dspark_plugin.support import CONTROL_ROUTE
from tests.sglang_engine import spies
from tests.sglang_engine.servers import NO_OVERLAP, server, speculation
from tests.support import expected

DRAFTERS = ["markov", "gated", "rnn", "parallel", "weak"]


def prompts_and_outputs(drafter="markov"):
    rows = expected(drafter)
    return [row["prompt_ids"] for row in rows], [row["output_ids"] for row in rows]


def check_trimming_changes_no_token(sglang, drafter, policy, kernels):
    prompts, wanted = prompts_and_outputs(drafter)
    with sglang.counted() as added:
        assert sglang.generate(prompts) == wanted
        assert [sglang.generate([prompt])[0] for prompt in prompts[:3]] == wanted[:3]
    assert added["controller_errors"] == 0 < added["accepted_tokens"]
    assert added["replayed_steps"] == added["steps"] * (kernels == "graphs")
    assert (added["verified_tokens"] < added["proposed_tokens"]) == (policy == "auto")
    rows = expected(drafter) + expected(drafter)[:3]
    assert added["rounds"] > sum(len(row["accepted_drafts_per_round"]) for row in rows)


@pytest.mark.parametrize(
    ("drafter", "flags", "kernels"),
    [*((name, [], "graphs") for name in DRAFTERS), ("rnn", [], "1"), ("markov", [NO_OVERLAP], "1")],
)
def test_fixed_takes_the_expected_rounds_and_auto_changes_no_token(drafter, flags, kernels, steep):
    prompts, wanted = prompts_and_outputs(drafter)
    rounds = [len(row["accepted_drafts_per_round"]) for row in expected(drafter)]
    with server(
        *speculation(drafter, policy="fixed", control=True, **steep), *flags, env={"DSPARK_CPU": kernels}
    ) as sglang:
        assert "ragged verification" in sglang.startup_line
        assert f"disable_overlap_schedule={bool(flags)}" in sglang.log().replace("': ", "=")
        with sglang.counted() as added:
            outputs = sglang.outputs(prompts)
        assert [output["output_ids"] for output in outputs] == wanted
        assert [output["meta_info"]["spec_verify_ct"] for output in outputs] == rounds
        assert added["rounds"] == sum(rounds)
        assert added["replayed_steps"] == added["steps"] * (kernels == "graphs")
        assert added["verified_tokens"] == added["proposed_tokens"] == 7 * sum(rounds)
        assert [sglang.generate([prompt])[0] for prompt in prompts[:3]] == wanted[:3]
        sglang.post(CONTROL_ROUTE, {"policy": "auto"})
        check_trimming_changes_no_token(sglang, drafter, "auto", kernels)


@pytest.mark.parametrize(
    ("drafter", "policy", "flags", "kernels"),
    [
        ("weak", "cap-accept", [], "graphs"),
        ("gated", "cap-accept", [NO_OVERLAP], "1"),
        ("markov", "auto", [NO_OVERLAP, "--speculative-dspark-tree=false"], "interpret"),
        pytest.param("markov", "auto", [NO_OVERLAP], "interpret", marks=pytest.mark.thorough),
    ],
)
def test_a_policy_that_trims_changes_no_token(drafter, policy, flags, kernels, steep):
    with server(*speculation(drafter, policy=policy, **steep), *flags, env={"DSPARK_CPU": kernels}) as sglang:
        check_trimming_changes_no_token(sglang, drafter, policy, kernels)


@pytest.mark.parametrize("flags", [[], [NO_OVERLAP]], ids=["overlap", "no-overlap"])
def test_with_no_option_it_learns_and_changes_no_token(flags):
    prompts, wanted = prompts_and_outputs("weak")
    with server(*speculation("weak"), *flags, spies=[spies.on_controller]) as sglang:
        with sglang.counted() as added:
            before = len(sglang.notes("outcome"))
            assert sglang.generate(prompts) == wanted
            assert [sglang.generate([prompt])[0] for prompt in prompts[:3]] == wanted[:3]
        outcomes = sglang.notes("outcome")
    timed = [outcome["timed"] for outcome in outcomes]
    assert not any(outcome["miscounted"] for outcome in outcomes)
    assert added["proposed_tokens"] == sum(each["tree_tokens"] or sum(each["proposed"]) for each in outcomes[before:])
    assert added["controller_errors"] == 0 < added["plain_rounds"] < added["rounds"]
    chains = added["rounds"] - added["plain_rounds"] - added["tree_rounds"]
    assert added["verified_tokens"] <= added["proposed_tokens"] <= 15 * chains + 31 * added["tree_rounds"]
    assert sum(timed) > 0.9 * len(timed)
