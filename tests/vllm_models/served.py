"""An engine in this process, as the checks that both engines share take it."""

import json
from collections import Counter
from contextlib import contextmanager

from vllm import SamplingParams

from dspark_plugin.scheduler import Controller
from dspark_plugin.support import CONTROL_ROUTE
from tests import copying
from tests.families.checks import NEW_TOKENS, Served
from tests.vllm_engine.engines import counted
from tests.vllm_engine.test_server import complete_all

GREEDY = SamplingParams(temperature=0, max_tokens=NEW_TOKENS)


def served(vllm, rows):
    def steer(changes):
        assert "error" not in vllm.core.dspark_steer(json.dumps(changes), True)

    def generate(prompts, tokens):
        return vllm.generate(prompts, SamplingParams(temperature=0, max_tokens=tokens))

    return Served(generate, steer, counted, rows)


def served_over_http(server, rows):
    @contextmanager
    def counting():
        added, before = Counter(), server.counters()
        yield added
        for name, count in (server.counters() - before).items():
            added[name.removeprefix("dspark_").removesuffix("_total")] = count

    def generate(prompts, tokens):
        return complete_all(server, [{"prompt_ids": prompt} for prompt in prompts], tokens)

    return Served(generate, lambda changes: server.post(CONTROL_ROUTE, changes), counting, rows)


def check_every_kind_of_step_with_preemption(vllm, rows, monkeypatch):
    """Plain, trimmed, wide and resting steps follow each other, and in the fifth all requests are preempted."""
    step, steps = vllm.llm.llm_engine.step, iter(range(1000))

    def preempting_step():
        if next(steps) == 4:
            assert vllm.llm.reset_prefix_cache(reset_running_requests=True)
        return step()

    with monkeypatch.context() as patch:
        patch.setattr(Controller, "plan", copying.every_kind(vllm.launch.block_size))
        patch.setattr(vllm.llm.llm_engine, "step", preempting_step)
        count = served(vllm, rows).answer([*rows[:2], rows[-1]])
    assert count["vllm:num_preemptions"] > 0 < count["plain_rounds"]
    assert 0 < count["copied_accepted_tokens"] < count["accepted_tokens"] < count["verified_tokens"]
