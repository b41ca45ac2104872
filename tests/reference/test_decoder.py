"""The reference decoder, through `dspark generate` and through Python."""

import functools
import json

import numpy as np
import pytest
import torch
from transformers import (
    LogitsProcessorList,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from dspark_plugin.cli import main
from dspark_plugin.decoding import Decoder, InputError, Sampling, _batch
from dspark_plugin.drafter._bundled import DRAFTER, TARGET
from dspark_plugin.scheduler import Controller, Plan
from tests import copying, laws
from tests.reference.test_drafter import target
from tests.support import (
    PAIRS,
    REFERENCE_DRAFTERS,
    SPECULATORS,
    SPECULATORS_DRAFTERS,
    chi_square,
    expected,
    linear_profile,
)

ROWS = expected()
PROMPTS, OUTPUTS = [row["prompt_ids"] for row in ROWS], [row["output_ids"] for row in ROWS]


@functools.cache
def decoder(drafter=PAIRS / "qwen3/drafter-markov"):
    return Decoder(PAIRS / "qwen3/target", drafter, device="cpu")


@pytest.fixture
def dspark_generate(capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *args: None)

    def run(*flags, family="qwen3", name="markov"):
        models = ["--target", PAIRS / family / "target", "--drafter", PAIRS / family / f"drafter-{name}"]
        status = main(list(map(str, ["generate", *models, "--device", "cpu", *flags])))
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize("batch_size", [1, 12])
@pytest.mark.parametrize(("family", "name"), REFERENCE_DRAFTERS)
def test_fixed_gives_deepspecs_tokens_and_rounds(family, name, batch_size, dspark_generate):
    prompts = PAIRS / family / f"expected/drafter-{name}.jsonl"
    flags = ["--prompts", prompts, "--policy", "fixed", "--max-new-tokens", 96, "--batch-size", batch_size, "--json"]
    status, out, _ = dspark_generate(*flags, family=family, name=name)
    assert status == 0
    for line, row in zip(map(json.loads, out.splitlines()), expected(name, family), strict=True):
        assert (line["output_ids"], line["accepted_drafts_per_round"]) == (
            row["output_ids"],
            row["accepted_drafts_per_round"],
        )


def test_text_goes_through_the_chat_template(dspark_generate):
    status, out, err = dspark_generate("--prompt", ROWS[0]["prompt"])
    [by_ids] = decoder().generate(PROMPTS[:1], policy="fixed")
    assert (status, out) == (0, by_ids.text + "\n")
    assert "accepted length" in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--temperature", "-1"], "temperature is -1.0"),
        (["--top-p", "0"], "top_p"),
        (["--policy", "fastest"], "auto, fixed, cap-accept, threshold, early-stop"),
        (["--policy", "auto", "--threshold", "0.5"], "use policy 'threshold'"),
        (["--budget-fraction", "3"], "less than or equal to 1"),
        (["--max-new-tokens", "0"], "max_new_tokens"),
        (["--drafter", PAIRS / "qwen3/target"], "Is it the target"),
        (["--target", PAIRS], "cannot load the target"),
        (["--device", "abacus"], "device 'abacus'"),
    ],
)
def test_bad_input_exits_2_and_names_the_cause(flags, message, dspark_generate):
    status, out, err = dspark_generate("--prompt", "count", "--json", *flags)
    assert (status, out) == (2, "")
    assert message in err


@pytest.mark.parametrize(("prompt", "message"), [([], "no tokens"), ([1, 640], "id 640"), ([1] * 8192, "Shorten it")])
def test_a_bad_prompt_is_refused_before_any_is_run(prompt, message):
    with pytest.raises(InputError, match=f"prompt 2 .*{message}"):
        decoder().generate([PROMPTS[0], prompt])


