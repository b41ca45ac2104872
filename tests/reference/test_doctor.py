"""`dspark doctor` with weights."""

import json
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from dspark_plugin.commands.doctor._contexts import judge_contexts
from dspark_plugin.commands.doctor._diagnosis import _is_better
from dspark_plugin.drafter import Checkpoint
from dspark_plugin.drafter._bundled import DRAFTER, TARGET
from dspark_plugin.support.prompts import PROMPTS
from tests import swapping
from tests.core.test_doctor import doctor, faults
from tests.support import (
    PAIRS,
    REFERENCE_DRAFTERS,
    SPECULATORS,
    expected,
    in_dialect,
    interleaved,
    with_config,
    with_tensors,
    write_json,
)

QWEN3, MARKOV = PAIRS / "qwen3/target", PAIRS / "qwen3/drafter-markov"
OWN_PROMPTS = PAIRS / "qwen3/expected/drafter-markov.jsonl"


@pytest.mark.parametrize("own_prompts", [True, False], ids=["its prompts", "the default prompts"])
@pytest.mark.parametrize(("family", "name"), REFERENCE_DRAFTERS)
def test_every_reference_pair_passes(family, name, own_prompts, capsys):
    prompts = ["--prompts", PAIRS / family / f"expected/drafter-{name}.jsonl"] * own_prompts
    report = doctor(
        capsys, "--target", PAIRS / family / "target", "--drafter", PAIRS / family / f"drafter-{name}", *prompts
    )
    assert {finding["severity"] for finding in report["findings"]} <= {"note"}
    assert any("weak" in finding["cause"] for finding in report["findings"]) == (name == "weak")
    if own_prompts:
        rounds = [drafts for row in expected(name, family) for drafts in row["accepted_drafts_per_round"]]
        assert report["acceptance"]["accepted_length"] == pytest.approx(1 + np.mean(rounds), abs=0.03)


@pytest.mark.parametrize("embedding", ["its own", "the same"])
def test_another_target_of_the_same_shape(embedding, tmp_path, capsys):
    torch.manual_seed(0)
    other = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(QWEN3))
    if embedding == "the same":
        other.set_input_embeddings(AutoModelForCausalLM.from_pretrained(QWEN3).get_input_embeddings())
    other.save_pretrained(shutil.copytree(QWEN3, tmp_path / "t"))
    report = doctor(capsys, "--target", tmp_path / "t", "--drafter", MARKOV, "--prompts", OWN_PROMPTS)
    assert "another target" in faults(report)["acceptance"]
    assert any(finding["check"] == "target" for finding in report["findings"]) == (embedding == "its own")


@pytest.mark.parametrize("name", ["markov", "parallel", "rnn"])
def test_a_wrong_layout(name, tmp_path, capsys):
    drafter = with_config(PAIRS / f"qwen3/drafter-{name}", tmp_path / "d", sample_from_anchor=False)
    assert (
        "Set 'sample_from_anchor' to true" in faults(doctor(capsys, "--target", QWEN3, "--drafter", drafter))["layout"]
    )


def examined(capsys, drafter):
    return doctor(capsys, "--target", QWEN3, "--drafter", drafter, "--prompts", OWN_PROMPTS)


@pytest.mark.parametrize("keys", [{"is_neox_style": False}, {"dflash_config": {"rope_is_neox_style": False}}, {}])
def test_interleaved_rope_is_honoured_and_named_if_it_is_not_stated(keys, tmp_path, capsys):
    report = examined(capsys, interleaved(MARKOV, tmp_path / "d", **keys))
    if keys:
        assert not report["findings"]
        assert report["acceptance"]["survival"] == examined(capsys, MARKOV)["acceptance"]["survival"]
    else:
        assert "Set 'is_neox_style' to false" in faults(report)["rope"]


@pytest.mark.parametrize("name", ["markov", "gated", "rnn"])
def test_the_tensors_settle_omitted_keys(name, tmp_path):
    source = PAIRS / f"qwen3/drafter-{name}"
    keys = (
        "markov_rank markov_head_type enable_confidence_head confidence_head_with_markov head_dim num_key_value_heads"
    )
    bare = with_config(source, tmp_path / "d", **dict.fromkeys(keys.split()))
    assert Checkpoint(str(bare)).description() == Checkpoint(str(source)).description()


@pytest.mark.parametrize("token", [1, 300])
def test_a_wrong_mask_token_is_named_with_a_better_one(token, tmp_path, capsys):
    report = examined(capsys, with_config(MARKOV, tmp_path / "d", mask_token_id=token))
    assert "the best tried is 4" in (faults(report, "warning") | faults(report))["mask token"]
    assert not any("Train" in finding["fix"] for finding in report["findings"])


@pytest.mark.parametrize("packed", [False, True])
def test_a_quantisation_config_does_not_excuse_a_missing_tensor(packed, tmp_path, capsys):
    drafter = with_config(MARKOV, tmp_path / "d", quantization_config={"quant_method": "gptq"})
    if packed:
        layer = "layers.0.mlp.up_proj"
        with_tensors(drafter, drop=[f"{layer}.weight"], **{f"{layer}.qweight": torch.zeros(4, 4, dtype=torch.int32)})
    report = examined(capsys, drafter)
    assert [finding["check"] for finding in report["findings"]] == ["skipped" if packed else "quantisation"]
    with_tensors(drafter, drop=["norm.weight"])
    assert "missing: norm.weight" in faults(examined(capsys, drafter))["tensors"]


