"""Sampled output against the target's exact law.

Only sampled drafts can leak: a greedy draft says nothing that the target's own draw depends on.
"""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from vllm import SamplingParams

from dspark_plugin.scheduler._controller import Controller
from tests.support import PAIRS, chi_square, expected
from tests.vllm_engine.engines import UNIFORM, counted, engine, speculation
from vllm_ext._worker import WorkerSide
from vllm_ext.cpu._twins import _noise

NEW_TOKENS, SAMPLES = 7, 1500
TRIMMED = {"policy": "fixed", "budget_fraction": 0.4}
SIGNIFICANCE = 1e-3


@pytest.fixture(scope="module")
def prompt():
    """A record, cut so that its skewed `age` is the first draft, and its skewed `active` a later one."""
    row = next(row for row in expected() if row["kind"] == "record")
    pieces = AutoTokenizer.from_pretrained(PAIRS / "qwen3/target").batch_decode([[t] for t in row["output_ids"]])
    return row["prompt_ids"] + row["output_ids"][: pieces.index("age") + 1]


@pytest.fixture(scope="module")
def law(prompt):
    """The probability, by Transformers, of every continuation that has at least 0.1%."""
    model = AutoModelForCausalLM.from_pretrained(PAIRS / "qwen3/target", dtype=torch.float64)
    likely = {(): 1.0}
    for _ in range(NEW_TOKENS):
        with torch.no_grad():
            rows = model(torch.tensor([prompt + list(text) for text in likely])).logits[:, -1].softmax(-1)
        likely = {
            (*text, token): chance * float(row[token])
            for (text, chance), row in zip(likely.items(), rows, strict=True)
            for token in (row * chance >= 1e-3).nonzero().flatten().tolist()
        }
    return likely


def draw(vllm, prompt, samples):
    params = [SamplingParams(max_tokens=NEW_TOKENS, seed=seed, detokenize=False) for seed in range(samples)]
    return list(map(tuple, vllm.generate([prompt] * samples, params)))


def p_value(vllm, prompt, law):
    return chi_square(draw(vllm, prompt, SAMPLES), law)


def sampled(drafter, **options):
    return speculation(drafter, options=options, draft_sample_method="probabilistic")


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
def test_the_other_policies_keep_the_law(prompt, law, policy, steep, monkeypatch):
    shares, plan = [], Controller.plan

    def noting_plan(controller, shape):
        made = plan(controller, shape)
        shares.append(made.budget / shape.max_drafts)
        return made

    monkeypatch.setattr(Controller, "plan", noting_plan)
    with engine(sampled("markov", policy=policy, profile=steep), max_num_seqs=64) as vllm:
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
    after_draft, likeliest = WorkerSide.after_draft, torch.tensor(max(law, key=law.get))

    def rank_by_token(side, output):
        after_draft(side, output)
        side._manager.confidences.copy_(torch.isin(vllm.runner.req_states.draft_tokens, likeliest))

    monkeypatch.setattr(WorkerSide, "after_draft", rank_by_token)
    with engine(sampled("markov", **TRIMMED), max_num_seqs=64) as vllm:
        assert p_value(vllm, prompt, law) < SIGNIFICANCE
