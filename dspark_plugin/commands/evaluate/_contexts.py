"""Acceptance by the length of the context."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import accumulate

_SHORTEST = 256


def by_context(answers: Iterable[tuple[int, list[int]]]) -> list[dict[str, float]]:
    """From each answer's prompt length and its rounds' accepted drafts. Each row ends at a power of two."""
    groups = defaultdict(list)
    for prompt_length, rounds in answers:
        contexts = accumulate((accepted + 1 for accepted in rounds), initial=prompt_length)
        for context, accepted in zip(contexts, rounds, strict=False):
            groups[max(1 << (context - 1).bit_length(), _SHORTEST)].append(accepted)
    return [
        {"up_to": end, "rounds": len(each), "accepted_length": 1 + sum(each) / len(each)}
        for end, each in sorted(groups.items())
    ]
