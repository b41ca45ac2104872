"""A drafter, the memory or the disk fails, and no request does."""

import functools
import os
import re
import signal

import pytest
import torch

from dspark_plugin.support import EngineError
from tests.prometheus import needs_prometheus, prometheus
from tests.scenarios import DAMAGED_TENSORS
from tests.sglang_engine.servers import server, speculation
from tests.sglang_engine.test_sampling import UNSEEDED_SIGNIFICANCE, WIDE, p_value
from tests.support import PAIRS, eventually, expected, with_config, with_tensors

ROWS = expected()
PROMPTS, OUTPUTS = [row["prompt_ids"] for row in ROWS], [row["output_ids"] for row in ROWS]
MARKOV = PAIRS / "qwen3/drafter-markov"


def gauges(sglang):
    raised = re.findall(r'^dspark_(?:alarm\{.*cause="(\w+)"|fallback\{).* 1.0$', sglang.get("/metrics"), re.MULTILINE)
    return {cause or "fallback" for cause in raised}


def breaking(switch, cause):
    """From the fourth step after the file appears, until it goes."""
    from sglang.srt.speculative.dspark_components.dspark_draft import DraftBlockProposer

    propose, sound, steps = DraftBlockProposer.propose, [], []

    @functools.wraps(propose)
    def spoiled(proposer, **given):
        weight = proposer.draft_model.norm.weight.data
        sound[:] = sound or [weight.clone()]
        steps[:] = [*steps, None] if switch.exists() else []
        weight.copy_(sound[0] * (torch.nan if len(steps) >= 4 and cause == "nan" else 1))
        proposal = propose(proposer, **given)
        if len(steps) >= 4 and cause == "acceptance":
            proposal.draft_block.draft_tokens.fill_(5)
        return proposal

    DraftBlockProposer.propose = spoiled


@pytest.mark.parametrize("cause", ["nan", "acceptance"])
def test_a_drafter_that_breaks_mid_run_raises_an_alarm_and_comes_back(cause, steep, tmp_path):
    switch = tmp_path / "broken"
    with server(*speculation(**steep, copy=False), spies=[functools.partial(breaking, switch, cause)]) as sglang:
        with sglang.counted() as before:
            assert sglang.generate(PROMPTS) == OUTPUTS
        assert not gauges(sglang) & {cause, "fallback"}
        switch.touch()
        with sglang.counted() as broken:
            assert sglang.generate(PROMPTS) == OUTPUTS
        assert gauges(sglang) >= {cause, "fallback"}
        switch.unlink()
        for _ in range(2):
            with sglang.counted() as after:
                assert sglang.generate(PROMPTS) == OUTPUTS
        assert not gauges(sglang) & {cause, "fallback"}
        [alarm] = re.findall(rf"DSpark alarm \({cause}\).*", sglang.log())
    assert broken["plain_rounds"] > 0.5 * broken["rounds"]
    assert broken["controller_errors"] == 0
    assert after["accepted_tokens"] > 0.8 * before["accepted_tokens"]
    assert ("float16" if cause == "nan" else "has fallen from") in alarm


@needs_prometheus
def test_prometheus_raises_the_alerts(steep, tmp_path):
    switch = tmp_path / "broken"
    switch.touch()
    spy = functools.partial(breaking, switch, "nan")
    with server(*speculation(**steep), spies=[spy]) as sglang, prometheus(sglang) as running:
        assert running.alerts() == set()
        sglang.generate(PROMPTS[:2])
        eventually(lambda: "DSparkDrafterGivesNaN" in running.alerts())


def test_drafts_from_nan_keep_the_law_in_sglangs_own_kernels(tmp_path):
    drafter = with_tensors(with_config(MARKOV, tmp_path / "d"), **{"norm.weight": torch.full([128], torch.nan)})
    with (
        server(*speculation(drafter, policy="fixed"), *WIDE, env={"DSPARK_CPU": "interpret"}) as sglang,
        sglang.counted() as count,
    ):
        assert p_value(sglang, 200) > UNSEEDED_SIGNIFICANCE
    assert count["nan_rounds"] == count["rounds"]


def out_of_memory(method):
    from dspark_plugin.runtime.device import DeviceStep

    setattr(DeviceStep, method, lambda *args, **kwargs: torch.empty(2**60))


@pytest.mark.parametrize("method", ["__init__", "_send_inputs"], ids=["at start", "in a step"])
def test_a_failed_allocation_leaves_stock_behaviour(method, steep):
    flags = speculation() if method == "__init__" else speculation(**steep)
    with server(*flags, spies=[functools.partial(out_of_memory, method)]) as sglang:
        with sglang.counted() as count:
            assert sglang.generate(PROMPTS) == OUTPUTS
        assert sglang.log().count("its scheduler did not start" if method == "__init__" else "short of memory") == 1
    assert count["verified_tokens"] > 0.9 * count["proposed_tokens"]
    assert count["rounds"] < 1.1 * sum(len(row["accepted_drafts_per_round"]) for row in ROWS)


def die_in_the_second_save(folder):
    os.fsync = lambda file: list(folder.glob("*.json")) and os.killpg(0, signal.SIGKILL)


def test_a_server_that_is_killed_while_it_saves_starts_again(profile_cache):
    with server(*speculation("weak"), spies=[functools.partial(die_in_the_second_save, profile_cache)]) as sglang:
        for prompt in PROMPTS[:4]:
            sglang.generate([prompt])
        eventually(lambda: list(profile_cache.glob("*.json")))
        sglang.generate(PROMPTS[:1], {"max_new_tokens": 4})
        eventually(lambda: list(profile_cache.glob(".*.partial")))
    with server(*speculation("weak")) as sglang:
        assert f"costs from {profile_cache}" in sglang.startup_line
        assert sglang.generate(PROMPTS[:2]) == OUTPUTS[:2]


STORY = next(row["prompt_ids"] for row in ROWS if row["kind"] == "story")


def test_under_fixed_a_seeded_server_replays():
    runs = []
    for _ in range(2):
        with server(*speculation(budget_fraction=0.6), "--random-seed=1") as sglang:
            runs.append([sglang.generate([STORY], {"max_new_tokens": 40}) for _ in range(2)])
    assert runs[0] == runs[1]
    assert runs[0][0] != runs[0][1]


@DAMAGED_TENSORS
def test_a_tensor_that_is_missing_unclaimed_or_packed_stops_the_launch(change, named, tmp_path):
    drafter = with_tensors(with_config(MARKOV, tmp_path / "d"), **change)
    with pytest.raises(EngineError, match=named), server(*speculation(drafter)):
        pass


def test_the_cheap_checks_warn_at_launch_or_stop_it(tmp_path):
    drafter = with_config(MARKOV, tmp_path / "a", target_layer_ids=[0, 1, 3])
    with server(*speculation(drafter, block_size=9), "--dtype=float16") as sglang:
        warnings = re.findall(r"DSpark \(.*", sglang.log())
    for words in ("last layer", "trained on 7", "float16"):
        assert sum(words in warning for warning in warnings) == 1
    drafter = with_config(MARKOV, tmp_path / "b", target_layer_ids=[0, 1, 6], num_target_layers=8)
    with pytest.raises(EngineError, match="taps layers"), server(*speculation(drafter)):
        pass
