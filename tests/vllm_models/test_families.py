"""Real steps with experts, recurrent layers and latent attention, on vLLM's own model classes and Triton kernels."""

import pytest
from vllm import SamplingParams
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState

from dspark_plugin.scheduler import Controller
from tests import copying
from tests.families import checks
from tests.families.data import FAMILIES, HYBRIDS, NAMES, rows_of
from tests.laws import SIGNIFICANCE
from tests.marks import thorough_but
from tests.support import chi_square
from tests.vllm_engine.engines import EAGER, counted, engine, leave_out_the_check
from tests.vllm_models.served import GREEDY, check_every_kind_of_step_with_preemption, served


def serving(family, options, **more):
    spec = {"method": "dspark", "model": str(FAMILIES / family / "drafter"), "speculator_options": options}
    return engine(spec, model=str(FAMILIES / family / "target"), **more)


@pytest.mark.parametrize("family", thorough_but(NAMES, *{*NAMES} - {"qwen3_next"}))
def test_under_graphs(family, tmp_path, monkeypatch):
    if is_slow := family in HYBRIDS:  # the check takes over a minute in the interpreter; MTP's test has it
        leave_out_the_check(monkeypatch)
    with serving(family, checks.gpu_like(tmp_path)) as vllm:
        assert is_slow or vllm.launch.info["check"] == "passed"
        checks.check_each_policy(own := served(vllm, rows_of(family)))
        check_every_kind_of_step_with_preemption(vllm, own.rows, monkeypatch)
        monkeypatch.setattr(Controller, "plan", copying.copies_alone())
        own.answer(own.rows[-1:], 1)
        with counted() as count:
            checks.check_a_long_copy(own, vllm.launch.block_size)
    assert count["vllm:prefix_cache_hits"] > 0 < count["replayed_steps"]


@pytest.mark.parametrize("family", thorough_but(NAMES, "qwen3_5_text"))
def test_eagerly(family, tmp_path, monkeypatch):
    leave_out_the_check(monkeypatch)  # it takes as long as all the rest
    with serving(family, checks.gpu_like(tmp_path), **EAGER) as vllm:
        check_every_kind_of_step_with_preemption(vllm, rows_of(family), monkeypatch)


def keep_the_first_slots_state(monkeypatch):
    keep = MambaHybridModelState.postprocess_state

    def keep_first(state, rows, sampled, *rest):
        keep(state, rows, sampled if isinstance(sampled, int) else sampled.clamp(max=1), *rest)

    monkeypatch.setattr(MambaHybridModelState, "postprocess_state", keep_first)


@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h"])
def test_control_the_state_of_the_wrong_slot_gives_other_text(family, monkeypatch):
    leave_out_the_check(monkeypatch)
    keep_the_first_slots_state(monkeypatch)
    rows = rows_of(family)[:3]
    with serving(family, {"policy": "fixed"}, **EAGER) as vllm:
        assert vllm.generate([row["prompt_ids"] for row in rows], GREEDY) != [row["output_ids"] for row in rows]


def test_sampled_output_of_a_hybrid_keeps_the_law(monkeypatch):
    leave_out_the_check(monkeypatch)
    prompt, law = checks.open_prompt_and_law("qwen3_5_text")
    with serving("qwen3_5_text", {"budget_fraction": 0.3}, enable_prefix_caching=False, **EAGER) as vllm:
        with counted() as count:
            texts = vllm.generate([prompt] * 150, SamplingParams(max_tokens=4, detokenize=False))
        assert chi_square(list(map(tuple, texts)), law) > SIGNIFICANCE
        assert 0 < count["accepted_tokens"] < count["verified_tokens"]
        colder = vllm.generate([prompt] * 80, SamplingParams(max_tokens=4, temperature=0.3, detokenize=False))
        assert chi_square(list(map(tuple, colder)), law) < SIGNIFICANCE  # the control
