"""A real model with the bundled drafter."""

import pytest
from vllm import SamplingParams

from dspark_plugin.drafter._bundled import DRAFTER, TARGET
from dspark_plugin.runtime.device._clock import StepClock
from dspark_plugin.scheduler._controller import Controller
from tests import scenarios
from tests.support import linear_profile
from tests.vllm_engine.engines import counted, engine


def generating(vllm):
    return lambda prompts, length: vllm.generate(prompts, SamplingParams(temperature=0, max_tokens=length))


def speculation(profile, **options):
    options = {"profile": str(profile), "learn": False, **options}
    return {"method": "dspark", "model": str(DRAFTER), "speculator_options": options}


@pytest.fixture(scope="module")
def plain():
    with engine(None, model=TARGET) as vllm:
        return {domain: generating(vllm)(group, 48) for domain, group in scenarios.smollm2_prompts().items()}


def test_output_is_plain_decodings_and_the_budget_follows_text_and_load(plain, tmp_path):
    with engine(speculation(linear_profile(tmp_path / "p.json", fixed=0.03, per_token=0.004)), model=TARGET) as vllm:
        scenarios.check_budget_follows_text_and_load(generating(vllm), counted, plain)


def test_drafting_stops_and_resumes_with_the_text_and_the_load(plain, tmp_path, monkeypatch):
    pays, plan = [], Controller.plan
    monkeypatch.setattr(Controller, "plan", lambda self, shape: (plan(self, shape), pays.append(self.drafts))[0])
    profile = scenarios.break_even_profile(tmp_path)
    monkeypatch.setattr(StepClock, "finished", scenarios.timed_by(profile))
    with engine(speculation(profile, learn=True, copy=False), model=TARGET, max_num_seqs=16) as vllm:
        scenarios.check_drafting_stops_and_resumes(generating(vllm), counted, plain, lambda: pays)
