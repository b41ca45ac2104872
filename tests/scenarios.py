"""What each engine must do alike. A `generate` takes prompts as ids and a length, and runs them at once."""

import dataclasses
from unittest import mock

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from dspark_plugin.decoding import Decoder
from dspark_plugin.drafter._bundled import TARGET
from dspark_plugin.runtime.device._clock import StepClock
from dspark_plugin.scheduler._controller import Controller, Plan
from dspark_plugin.scheduler.confidence import COPY
from dspark_plugin.scheduler.cost._fit import Samples
from dspark_plugin.scheduler.cost._profile import load_profile
from dspark_plugin.support.prompts import PROMPTS
from tests.support import PAIRS, expected, linear_profile

_MORE = [
    ("code", "Write a python function to reverse the words of a sentence."),
    ("code", "Write a python function to count the vowels in a string."),
    ("chat", "Write a short toast for a friend who is moving abroad."),
    ("chat", "Why do some people prefer rainy days?"),
]


DAMAGED_TENSORS = pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"drop": ["layers.1.mlp.up_proj.weight"]}, "missing: layers.1.mlp.up_proj.weight"),
        ({"markov_head.gate_proj.weight": torch.zeros(32, 160)}, "not used by this config: markov_head.gate_proj"),
        ({"fc.weight": torch.zeros(128, 384, dtype=torch.int8)}, r"packed or quantised weights: fc\.weight"),
    ],
)


def smollm2_prompts():
    """Four of code, and four of chat."""
    tokenizer, by_domain = AutoTokenizer.from_pretrained(TARGET), {"code": [], "chat": []}
    for domain, text in [*PROMPTS, *_MORE]:
        chat = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
        by_domain.get(domain, []).append(chat["input_ids"])
    return by_domain


def break_even_profile(folder):
    """For SmolLM2: drafting pays for one request of code, but not for chat, and not for sixteen of anything."""
    return linear_profile(folder / "break-even.json", fixed=0.03, per_token=0.004, draft=0.014, draft_per_request=0.008)


def timed_by(profile):
    """A step clock for a machine with these costs and 10% noise, so that what is learned does not hang on this one."""
    cost, finished, rng = load_profile(profile).cost, StepClock.finished, np.random.default_rng(0)

    def priced(sample):
        seconds = Samples.of([sample], cost).predicted_by(cost).item() if sample.requests else sample.seconds
        return dataclasses.replace(sample, seconds=seconds * rng.lognormal(0, 0.1))

    return lambda clock: list(map(priced, finished(clock)))


def miscounted_rounds(outcome, block_size=7, copy_size=15):
    """A round proposes a block or a copy. With neither, it proposes only the empty slots that were verified."""
    copies, proposed = outcome.lookups.get(COPY), outcome.proposed
    filled = outcome.has_drafts | (copies.chosen & (copies.matched > 0) if copies else False)
    least = np.where(outcome.has_drafts, block_size, np.minimum(copies.lengths, block_size)) if copies else block_size
    right = np.where(filled, (least <= proposed) & (proposed <= copy_size), proposed == outcome.verify_lens)
    return int((~right).sum())


def verified_share(count):
    return count["verified_tokens"] / count["proposed_tokens"]


def check_budget_follows_text_and_load(generate, counted, plain):
    prompts, alone = smollm2_prompts(), {}
    for domain, group in prompts.items():
        with counted() as alone[domain]:
            assert [generate([prompt], 48)[0] for prompt in group] == plain[domain]
    with counted() as together:
        assert generate(prompts["code"] + prompts["chat"], 48) == plain["code"] + plain["chat"]
    print({name: round(verified_share(count), 2) for name, count in (alone | {"8 at once": together}).items()})
    assert verified_share(alone["chat"]) < 0.8 * verified_share(alone["code"])
    assert verified_share(together) < 0.8 * verified_share(alone["code"] + alone["chat"])


def check_drafting_stops_and_resumes(generate, counted, plain, decisions):
    """`decisions` returns, for every decode step so far, whether drafting was thought to pay."""
    prompts, accepted = smollm2_prompts(), []
    phases = [("code", 1, True), ("chat", 1, False), ("code", 1, True), ("code", 16, False), ("code", 1, True)]
    for domain, concurrency, pays in phases:
        start = len(decisions())
        with counted() as count:
            if concurrency == 1:
                assert [generate([prompt], 48)[0] for prompt in prompts[domain]] == plain[domain]
            else:  # twice, since the early probes at a new load finish one batch in some 24 steps
                assert [generate(prompts[domain] * 4, 48) for _ in range(2)] == [plain[domain] * 4] * 2
        phase = decisions()[start:]
        print(domain, concurrency, "".join(".D"[drafts] for drafts in phase))
        assert pays in phase[:100]
        assert np.mean(phase[phase.index(pays) :]) > 0.7 if pays else np.mean(phase[phase.index(pays) :]) < 0.3
        assert pays or count["plain_rounds"] >= 0.7 * concurrency * phase.count(False)
        if pays:
            accepted.append(count["accepted_tokens"] / (count["rounds"] - count["plain_rounds"]))
    print(accepted)
    assert min(accepted[1:]) > 0.9 * accepted[0]


PLANNED_PROMPTS = [row["prompt_ids"] for row in expected("weak")[:4]]


def reference_budgets(profile):
    """The controller's budgets for those prompts, one after another, when the reference decoder feeds it."""
    budgets, plan = [], Controller.plan
    with mock.patch.object(Controller, "plan", lambda *args: (made := plan(*args), budgets.append(made.budget))[0]):
        decoder = Decoder(PAIRS / "qwen3/target", PAIRS / "qwen3/drafter-weak", device="cpu")
        list(decoder.generate(PLANNED_PROMPTS, profile=profile, copy=False, batch_size=1, max_new_tokens=96))
    assert len(set(budgets)) > 2
    return budgets


def pausing(paused):
    """A controller that accepts no draft, so that every position is a round, and drafts nothing while `paused`."""
    return lambda controller, shape: Plan(budget=0, draft=not paused(shape))
