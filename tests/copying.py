"""Prompts whose answers repeat them, and plans that copy, for the reference decoder and both engines."""

import functools
import itertools
from dataclasses import replace

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from dspark_plugin.scheduler import Drafting, Plan
from dspark_plugin.scheduler.confidence import COPY
from tests.support import PAIRS, expected

BLOCK, SIZE, NEW_TOKENS = 7, 15, 48
FULL_STOP = 268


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


def planning(*turns, block=BLOCK):
    """Steps that take these in turn: whether the drafter runs, the share that is verified, and whether some rest."""
    cycle = itertools.cycle(turns)

    def plan(controller, shape):
        draft, share, rests = next(cycle)
        abilities = controller.abilities
        slots = max(shape.max_lookup_slots, block) if share else 0
        resting = frozenset(shape.ids[1::2] if rests and abilities.may_rest and abilities.ragged else ())
        blocks = Plan(budget=0, draft=draft, lookups=(COPY,), lookup_slots=slots, resting=resting)
        if abilities.drafting is Drafting.AT_END:  # this step's blocks are the last one's
            return blocks.verifying(share or 1, shape, ragged=abilities.ragged)
        if share and abilities.lengths:
            share = max(length for length in abilities.lengths if length <= max(share * slots, 1)) / slots
        return blocks.verifying(share, shape.with_blocks_of(blocks), ragged=abilities.ragged)

    return plan


def copies_alone():
    return planning((False, 1, False))


def both_sources():
    return planning((True, 1, False))


def every_kind(block=BLOCK):
    turns = (True, 1, False), (False, 0.5, False), (True, 0.4, True), (False, 0, False), (False, 1, False)
    wide = planning(*turns, block=block)
    narrow = itertools.cycle([False, False, True])
    return lambda controller, shape: wide(controller, replace(shape, max_lookup_slots=0) if next(narrow) else shape)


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


def past_the_joins(outcome):
    """For each block that a copy took over after the drafter's first tokens: the copy's tokens that were accepted."""
    at = outcome.lookups[COPY].joined_at if COPY in outcome.lookups else 0
    return (outcome.accepted - at)[np.broadcast_to(at, outcome.accepted.shape) > 0].tolist()


def check_joins(outcomes):
    assert max(count for outcome in outcomes for count in outcome["past_the_joins"]) > 0


def check_delivered(generate, outcomes):
    """Of a block that passes the limit on length, only what the user gets counts. The prefill gives one token."""
    lengths = range(20, 24)
    assert [len(generate([repeating()[3]["prompt_ids"]], length)[0]) for length in lengths] == [*lengths]
    delivered = sum(outcome["delivered"] for outcome in outcomes())
    assert sum(lengths) - len(lengths) == delivered < sum(1 + n for each in outcomes() for n in each["accepted"])


@functools.cache
def short_turns():
    """Chats and their next answers. A turn is a sentence that ends in `FULL_STOP`, and the answer repeats one.

    Left to go on, the target would also repeat the turn that followed it.
    """
    found = []
    for row in repeating():
        text = row["prompt_ids"] + row["output_ids"]
        ends = [at + 1 for at in range(len(row["prompt_ids"]), len(text) - 3) if text[at] == FULL_STOP]
        for start, end in itertools.pairwise(ends):
            quoted = text[start - 1 : end + 3]
            if any(text[at : at + len(quoted)] == quoted for at in range(start - len(quoted) + 4)):
                found.append((text[:start], text[start:end]))
    assert len(found) >= 4
    return tuple(map(list, zip(*found[-4:], strict=True)))


def check_only_returned_tokens_count(generate, counted):
    """`generate` takes prompts, and ends each answer in its own way. The prefill gives each answer's first token."""
    prompts, _ = short_turns()
    with counted() as count:
        answers = generate(prompts)
    returned = sum(map(len, answers))
    assert 0 < count["accepted_tokens"] <= returned
    assert count["rounds"] + count["accepted_tokens"] == returned - len(prompts), "the accepted length is the true one"
    assert count["position_accepted"] == count["accepted_tokens"] >= count["copied_accepted_tokens"]
    assert count["wasted_tokens"] == count["verified_tokens"] - count["accepted_tokens"]
    assert count["controller_errors"] == 0
    return answers, count


def check_a_copy_stops_at_a_stop_token(generate, counted, outcomes):
    """For an engine that verifies whole copies and nothing else. `generate` also takes a length and a stop token."""

    def accepted_by_the_target(*ending):
        before = len(outcomes())
        answers, count = check_only_returned_tokens_count(lambda prompts: generate(prompts, *ending), counted)
        return answers, count["accepted_tokens"], sum(sum(each["accepted"]) for each in outcomes()[before:])

    answers, gained, accepted = accepted_by_the_target(NEW_TOKENS, FULL_STOP)
    assert answers == short_turns()[1]
    assert accepted == gained
    _, gained, accepted = accepted_by_the_target(max(map(len, answers)))  # with no stop token, copies run on
    assert accepted > gained


def ending_again():
    """A chat whose answer has four tokens to go, the last of them the model's own stop token, as in the turn before."""
    row = next(row for row in expected() if row["kind"] == "record")
    return row["prompt_ids"] + row["output_ids"] + row["prompt_ids"] + row["output_ids"][:-4]


def first_copys_length(outcomes):
    return next(length for outcome in outcomes for length in outcome["copy_lengths"])


def strangers():
    """A story, and a prompt that ends as many of its sentences begin. Returns both, and the story's own tokens."""
    story = repeating()[3]["prompt_ids"]
    other = expected()[0]["prompt_ids"] + story[-20:-17]
    return story, other, set(story) - set(other) - {0}
