"""A real model with the bundled drafter.

The profiles here price each token, and SGLang's graphs come in whole blocks. So the scenarios run without graphs.
"""

import functools

import pytest

from dspark_plugin.drafter._bundled import DRAFTER, TARGET
from dspark_plugin.runtime.device._clock import StepClock
from tests import scenarios
from tests.sglang_engine import spies
from tests.sglang_engine.servers import EAGER, server, speculation
from tests.support import linear_profile


def generating(sglang):
    return lambda prompts, length: sglang.generate(prompts, {"temperature": 0, "max_new_tokens": length})


@pytest.fixture(scope="module")
def plain():
    with server(target=TARGET, env=EAGER) as sglang:
        return {domain: generating(sglang)(group, 48) for domain, group in scenarios.smollm2_prompts().items()}


def test_output_is_plain_decodings_and_the_budget_follows_text_and_load(plain, tmp_path):
    profile = linear_profile(tmp_path / "p.json", fixed=0.03, per_token=0.004)
    with server(*speculation(DRAFTER, profile=profile, learn=False), target=TARGET, env=EAGER) as sglang:
        scenarios.check_budget_follows_text_and_load(generating(sglang), sglang.counted, plain)


def test_under_graphs_the_output_is_the_same_and_every_step_is_a_replay(plain):
    prompts = scenarios.smollm2_prompts()
    with server(*speculation(DRAFTER), target=TARGET) as sglang, sglang.counted() as count:
        assert generating(sglang)(prompts["code"][:1], 48) == plain["code"][:1]
        assert generating(sglang)(prompts["code"] + prompts["chat"], 48) == plain["code"] + plain["chat"]
    assert count["replayed_steps"] == count["steps"]
    assert count["accepted_tokens"] > 0 == count["controller_errors"]


def time_steps_by(profile):
    StepClock.finished = scenarios.timed_by(profile)


def test_drafting_stops_and_resumes_with_the_text_and_the_load(plain, tmp_path):
    profile = scenarios.break_even_profile(tmp_path)
    flags = *speculation(DRAFTER, profile=profile, copy=False), "--max-running-requests=16"
    with server(
        *flags, target=TARGET, env=EAGER, spies=[spies.on_controller, functools.partial(time_steps_by, profile)]
    ) as sglang:
        scenarios.check_drafting_stops_and_resumes(
            generating(sglang), sglang.counted, plain, lambda: [plan["pays"] for plan in sglang.notes("plan")]
        )
