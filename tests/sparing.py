"""Plans that spare the drafter work, for both engines' tests, and what the reference decoder says of their rounds."""

import itertools
from dataclasses import replace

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
