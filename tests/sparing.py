"""Plans that spare the drafter work, for both engines' tests, and what the reference decoder says of their rounds."""

import itertools
from collections import defaultdict
from dataclasses import replace

import numpy as np

from dspark_plugin.decoding import Decoder
from dspark_plugin.scheduler import Plan
from tests.support import PAIRS


def whole_blocks(controller, shape):
    return Plan(budget=shape.max_drafts)


def plain_at_first(steps=10):
    counter = itertools.count()
    return lambda controller, shape: (
        Plan(budget=0, draft=False) if next(counter) < steps else Plan(budget=shape.max_drafts)
    )


def resting_by_turns(*, drafts_ahead):
    """Whole blocks, but for every other request. Which half rests changes every five steps."""
    counter, numbers = itertools.count(), {}

    def plan(controller, shape):
        turn = next(counter) // 5
        resting = {each for each in shape.ids if (numbers.setdefault(each, len(numbers)) + turn) % 2}
        if len(resting) == shape.anchors:
            resting = set()
        made = Plan(budget=shape.max_drafts, resting=frozenset(resting))
        return made if drafts_ahead else replace(made, budget=shape.without_blocks(len(resting)).max_drafts)

    return plan


def reference_rounds(prompts, **options):
    """For each prompt, the accepted drafts of each round."""
    decoder = Decoder(PAIRS / "qwen3/target", PAIRS / "qwen3/drafter-markov", device="cpu", **options)
    return [each.accepted_drafts_per_round for each in decoder.generate(prompts, threshold=0, max_new_tokens=96)]


def wrong_blocks(rounds, row, *, at_least):
    """Of (context, accepted drafts): how many are not what a drafter with the whole context gets there."""
    text = row["prompt_ids"] + row["output_ids"]
    rounds = [(context, accepted) for context, accepted in rounds if context + 9 < len(text)]
    assert len(rounds) >= at_least
    wanted = reference_rounds([text[: context - 1] for context, _ in rounds])
    return sum(accepted != own[0] for (_, accepted), own in zip(rounds, wanted, strict=True))


def light_by_turns():
    """Each light pass in turn, and every other time with copies. Slots that no source filled are verified too."""
    counter = itertools.count()

    def plan(controller, shape):
        turn, place = divmod(next(counter), len(passes := controller.abilities.light_passes))
        copies = {"lookups": controller.abilities.lookups, "lookup_slots": 7} if turn % 2 else {}
        return Plan(budget=shape.max_drafts, light_pass=passes[place], **copies)

    return plan


def first_drafts(outcome):
    """Of a step with a light pass: the pass, its rounds with a known first draft, and those in which that was right."""
    known, right = outcome.drafter_labels()
    assert not outcome.light_pass or known.max(initial=0) <= outcome.light_pass.slots
    return outcome.light_pass and [*outcome.light_pass, int((known > 0).sum()), int((right > 0).sum())]


def check_each_light_pass_drafts_well(steps):
    """Whole passes of the tiny drafter get 0.9 of their first drafts right. A pass that reads wrong rows gets none."""
    totals = defaultdict(lambda: np.zeros(2))
    for slots, shortlisted, *counts in filter(None, steps):
        totals[slots, shortlisted] += counts
    assert totals.keys() == {(7, True), (4, True), (2, True), (4, False), (2, False)}
    assert min(right / known for known, right in totals.values()) > 0.6


def dormant_when_told(path):
    """Whole blocks. Requests are admitted dormant once a step has found that file."""
    return lambda controller, shape: Plan(budget=shape.max_drafts, admits_dormant=path.exists())
