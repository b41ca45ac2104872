"""Sampled output against the target's exact law.

Only sampled drafts can leak: a greedy draft says nothing that the target's own draw depends on.
"""

import numpy as np
import pytest
import torch
from vllm import SamplingParams

from dspark_plugin.scheduler._controller import Controller
from tests.laws import (
    FILTERS,
    NEW_TOKENS,
    SAMPLES,
    SIGNIFICANCE,
    UNFILTERED,
    check_same_law,
    exact_law,
    same_law_p_value,
    skewed_prompt,
)
from tests.support import chi_square, linear_profile
from tests.vllm_engine.engines import UNIFORM, counted, engine, speculation
from vllm_ext.cpu._kernels import _noise
from vllm_ext.worker._step import WorkerSide

TRIMMED = {"policy": "fixed", "budget_fraction": 0.4}


@pytest.fixture
def prompt():
    return skewed_prompt()


@pytest.fixture
def law():
    return exact_law()


def draw(vllm, prompt, samples):
    """With no seeds, which would bypass rejection sampling. The engine's own seed makes a run repeat."""
    params = SamplingParams(max_tokens=NEW_TOKENS, detokenize=False)
    return list(map(tuple, vllm.generate([prompt] * samples, params)))


def p_value(vllm, prompt, law):
    return chi_square(draw(vllm, prompt, SAMPLES), law)


def sampled(drafter, **options):
    return speculation(drafter, options=options, draft_sample_method="probabilistic")


@pytest.mark.every_release
@pytest.mark.parametrize(
    ("drafter", "mode"), [("weak", {}), ("weak", UNIFORM), ("markov", {})], ids=["weak", "weak-uniform", "markov"]
)
def test_trimmed_blocks_keep_the_law(prompt, law, drafter, mode):
    with engine(sampled(drafter, **TRIMMED), max_num_seqs=64, **mode) as vllm, counted() as count:
        assert p_value(vllm, prompt, law) > SIGNIFICANCE
    assert count["verified_tokens"] / count["proposed_tokens"] == pytest.approx(0.4, abs=0.04)
    assert 0 < count["accepted_tokens"] < count["verified_tokens"]


def test_the_engines_own_kernels_draw_the_very_same_samples(prompt):
    """They take over a second a sample, too slow to be counted. So they are held to what was counted."""
    drawn = []
    for kernels in ("1", "interpret"):
        with engine(sampled("weak", **TRIMMED), env={"DSPARK_CPU": kernels}) as vllm:
            drawn.append(draw(vllm, prompt, 12))
    assert drawn[0] == drawn[1]
    assert len(set(drawn[0])) > 2


@pytest.mark.parametrize("policy", ["auto", "cap-accept"])
def test_the_other_policies_keep_the_law(prompt, law, policy, tmp_path, monkeypatch):
    profile = linear_profile(tmp_path / "p.json", fixed=0.04, per_token=0.002, draft=1e-9)  # it trims 64 requests
    shares, plan = [], Controller.plan

    def noting_plan(controller, shape):
        made = plan(controller, shape)
        shares.extend([made.budget / shape.max_drafts] if shape.max_drafts else [])
        return made

    monkeypatch.setattr(Controller, "plan", noting_plan)
    with engine(sampled("markov", policy=policy, profile=str(profile), learn=False), max_num_seqs=64) as vllm:
        assert p_value(vllm, prompt, law) > SIGNIFICANCE
    assert 0.05 < np.mean(shares) < 0.8, "blocks should have been cut, but not to nothing"


def test_a_lenient_verifier_fails_the_same_test(prompt, law, monkeypatch):
    uniform = _noise.uniform
    monkeypatch.setattr(_noise, "uniform", lambda seed, position: uniform(seed, position) / 1000)
    with engine(sampled("weak", **TRIMMED), max_num_seqs=64) as vllm:
        assert p_value(vllm, prompt, law) < SIGNIFICANCE


def test_a_scheduler_that_reads_the_drafts_fails_the_same_test(prompt, law, monkeypatch):
    """A slot goes first if its own token is a likely one.

    Such a leak is as large as the drafter's chance of that token, so it takes the good drafter to show it.
    """
    make_report, likeliest = WorkerSide.report, torch.tensor(max(law, key=law.get))

    def rank_by_token(side, replayed):
        report = make_report(side, replayed)
        side.manager.confidences.copy_(torch.isin(vllm.runner.req_states.draft_tokens, likeliest))
        return report

    monkeypatch.setattr(WorkerSide, "report", rank_by_token)
    with engine(sampled("markov", **TRIMMED), max_num_seqs=64) as vllm:
        assert p_value(vllm, prompt, law) < SIGNIFICANCE


def by_filter(vllm, prompt, samples):
    """Several kinds share each batch, with greedy requests among them. Penalties are slow here, so they have fewer."""
    kinds, found = {**FILTERS, **UNFILTERED, "greedy": {"temperature": 0}}, {}
    for names in (["top-k", "top-p", "min-p", *UNFILTERED, "greedy"], ["penalties"] * 7 + ["greedy"]):
        params = [SamplingParams(max_tokens=NEW_TOKENS, detokenize=False, **kinds[name]) for name in names]
        turns = samples // names.count(names[0])
        texts = vllm.generate([prompt] * (turns * len(names)), params * turns)
        for name, text in zip(names * turns, texts, strict=True):
            found.setdefault(name, []).append(tuple(text))
    return found


@pytest.fixture(scope="module")
def plain_by_filter():
    with engine(None, max_num_seqs=64, seed=1) as vllm:
        return by_filter(vllm, skewed_prompt(), 280)


@pytest.mark.parametrize("name", FILTERS)
def test_each_filter_changes_the_law_enough_to_be_seen(name, plain_by_filter):
    assert same_law_p_value(plain_by_filter[name], plain_by_filter[FILTERS[name]["temperature"]]) < SIGNIFICANCE


def test_in_a_mixed_batch_each_filter_gives_plain_decodings_law(prompt, plain_by_filter):
    with engine(sampled("markov", budget_fraction=0.5), max_num_seqs=64) as vllm, counted() as count:
        found = by_filter(vllm, prompt, 280)
    assert found.pop("greedy") == plain_by_filter["greedy"]
    for name, texts in found.items():
        check_same_law(texts, plain_by_filter[name])
    assert 0 < count["accepted_tokens"] < count["verified_tokens"] < count["proposed_tokens"]


def test_in_bfloat16_the_law_is_plain_decodings(prompt):
    drawn = []
    for seed, spec in enumerate((None, sampled("markov", budget_fraction=0.5))):
        with engine(spec, dtype="bfloat16", max_num_seqs=64, seed=seed) as vllm, counted() as count:
            drawn.append(draw(vllm, prompt, 800))
    check_same_law(*drawn)
    assert 0 < count["accepted_tokens"] < count["verified_tokens"] < count["proposed_tokens"]
