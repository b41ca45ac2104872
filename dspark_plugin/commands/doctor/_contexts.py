"""Acceptance by the length of the context, and whether a window would raise it."""

from collections.abc import Iterator, Sequence

import numpy as np

from dspark_plugin.commands.doctor._acceptance import Blocks, measure
from dspark_plugin.commands.evaluate import by_context
from dspark_plugin.decoding import Target
from dspark_plugin.drafter import Description, Finding, added_window, with_window
from dspark_plugin.drafter.model import Drafter
from dspark_plugin.support import InputError
from dspark_plugin.support.prompts import all_lengthened
from dspark_plugin.support.reports import progress

Texts = Sequence[tuple[list[int], list[int]]]
Rows = list[dict[str, float]]

_LONG_TEXTS, _NEW_TOKENS = 4, 96
_WINDOWS = (256, 1024, 4096)
_WORTH_A_WINDOW, _FEWEST_ROUNDS = 1.1, 100  # its accepted length, over that with none
_FALLEN = 0.7  # a round's accepted drafts, over those at the shortest context


def measure_contexts(
    target: Target, drafter: Drafter, texts: Texts, own: Blocks, contexts: Sequence[int]
) -> dict[str, Rows]:
    """By `draft_window`. `own` is what `texts` gave with none, and a few of them are lengthened to each context."""
    description, longer = drafter.description, []
    for context in filter(None, contexts):
        if context + _NEW_TOKENS > target.max_length:
            raise InputError(f"--context {context} leaves no room for an answer: the target takes {target.max_length}")
        progress(f"Answering prompts of {context} tokens")
        prompts = all_lengthened([prompt for prompt, _ in texts], context)[:_LONG_TEXTS]
        longer += [(prompt, answer) for prompt in prompts if len(answer := target.answer([prompt], _NEW_TOKENS)[0]) > 1]
    longest = max(len(prompt) for prompt, _ in (*texts, *longer))
    sizes = sorted({*_WINDOWS, description.trained_length or longest}) if _takes_a_window(description) else []
    variants = {str(size): with_window(description, size) for size in sizes if size < longest}
    if not (variants or longer):
        return {"off": _rows(own, texts)}
    texts = [*texts, *longer]
    measured = measure(target, drafter, texts, {"off": description} | variants)
    return {name: _rows(blocks, texts) for name, blocks in measured.items()}


def _takes_a_window(description: Description) -> bool:
    try:
        return bool(added_window(description, _WINDOWS[0]))
    except InputError:
        return False


def _rows(blocks: Blocks, texts: Texts) -> Rows:
    met, ends = np.array(blocks.rounds()), np.cumsum([len(answer) - 1 for _, answer in texts])
    rounds = np.split(blocks.accepted[met], met.searchsorted(ends[:-1]))
    return by_context((len(prompt), own.tolist()) for (prompt, _), own in zip(texts, rounds, strict=True))


def judge_contexts(found: dict[str, Rows], description: Description) -> Iterator[Finding]:
    longest = found["off"][-1]
    lengths = {name: rows[-1]["accepted_length"] for name, rows in found.items()}
    best, served = max(lengths, key=lengths.__getitem__), str(added_window(description, "auto") or "off")
    usual = lengths.get(served, lengths["off"])
    shortest = next((row for row in found["off"] if row["rounds"] >= _FEWEST_ROUNDS), longest)
    has_fallen = shortest is not longest and usual - 1 < _FALLEN * (shortest["accepted_length"] - 1)
    if has_fallen and longest["rounds"] >= _FEWEST_ROUNDS / 2:
        cause = (
            f"Accepted length falls with context, from {shortest['accepted_length']:.2f} at up to "
            f"{shortest['up_to']:,} tokens to {usual:.2f} at up to {longest['up_to']:,}"
        )
        yield Finding("warning", "context", cause, "Fine-tune it on such prompts with `dspark train --init`")
    if longest["rounds"] >= _FEWEST_ROUNDS and lengths[best] > _WORTH_A_WINDOW * usual:
        cause = (
            f"At contexts up to {longest['up_to']:,} tokens, accepted length is {usual:.2f} by default, and "
            f"{lengths[best]:.2f} with draft_window {best}"
        )
        yield Finding("note", "context", cause, f"For such traffic, set option draft_window to {best}")
