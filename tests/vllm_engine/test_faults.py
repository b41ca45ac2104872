"""A drafter, the memory or the disk fails, and no request does."""

import pytest
import torch
from prometheus_client import REGISTRY

from dspark_plugin.runtime.device._buffers import Mirror
from tests.laws import SIGNIFICANCE, exact_law, skewed_prompt
from tests.scenarios import DAMAGED_TENSORS
from tests.support import PAIRS, chi_square, expected, kill_while_saving, with_config, with_tensors
from tests.vllm_engine.engines import configure, counted, engine, speculation
from tests.vllm_engine.test_sampling import draw

ROWS = expected()
PROMPTS, OUTPUTS = [row["prompt_ids"] for row in ROWS], [row["output_ids"] for row in ROWS]
MARKOV = PAIRS / "qwen3/drafter-markov"


def gauges():
    samples = (sample for metric in REGISTRY.collect() for sample in metric.samples)
    return {
        s.labels.get("cause", "fallback") for s in samples if s.name in ("dspark_alarm", "dspark_fallback") and s.value
    }


@pytest.mark.parametrize("cause", ["nan", "acceptance"])
def test_a_drafter_that_breaks_mid_run_raises_an_alarm_and_comes_back(cause, steep, plugin_log):
    with engine(speculation(options=steep | {"copy": False})) as vllm:
        weight, step, steps = vllm.runner.speculator.model.model.norm.weight.data, vllm.llm.llm_engine.step, []
        sound = weight.clone()
        with counted() as before:
            assert vllm.generate(PROMPTS) == OUTPUTS
        assert not gauges() & {cause, "fallback"}

        def breaking():
            steps.append(None)
            if len(steps) >= 4 and cause == "nan":
                weight.fill_(torch.nan)
            elif len(steps) >= 4:
                vllm.runner.req_states.draft_tokens.fill_(5)
            return step()

        vllm.llm.llm_engine.step = breaking
        with counted() as broken:
            assert vllm.generate(PROMPTS) == OUTPUTS
        assert gauges() >= {cause, "fallback"}
        weight.copy_(sound)
        vllm.llm.llm_engine.step = step
        for _ in range(2):
            with counted() as after:
                assert vllm.generate(PROMPTS) == OUTPUTS
        assert not gauges() & {cause, "fallback"}
    assert broken["plain_rounds"] > 0.5 * broken["rounds"]
    assert broken["controller_errors"] == 0
    assert after["accepted_tokens"] > 0.8 * before["accepted_tokens"]
    [alarm] = [message for message in plugin_log if message.startswith(f"DSpark alarm ({cause})")]
    assert ("float16" if cause == "nan" else "has fallen from") in alarm


@pytest.mark.parametrize("drafts", ["greedy", "probabilistic"])
def test_drafts_from_nan_that_are_verified_keep_the_law(drafts):
    with engine(speculation(options={"policy": "fixed"}, draft_sample_method=drafts), max_num_seqs=64) as vllm:
        vllm.runner.speculator.model.model.norm.weight.data.fill_(torch.nan)
        with counted() as count:
            assert chi_square(draw(vllm, skewed_prompt(), 400), exact_law()) > SIGNIFICANCE
    assert count["nan_rounds"] == count["rounds"]


def test_stock_vllm_loses_the_law_there():
    with engine(
        speculation(draft_sample_method="probabilistic"), env={"DSPARK_PLUGIN": "off", "DSPARK_CPU": "interpret"}
    ) as vllm:
        vllm.runner.speculator.model.model.norm.weight.data.fill_(torch.nan)
        assert not set(draw(vllm, skewed_prompt(), 2)) & exact_law().keys()


def out_of_memory(*args, **kwargs):
    torch.empty(2**60)


@pytest.mark.parametrize("method", ["__init__", "update"], ids=["at start", "in a step"])
def test_a_failed_allocation_leaves_stock_behaviour(method, monkeypatch, plugin_log):
    monkeypatch.setattr(Mirror, method, out_of_memory)
    with engine(speculation()) as vllm, counted() as count:
        assert vllm.generate(PROMPTS) == OUTPUTS
    assert count["verified_tokens"] > 0.9 * count["proposed_tokens"]
    assert count["rounds"] < 1.1 * sum(len(row["accepted_drafts_per_round"]) for row in ROWS)
    assert sum("short of memory" in message for message in plugin_log) == 1


def test_a_server_starts_from_the_profile_that_a_killed_one_was_replacing(steep, plugin_log):
    with engine(speculation(options=steep | {"learn": True})):
        path = plugin_log[-1].partition("learning into ")[2].partition(";")[0]
    kill_while_saving(steep["profile"], path)
    with engine(speculation()) as vllm:
        assert vllm.generate(PROMPTS[:2]) == OUTPUTS[:2]
    assert any(f"costs from {path}" in message for message in plugin_log)


@DAMAGED_TENSORS
def test_a_tensor_that_is_missing_unclaimed_or_packed_stops_the_launch(change, named, tmp_path):
    drafter = with_tensors(with_config(MARKOV, tmp_path / "d"), **change)
    with pytest.raises(ValueError, match=named), engine(speculation(model=drafter)):
        pass


def test_the_cheap_checks_warn_at_launch_or_stop_it(tmp_path, plugin_log):
    configure(speculation())
    assert plugin_log == []
    drafter = with_config(MARKOV, tmp_path / "a", target_layer_ids=[-1, 1, 3])
    configure(speculation(model=drafter, num_speculative_tokens=9), dtype="float16")
    for words in ("hold -1", "the target's last layer", "trained on 7", "float16"):
        assert sum(words in message for message in plugin_log) == 1
    with pytest.raises(ValueError, match="taps layers"):
        configure(
            speculation(model=with_config(MARKOV, tmp_path / "b", target_layer_ids=[0, 1, 6], num_target_layers=8))
        )