@pytest.mark.parametrize("policy", ["auto", "cap-accept", "fixed", "threshold", "early-stop"])
def test_every_policy_trims_and_keeps_the_output(policy, tmp_path):
    profile = linear_profile(tmp_path / "p.json", fixed=0.004, per_token=0.002)
    options = {"fixed": {"budget_fraction": 0.4}, "threshold": {"threshold": 0.8}}.get(policy, {"profile": profile})
    results = list(decoder().generate(PROMPTS, policy=policy, **options))
    assert [result.output_ids for result in results] == OUTPUTS
    rounds = [result.verified_drafts_per_round for result in results]
    assert sum(map(len, rounds)) > sum(len(row["accepted_drafts_per_round"]) for row in ROWS)
    second_round = {lengths[1] for lengths in rounds[:8]}
    assert second_round == {7} if policy == "cap-accept" else len(second_round) > 1


@pytest.mark.parametrize("name", SPECULATORS_DRAFTERS)
def test_other_layouts_and_vocabularies_keep_the_output(name):
    results = decoder(SPECULATORS / name).generate(PROMPTS[:3], policy="early-stop")
    assert [result.output_ids for result in results] == OUTPUTS[:3]


def test_a_stop_token_or_the_limit_ends_a_block_midway():
    row, stop = ROWS[0], ROWS[0]["output_ids"][8]
    for limits in ({"stop_token_ids": [stop]}, {"max_new_tokens": 9}):
        [result] = decoder().generate([row["prompt_ids"]], policy="fixed", **limits)
        assert (result.output_ids, result.accepted_drafts_per_round) == (row["output_ids"][:9], [1, 1, 4])
    [result] = decoder().generate([row["prompt_ids"]], policy="fixed", max_new_tokens=1)
    assert (result.output_ids, result.accepted_drafts_per_round) == (row["output_ids"][:1], [])


def test_a_sampled_batch_equals_single_runs():
    sampling = Sampling(temperature=1.2, top_p=0.95, repetition_penalty=1.1, sample_drafts=True)
    runs = [
        list(decoder().generate(PROMPTS[:6], sampling, policy="fixed", seed=5, max_new_tokens=30, batch_size=n))
        for n in (1, 6)
    ]
    assert [result.output_ids for result in runs[0]] == [result.output_ids for result in runs[1]]
    assert [result.output_ids for result in runs[0]] != [output[:30] for output in OUTPUTS[:6]]


def test_a_real_model_of_another_family_equals_transformers():
    real = Decoder(TARGET, DRAFTER, device="cpu")
    for result in real.generate(
        ["Write a python function to add two numbers.", "Hello!"], max_new_tokens=16, policy="fixed"
    ):
        plain = real._target.model.generate(torch.tensor([result.prompt_ids]), max_new_tokens=16, do_sample=False)
        assert result.output_ids == plain[0, len(result.prompt_ids) :].tolist()
        assert sum(result.accepted_drafts_per_round) > 0


# Sampling. The second record's skewed `age` and `active` are drafts, with the first record there to be penalised.
PROMPT, SAMPLES, NEW_TOKENS = ROWS[1]["prompt_ids"], 1200, 7
RECORD = ROWS[1]["output_ids"][:36]
SETTINGS = {
    "temperature": {"temperature": 1.4},
    "top-p": {"temperature": 1.8, "top_p": 0.75},
    "top-k": {"temperature": 2.0, "top_k": 2},
    "penalties": {"temperature": 1.0, "repetition_penalty": 1.1, "frequency_penalty": 1.5, "presence_penalty": 1.0},
}


def exact_law(temperature, top_p=1.0, top_k=0, repetition_penalty=1.0, frequency_penalty=0.0, presence_penalty=0.0):
    """Plain decoding, enumerated, with Transformers' own processors."""
    warpers = LogitsProcessorList(
        [TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or 640), TopPLogitsWarper(top_p)]
    )
    likely = {(): 1.0}
    for _ in range(NEW_TOKENS):
        ids = torch.tensor([PROMPT + RECORD + list(text) for text in likely])
        with torch.no_grad():
            logits = RepetitionPenaltyLogitsProcessor(repetition_penalty)(ids, target()(ids).logits[:, -1])
        for row, text in zip(logits, likely, strict=True):
            for token in set(text):
                row[token] -= frequency_penalty * text.count(token) + presence_penalty
        likely = {
            (*text, token): chance * float(row[token])
            for (text, chance), row in zip(likely.items(), warpers(ids, logits).softmax(-1), strict=True)
            for token in (row * chance >= 2e-3).nonzero().flatten().tolist()
        }
    return likely


