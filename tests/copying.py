"""Prompts whose answers repeat them, and plans that copy, for the reference decoder and both engines."""

import functools
import itertools
from dataclasses import replace

import torch
from transformers import AutoModelForCausalLM

from dspark_plugin.scheduler import Plan
from tests.support import PAIRS, expected

BLOCK, SIZE, NEW_TOKENS = 7, 15, 48


@functools.cache
def repeating():
    """Stories that were asked for once before, and go round in circles. `output_ids` are by Transformers."""
    model, rows = AutoModelForCausalLM.from_pretrained(PAIRS / "qwen3/target", dtype=torch.float32), []
    for row in [row for row in expected() if row["kind"] == "story"][:4]:
        text = list(prompt := row["prompt_ids"] + row["output_ids"] + row["prompt_ids"])
        while len(text) < len(prompt) + NEW_TOKENS and text[-1] != model.generation_config.eos_token_id:
            text.append(int(model(torch.tensor([text])).logits[0, -1].argmax()))
        rows.append({"prompt_ids": prompt, "output_ids": text[len(prompt) :]})
    return rows


def planning(*turns):
    """Steps that take these in turn: whether the drafter runs, the share that is verified, and whether some rest."""
    cycle = itertools.cycle(turns)

    def plan(controller, shape):
        draft, share, rests = next(cycle)
        reach = max(shape.reach, BLOCK) if share else 0
        resting = frozenset(shape.ids[1::2] if rests and controller._freedom.may_rest else ())
        blocks = Plan(budget=0, draft=draft, copy=True, reach=reach, resting=resting)
        if controller._drafts_ahead:  # this step's blocks are the last one's
            return controller._plan(shape, share or 1, blocks)
        if share and (lengths := controller._freedom.lengths):
            share = max(length for length in lengths if length <= max(share * reach, 1)) / reach
        return controller._plan(shape.under(blocks), share, blocks)

    return plan


def copies_alone():
    return planning((False, 1, False))


def both_sources():
    return planning((True, 1, False))


def every_kind():
    wide = planning((True, 1, False), (False, 0.5, False), (True, 0.4, True), (False, 0, False), (False, 1, False))
    narrow = itertools.cycle([False, False, True])
    return lambda controller, shape: wide(controller, replace(shape, reach=0) if next(narrow) else shape)


def check_exact_and_long(generate, counted):
    """`generate` takes prompts and a length."""
    prompts, outputs = ([row[name] for row in repeating()] for name in ("prompt_ids", "output_ids"))
    with counted() as count:
        assert generate(prompts, NEW_TOKENS) == outputs
        assert [generate([prompt], NEW_TOKENS)[0] for prompt in prompts[:2]] == outputs[:2]  # from the prefix cache
    assert count["controller_errors"] == 0 < count["copied_accepted_tokens"] < count["copied_tokens"]
    assert count["copied_tokens"] <= count["verified_tokens"] <= count["proposed_tokens"]
    return count


def check_ends_inside_a_copy(generate):
    """Every length, so that most fall inside one. `generate` also takes a stop token."""
    row = repeating()[3]
    prompt, output = row["prompt_ids"], row["output_ids"]
    assert [generate([prompt], length)[0] for length in range(9, 30, 4)] == [output[:n] for n in range(9, 30, 4)]
    for stop in {*output[3:20]}:
        assert generate([prompt], NEW_TOKENS, stop) == [output[: output.index(stop) + 1]]


def most_accepted(outcomes):
    return max(count for outcome in outcomes for count in outcome["accepted"])


def check_delivered(generate, outcomes):
    """Of a block that passes the limit on length, only what the user gets counts. The prefill gives one token."""
    lengths = range(20, 24)
    assert [len(generate([repeating()[3]["prompt_ids"]], length)[0]) for length in lengths] == [*lengths]
    delivered = sum(outcome["delivered"] for outcome in outcomes())
    assert sum(lengths) - len(lengths) == delivered < sum(1 + n for each in outcomes() for n in each["accepted"])


def strangers():
    """A story, and a prompt that ends as many of its sentences begin. Returns both, and the story's own tokens."""
    story = repeating()[3]["prompt_ids"]
    other = expected()[0]["prompt_ids"] + story[-20:-17]
    return story, other, set(story) - set(other) - {0}
