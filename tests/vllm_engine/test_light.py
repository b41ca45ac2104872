"""Light draft passes, and a dormant drafter."""

import pytest
from vllm import SamplingParams

from dspark_plugin.scheduler import Controller
from tests import sparing
from tests.laws import SIGNIFICANCE, exact_law, skewed_prompt
from tests.vllm_engine.engines import counted, engine, speculation
from tests.vllm_engine.test_sampling import p_value
from tests.vllm_engine.test_sparing import OUTPUTS, PROMPTS, ROWS, rounds  # noqa: F401

SEEDED = [SamplingParams(temperature=1.5, seed=seed, max_tokens=24) for seed in range(len(PROMPTS))]
ONE_GRAPH = {"max_num_seqs": 64, "compilation_config": {"decode_cudagraph_capture_request_sizes": [64]}}


def test_light_passes_replay_their_own_graphs_and_keep_the_text_and_the_law(steep, monkeypatch):
    steps, observe = [], Controller.observe
    with engine(speculation(options=steep), **ONE_GRAPH) as vllm, counted() as count:
        seeded = vllm.generate(PROMPTS, SEEDED)
        assert vllm.generate(PROMPTS * 5) == OUTPUTS * 5  # so many answers put their tokens on the shortlist
        monkeypatch.setattr(Controller, "plan", sparing.light_by_turns())
        monkeypatch.setattr(
            Controller, "observe", lambda *args: (steps.append(sparing.first_drafts(args[1])), observe(*args))
        )
        monkeypatch.setattr(vllm.runner.speculator, "_generate_draft", None)  # only an eager pass would call it
        assert vllm.generate(PROMPTS * 4) == OUTPUTS * 4
        sparing.check_each_light_pass_drafts_well(steps)
        assert vllm.generate(PROMPTS, SEEDED) == seeded
        assert p_value(vllm, skewed_prompt(), exact_law()) > SIGNIFICANCE
        # The control takes the slots that a short pass left for draws from the logits of an earlier pass.
        matcher = vllm.runner.rejection_sampler.dspark
        matcher.drafter_slots, matcher.drawn_slots = 7, None
        assert p_value(vllm, skewed_prompt(), exact_law()) < SIGNIFICANCE
    assert count["controller_errors"] == 0 < min(count["shortlist_steps"], count["short_pass_steps"])


@pytest.mark.every_release
def test_a_dormant_request_costs_no_upkeep_and_leaves_no_hole_for_one_that_drafts(rounds, steep, tmp_path, monkeypatch):  # noqa: F811
    row, told, stored, briefly = ROWS[0], tmp_path / "dormant", [], SamplingParams(temperature=0, max_tokens=2)
    long_prompt, rest = row["prompt_ids"] + row["output_ids"][:36], row["output_ids"][36:]
    with engine(speculation(options=steep)) as vllm:
        store = vllm.runner.speculator._store_hidden_states
        vllm.runner.speculator._store_hidden_states = lambda *given: (stored.append(given), store(*given))[1]
        monkeypatch.setattr(Controller, "plan", sparing.dormant_when_told(told))
        told.touch()
        vllm.generate([[7]], briefly)
        vllm.llm.llm_engine.step()
        stored.clear()
        with counted() as dormant:
            assert [vllm.generate([long_prompt]) for _ in range(2)] == [[rest]] * 2
        assert not stored
        told.unlink()
        vllm.generate([[7]], briefly)
        with counted() as awake:
            assert vllm.generate([long_prompt]) == [rest]
    assert dormant["dormant_steps"] == dormant["steps"] > 0 == dormant["verified_tokens"]
    assert dormant["vllm:prefix_cache_hits"] > 0 == awake["vllm:prefix_cache_hits"]
    monkeypatch.undo()
    assert sparing.wrong_blocks(rounds[4], row, at_least=3) == 0