@pytest.mark.parametrize(("name", "stated"), [("markov", "gated"), ("gated", "vanilla"), ("rnn", "gated")])
def test_a_wrong_head_type(name, stated, tmp_path, capsys):
    drafter = with_config(PAIRS / f"qwen3/drafter-{name}", tmp_path / "d", markov_head_type=stated)
    right = name.replace("markov", "vanilla")
    assert f"set 'markov_head_type' to '{right}'" in faults(doctor(capsys, "--drafter", drafter))["tensors"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"drop": ["fc.weight"]}, "missing: fc.weight"),
        ({"stray": torch.zeros(1)}, "not used by this config: stray"),
        ({"fc.weight": torch.zeros(128, 48, dtype=torch.int32)}, "packed"),
        ({"norm.weight": torch.full([128], torch.inf)}, "NaN or infinity"),
    ],
)
def test_damaged_tensors(change, words, tmp_path, capsys):
    drafter = with_tensors(with_config(MARKOV, tmp_path / "d"), **change)
    assert words in faults(doctor(capsys, "--target", QWEN3, "--drafter", drafter))["tensors"]


def test_overflow_in_float16(tmp_path, capsys):
    drafter = with_tensors(with_config(MARKOV, tmp_path / "d"), **{"fc.weight": torch.full((128, 384), 6e4)})
    assert "bfloat16" in faults(doctor(capsys, "--target", QWEN3, "--drafter", drafter, "--dtype=float16"))["dtype"]


def test_taps_off_by_one_between_dialects(tmp_path, capsys):
    """The list was copied from DeepSpec's config, with no one added."""
    in_dialect("speculators", MARKOV, tmp_path / "a")
    drafter = with_config(tmp_path / "a", tmp_path / "b", aux_hidden_state_layer_ids=[0, 1, 2])
    report = doctor(capsys, "--target", QWEN3, "--drafter", drafter, "--prompts", OWN_PROMPTS)
    assert "counting from 1; the best tried is [1, 2, 3]" in json.dumps(report["findings"])


def test_a_reduced_vocabulary_is_measured(capsys):
    report = doctor(capsys, "--target", QWEN3, "--drafter", SPECULATORS / "reduced-vocabulary")
    assert report["acceptance"]["anchors"] > 100
    assert "tensors" not in faults(report)


@pytest.mark.parametrize(("length", "rounds", "is_named"), [(1.4, 80, True), (2.8, 80, False), (1.4, 10, False)])
def test_acceptance_that_falls_with_context_is_named(length, rounds, is_named):
    rows = [
        {"up_to": 256, "rounds": 400, "accepted_length": 3},
        {"up_to": 8192, "rounds": rounds, "accepted_length": length},
    ]
    causes = [finding.cause for finding in judge_contexts({"off": rows}, Checkpoint(str(MARKOV)).description())]
    assert (
        causes
        == ["Accepted length falls with context, from 3.00 at up to 256 tokens to 1.40 at up to 8,192"] * is_named
    )


def test_a_drafter_with_no_head_to_contradict_it_does_not_pass_at_an_accepted_length_near_1(tmp_path, capsys):
    def scrambled(tensors):
        shuffled = {"lm_head.weight": tensors["lm_head.weight"].roll(1, 0)}
        return {name: each for name, each in (swapping.scrambled(tensors) | shuffled).items() if "confid" not in name}

    with_config(MARKOV, tmp_path / "d", enable_confidence_head=False)
    swapping.changed(tmp_path / "d", tmp_path / "useless", scrambled)
    report = doctor(capsys, "--target", QWEN3, "--drafter", tmp_path / "useless", "--prompts", OWN_PROMPTS)
    assert report["acceptance"]["accepted_length"] < 1.05
    assert "acceptance" in faults(report)


def test_noise_is_no_gain_and_a_real_one_is():
    rng = np.random.default_rng(0)

    def claims(gain):
        """Runs of easy and hard text, on which two configs are lucky apart."""
        own, variant = (rng.binomial(5, rng.beta(1, 5, 30).repeat(8).clip(max=0.25) * scale) for scale in (1, gain))
        return _is_better(variant, own)

    assert sum(claims(1) for _ in range(300)) <= 2
    assert sum(claims(4) for _ in range(300)) > 270


@pytest.mark.thorough
def test_smollm2_with_the_first_layers_as_taps_and_with_its_own(tmp_path, capsys):
    common = "--target", TARGET, "--prompts", write_json(tmp_path / "p.json", [text for _, text in PROMPTS[1:3]])
    wrong = with_config(DRAFTER, tmp_path / "d", target_layer_ids=[1, 2, 3, 4])
    assert "The taps [1, 2, 3, 4] are wrong" in faults(doctor(capsys, *common, "--drafter", wrong))["taps"]
    assert {finding["severity"] for finding in doctor(capsys, *common, "--drafter", DRAFTER)["findings"]} <= {"note"}
