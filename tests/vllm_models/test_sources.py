"""Copies with no drafter, and DFlash, DFlash2, EAGLE-3 and MTP as sources beside copies."""

import json

import pytest
from vllm import SamplingParams

from dspark_plugin.scheduler import Controller
from dspark_plugin.support import InputError
from tests import copying
from tests.families import checks
from tests.families.data import DFLASH_ROUNDS, EAGLE3, FAMILIES, dense_rows, dflash, rows_of
from tests.laws import NEW_TOKENS, SIGNIFICANCE, exact_law, skewed_prompt
from tests.support import chi_square, expected, linear_profile
from tests.vllm_engine.engines import UNIFORM, configure, counted, engine, leave_out_the_check
from tests.vllm_models.served import GREEDY, check_every_kind_of_step_with_preemption, served
from vllm_ext.launch import launch_of

HYBRID = {"model": str(FAMILIES / "qwen3_5_text/target"), "hf_overrides": {"mtp_num_hidden_layers": 1}}


def launch(name, folder):
    """Its speculative config, its other arguments, and rows of which the last repeats itself."""
    if name == "mtp":
        return {"method": "mtp", "num_speculative_tokens": 3}, HYBRID, rows_of("qwen3_5_text")
    if name.startswith("eagle3"):
        spec = {"method": "eagle3", "model": str(EAGLE3), "num_speculative_tokens": 1 if "one" in name else 4}
        return spec, UNIFORM if "uniform" in name else {}, dense_rows()
    model = dflash(folder / name, version=2 if name == "dflash2" else 1)
    return {"method": "dflash", "model": model, "num_speculative_tokens": 7}, {}, dense_rows()


@pytest.mark.parametrize("name", ["dflash", "dflash2", "eagle3", "eagle3 uniform", "eagle3 one token", "mtp"])
def test_another_drafter(name, tmp_path, monkeypatch):
    spec, more, rows = launch(name, tmp_path)
    with engine(spec, **more) as stock:
        assert launch_of(stock.core.vllm_config) is None
        stock_rounds = [served(stock, rows).answer([row])["vllm:spec_decode_num_drafts"] for row in (rows[0], rows[-1])]
    assert "dflash" not in name or stock_rounds == DFLASH_ROUNDS[2 if name == "dflash2" else 1]
    with engine(spec | {"speculator_options": checks.gpu_like(tmp_path)}, **more) as vllm:
        assert vllm.launch.info["check"] == "passed"
        (own := served(vllm, rows)).steer({"policy": "fixed"})
        assert [own.answer([row])["rounds"] for row in (rows[0], rows[-1])] == stock_rounds
        own.steer({"policy": "auto"})
        assert own.answer(rows[-1:])["rounds"] < stock_rounds[-1]
        if vllm.launch.block_size > 1:  # half of one slot is no trimmed block
            checks.check_each_policy(own)
        check_every_kind_of_step_with_preemption(vllm, rows, monkeypatch)


@pytest.mark.every_release
@pytest.mark.parametrize("mode", [{}, UNIFORM], ids=["ragged", "uniform"])
def test_copies_alone(mode, tmp_path, plugin_log):
    with engine({"method": "copy", "speculator_options": checks.gpu_like(tmp_path)}, **mode) as vllm:
        assert "since there is no drafter" in plugin_log[-1]
        assert vllm.launch.info["check"] == "passed"
        assert vllm.runner.get_draft_model() is None
        count = (own := served(vllm, dense_rows())).answer(own.rows)
        assert 0 < count["accepted_tokens"] == count["copied_accepted_tokens"] < count["verified_tokens"]
        count = own.answer(own.rows[-1:])
        assert count["accepted_tokens"] > 2 * count["rounds"]
        for unmet in ({"policy": "fixed"}, {"copy": False}):
            assert "only copies" in vllm.core.dspark_steer(json.dumps(unmet), True)["error"]
        own.steer({"policy": "plain"})
        assert own.answer(own.rows)["verified_tokens"] == 0


def test_copies_alone_need_no_option_and_keep_the_law():
    with engine({"method": "copy"}, max_num_seqs=64) as vllm, pytest.MonkeyPatch.context() as patch:
        served(vllm, dense_rows()).answer(dense_rows())
        patch.setattr(Controller, "plan", copying.copies_alone())
        with counted() as count:
            texts = vllm.generate([skewed_prompt(1)] * 600, SamplingParams(max_tokens=NEW_TOKENS, detokenize=False))
    assert chi_square(list(map(tuple, texts)), exact_law(1)) > SIGNIFICANCE
    assert 0 < count["copied_accepted_tokens"] < count["copied_tokens"]


def test_copies_alone_stop_where_a_token_is_dear(tmp_path):
    profile = linear_profile(tmp_path / "p.json", fixed=1e-5, per_token=0.01)
    with engine({"method": "copy", "speculator_options": {"profile": str(profile), "learn": False}}) as vllm:
        count = served(vllm, expected()).answer(expected())
    assert count["plain_rounds"] > 0.95 * count["rounds"]


def test_copies_alone_on_a_hybrid(tmp_path, monkeypatch):
    leave_out_the_check(monkeypatch)
    spec = {"method": "copy", "speculator_options": checks.gpu_like(tmp_path)}
    with engine(spec, model=str(FAMILIES / "nemotron_h/target")) as vllm:
        (own := served(vllm, rows_of("nemotron_h"))).answer(own.rows)
        count = own.answer(own.rows[-1:])
        assert count["accepted_tokens"] > 4 * count["rounds"]
        assert vllm.generate([own.rows[0]["prompt_ids"]], GREEDY) == [own.rows[0]["output_ids"]]


def test_the_cpus_default_cache_holds_the_states_of_one_requests_long_copy(monkeypatch):
    leave_out_the_check(monkeypatch)
    with engine({"method": "copy"}, model=HYBRID["model"], max_num_seqs=1, max_model_len=64) as vllm:
        row = rows_of("qwen3_5_text")[0]
        assert vllm.launch.copy_size == 15
        assert vllm.generate([row["prompt_ids"]], GREEDY) == [row["output_ids"]]


def test_the_sizes_of_copies_alone(monkeypatch):
    def sizes(spec, **more):
        own = launch_of(configure({"method": "copy", **spec}, **more))
        return own.block_size, own.copy_size

    assert sizes({}) == sizes({}, model=HYBRID["model"]) == (7, 15)
    assert sizes({"num_speculative_tokens": 4}) == (4, 4)
    monkeypatch.setattr("vllm.platforms.current_platform.get_device_total_memory", lambda: 2**20)
    assert sizes({}, model=HYBRID["model"]) == (3, 3)  # a state for each further slot would not fit


@pytest.mark.parametrize(
    ("more", "said"),
    [
        ({"model": str(EAGLE3)}, "takes no model"),
        ({"prompt_lookup_max": 3}, "leave 'prompt_lookup_max' out"),
        ({"speculator_options": {"budget_fraction": 0.5}}, "policy 'fixed' is for a drafter"),
        ({"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2}, "cannot be used here"),
    ],
)
def test_what_copies_alone_cannot_honour_is_refused(more, said):
    with pytest.raises((InputError, ValueError), match=said):
        configure({"method": "copy", **more})
