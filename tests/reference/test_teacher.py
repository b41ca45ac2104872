"""The target's answers, and the states that training keeps of them."""

from collections import Counter

import pytest
import torch
from scipy.stats import chisquare

from dspark_plugin.commands.train._batches import Example
from dspark_plugin.commands.train._teacher import Teacher
from dspark_plugin.decoding._target import Target
from dspark_plugin.drafter._checkpoint import Checkpoint
from tests.support import PAIRS, SPECULATORS, expected


@pytest.mark.parametrize("family", ["qwen3", "gemma4"])
def test_a_batch_whose_rows_stop_apart_gives_the_recorded_answers(family):
    target, rows = Target(PAIRS / family / "target", device="cpu"), expected(family=family)
    target.stop_tokens |= {rows[0]["output_ids"][9], rows[1]["output_ids"][30]}
    answers = target.answer([row["prompt_ids"] for row in rows], 96)
    assert len(set(map(len, answers))) > 2
    for answer, row in zip(answers, rows, strict=True):
        assert answer == row["output_ids"][: len(answer)]
        assert not target.stop_tokens & set(answer[:-1])
        assert answer[-1] in target.stop_tokens or len(answer) == 96


def test_sampled_answers_follow_the_targets_law():
    target, prompt = Target(PAIRS / "qwen3/target", device="cpu"), expected()[0]["prompt_ids"][:2]
    torch.manual_seed(0)
    counts = Counter(token for [token] in target.answer([prompt] * 2000, 1, temperature=2.0))

    def p_value(temperature):
        law = (target.model(torch.tensor([prompt])).logits[0, -1].double() / temperature).softmax(-1)
        chances, tokens = (part.tolist() for part in law.topk(4))
        seen = [counts[token] for token in tokens]
        return chisquare([*seen, 2000 - sum(seen)], [2000 * each for each in (*chances, 1 - sum(chances))]).pvalue

    assert p_value(2.0) > 0.001 > p_value(1.5)


def test_what_is_kept_of_answering_is_what_a_pass_over_the_text_gives():
    target, prompts = Target(PAIRS / "qwen3/target", device="cpu"), [row["prompt_ids"] for row in expected()[:4]]
    target.stop_tokens.add(expected()[0]["output_ids"][5])
    description = Checkpoint(str(SPECULATORS / "reduced-vocabulary")).description()
    roomy, cramped = Teacher(target, description, 2**30), Teacher(target, description, 1)
    answers, passes = roomy.answer(prompts, 12, 0), []
    assert cramped.answer(prompts, 12, 0) == answers
    examples = [Example(prompt + answer, [], len(prompt)) for prompt, answer in zip(prompts, answers, strict=True)]
    target.model.register_forward_hook(lambda model, given, output: passes.append(len(given[0])))
    kept, computed = roomy.read(examples), cramped.read(examples)
    assert passes == [3], "one had room for all four texts, and the other for the first"
    assert torch.allclose(kept.states, computed.states, atol=1e-3)
    for example, *pair in zip(examples, kept.normalisers, computed.normalisers, strict=True):
        assert torch.allclose(*(each[example.answer_at :] for each in pair), atol=1e-3)