def p_value(setting, drafter=PAIRS / "qwen3/drafter-markov", sample_drafts=True, **options):
    sampling = Sampling(**SETTINGS[setting], sample_drafts=sample_drafts)
    options = options or {"budget_fraction": 0.6}
    results = decoder(drafter).generate(
        [PROMPT + RECORD] * SAMPLES, sampling, max_new_tokens=NEW_TOKENS, seed=0, batch_size=200, **options
    )
    return chi_square([tuple(result.output_ids) for result in results], exact_law(**SETTINGS[setting]))


@pytest.mark.parametrize("setting", SETTINGS)
def test_sampling_is_exact(setting):
    assert p_value(setting) > 1e-3


@pytest.mark.parametrize(
    "options",
    [{"sample_drafts": False}, {"threshold": 0.7}, {"drafter": SPECULATORS / "reduced-vocabulary"}],
    ids=["greedy-drafts", "threshold", "reduced-vocabulary"],
)
def test_sampling_is_exact_however_drafts_are_made_and_cut(options):
    assert p_value("temperature", **options) > 1e-3


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_verifier_that_forgets_the_drafts_law_fails_the_same_test(setting, monkeypatch):
    verify = _batch.verify
    monkeypatch.setattr(
        _batch, "verify", lambda target_probs, draft_probs, *rest: verify(target_probs, draft_probs * 0, *rest)
    )
    assert p_value(setting, sample_drafts=False) < 1e-3


def test_penalties_count_the_drafts_before_each_slot():
    sampling = Sampling(frequency_penalty=2, presence_penalty=1, repetition_penalty=1.3)
    whole, one_by_one = (
        [
            result.output_ids
            for result in decoder().generate(PROMPTS[:3], sampling, max_new_tokens=40, budget_fraction=share)
        ]
        for share in (1, 0.001)
    )
    assert whole == one_by_one != [output[:40] for output in OUTPUTS[:3]]


def test_copies_keep_greedy_output_and_pass_the_block(tmp_path):
    decoder = Decoder(PAIRS / "qwen3/target", PAIRS / "qwen3/drafter-weak", device="cpu")
    prompts, outputs = ([row[name] for row in copying.repeating()] for name in ("prompt_ids", "output_ids"))
    given = {
        "max_new_tokens": copying.NEW_TOKENS,
        "profile": linear_profile(tmp_path / "p.json", fixed=1, per_token=0.01),
    }
    with_copies, without = (list(decoder.generate(prompts, copy=copy, **given)) for copy in (None, False))
    assert [each.output_ids for each in with_copies] == [each.output_ids for each in without] == outputs
    assert max(max(each.accepted_drafts_per_round) for each in with_copies) > copying.BLOCK
    assert not any(any(each.copied_per_round) for each in without)


def test_a_copy_stops_at_a_stop_token_and_the_controller_hears_only_of_returned_tokens(tmp_path, monkeypatch):
    decoder, outcomes = Decoder(PAIRS / "qwen3/target", PAIRS / "qwen3/drafter-weak", device="cpu"), []
    monkeypatch.setattr(Controller, "plan", copying.copies_alone())
    monkeypatch.setattr(Controller, "observe", lambda controller, outcome: outcomes.append(outcome))
    prompts, answers = copying.short_turns()
    profile = linear_profile(tmp_path / "p.json", fixed=1, per_token=0.01)
    for ending in ({"stop_token_ids": [copying.FULL_STOP]}, {"stop_token_ids": [], "max_new_tokens": 5}):
        outcomes.clear()
        runs = list(decoder.generate(prompts, profile=profile, **ending))
        assert [run.output_ids for run in runs] == [answer[: ending.get("max_new_tokens")] for answer in answers]
        assert sum(outcome.delivered for outcome in outcomes) == sum(len(run.output_ids) - 1 for run in runs)
        ran_on = any((outcome.accepted > outcome.gained).any() for outcome in outcomes)
        assert ran_on == ("max_new_tokens" in ending)
    outcomes.clear()
    monkeypatch.setattr(Controller, "plan", lambda controller, shape: Plan(budget=shape.max_drafts))
    decoder = Decoder(PAIRS / "qwen3/target", PAIRS / "qwen3/drafter-markov", device="cpu")
    runs = list(decoder.generate(prompts, policy="fixed", stop_token_ids=[copying.FULL_STOP]))
    delivered = sum(outcome.delivered for outcome in outcomes)
    assert sum(len(run.output_ids) - 1 for run in runs) == delivered < sum((1 + o.accepted).sum() for o in outcomes)


def test_copies_keep_the_law_of_sampled_drafts(tmp_path):
    decoder = Decoder(PAIRS / "qwen3/target", PAIRS / "qwen3/drafter-weak", device="cpu")
    given = {
        "max_new_tokens": laws.NEW_TOKENS,
        "profile": linear_profile(tmp_path / "p.json", fixed=1, per_token=0.001),
    }
    sampling = Sampling(temperature=1, sample_drafts=True)
    runs = list(decoder.generate([laws.skewed_prompt(1)] * 1000, sampling, seed=0, batch_size=100, **given))
    assert chi_square([tuple(each.output_ids) for each in runs], laws.exact_law(1)) > laws.SIGNIFICANCE
    assert 0.1 < np.mean([copied for each in runs for copied in each.copied_per_round]) < 0.9


@pytest.mark.parametrize(("family", "name"), REFERENCE_DRAFTERS)
def test_trees_give_the_same_tokens_in_fewer_rounds(family, name, dspark_generate):
    prompts, rows = PAIRS / family / f"expected/drafter-{name}.jsonl", expected(name, family)
    flags = ["--prompts", prompts, "--tree-nodes", 15, "--copy", "false", "--max-new-tokens", 96, "--json"]
    lines = list(map(json.loads, dspark_generate(*flags, family=family, name=name)[1].splitlines()))
    assert [line["output_ids"] for line in lines] == [row["output_ids"] for row in rows]
    assert {count for line in lines for count in line["verified_drafts_per_round"]} == {15}
    with_trees, with_chains = (sum(len(each["accepted_drafts_per_round"]) for each in own) for own in (lines, rows))
    assert with_trees < with_chains


def test_in_a_tree_penalties_follow_each_nodes_own_path():
    weak, sampling = decoder(PAIRS / "qwen3/drafter-weak"), Sampling(frequency_penalty=2, repetition_penalty=1.3)
    with_trees, with_chains = (
        [each.output_ids for each in weak.generate(PROMPTS, sampling, max_new_tokens=40, **how)]
        for how in ({"tree_nodes": 31}, {"policy": "fixed"})
    )
    assert with_trees == with_chains != [output[:40] for output in OUTPUTS]


@pytest.mark.parametrize(("temperature", "keeps_the_law"), [(1, True), (0.6, False)])
def test_trees_keep_the_law(temperature, keeps_the_law):
    generations = decoder(PAIRS / "qwen3/drafter-weak").generate(
        [laws.skewed_prompt(1)] * 500,
        Sampling(temperature=temperature),
        **{"max_new_tokens": laws.NEW_TOKENS, "seed": 0, "batch_size": 100, "tree_nodes": 7},
    )
    p_value = chi_square([tuple(each.output_ids) for each in generations], laws.exact_law(1))
    assert (p_value > laws.SIGNIFICANCE) == keeps_the_law


@pytest.mark.parametrize(
    ("given", "message"), [({"tree_nodes": 32}, "from 1 to 31"), ({"tree_nodes": 7, "policy": "fixed"}, "no effect")]
)
def test_a_tree_that_cannot_be_had_is_refused(given, message):
    with pytest.raises(InputError, match=message):
        decoder().generate(PROMPTS, **given)
