"""The search for copies, and the device step around it."""

import random

import numpy as np
import pytest
import torch

from dspark_plugin.runtime.device import LOOKUPS, DeviceStep, DrafterOutput, Texts
from dspark_plugin.runtime.device.kernels import LONGEST_MATCH, PAGE_TOKENS, _on_host, find_copy
from dspark_plugin.runtime.planning import FIRST_SHIFT, StepPlan
from dspark_plugin.scheduler import Abilities, Plan, Sources
from dspark_plugin.scheduler.confidence import COPY, Calibration, lookup_logits

CPU, SLOTS = torch.device("cpu"), 6


def by_brute_force(text):
    def matched(end):
        return next(n for n in range(99) if n in (LONGEST_MATCH, end + 1) or text[end - n] != text[-1 - n])

    length, end = max(((matched(end), end) for end in range(len(text) - 1)), default=(0, -1))
    for at in range(SLOTS):
        text = [*text, text[end + 1 + at] if length else 0]
    return text[-SLOTS:], length


def texts_of(history, rows, lengths):
    return Texts(history, torch.tensor(rows), torch.tensor(lengths), False, 0, max(lengths))


def proposed(lookup, history, rows, lengths):
    matched, tokens = torch.zeros(len(rows), dtype=torch.int32), torch.zeros(len(rows), SLOTS, dtype=torch.int32)
    lookup.propose(texts_of(history, rows, lengths), matched, tokens)
    return list(zip(tokens.tolist(), matched.tolist(), strict=True))


@pytest.mark.parametrize("seed", range(12))
def test_a_copy_is_what_followed_the_latest_longest_match_in_the_requests_own_text(seed):
    rng = random.Random(seed)
    lengths = rng.choices([1, 2, 17, 300, PAGE_TOKENS, PAGE_TOKENS + 1, 2500], k=5)
    texts = [rng.choices(range(rng.choice([1, 2, 5, 999])), k=length) for length in lengths]
    texts[0] += texts[0][:40]
    history, rows = torch.randint(1000, 1002, (8, 2600), dtype=torch.int32), rng.sample(range(8), 5)
    for row, text in zip(rows, texts, strict=True):
        history[row, : len(text)] = torch.tensor(text)
    found = proposed(LOOKUPS[COPY](8, CPU), history, rows, list(map(len, texts)))
    assert found == [find_copy(text, SLOTS) for text in texts] == list(map(by_brute_force, texts))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("requests", "most_pages", "most_steps"), [(1, 64, 2), (16, 4, 50)])
def test_a_long_text_is_searched_a_part_at_a_time_and_an_old_match_is_found_and_then_followed(
    requests, most_pages, most_steps, seed, monkeypatch
):
    length, read, best_rank = 100 * PAGE_TOKENS, [], _on_host._best_rank
    source = random.Random(seed).randrange(length // 2)
    history = torch.arange(length + 200, dtype=torch.int32)[None].repeat(requests, 1)
    history[:, length - 20 :] = history[:, source : source + 220].clone()

    def counted(text, spans):
        read[-1] += sum(stop - start for start, stop in spans)
        return best_rank(text, spans)

    monkeypatch.setattr(_on_host, "_best_rank", counted)
    lookup, found = LOOKUPS[COPY](requests, CPU), []
    for step in range(most_steps + 20):
        read.append(0)
        tokens, matched = proposed(lookup, history, range(requests), [length + step] * requests)[-1]
        found.append((tokens, matched) == (history[0, length + step :][:SLOTS].tolist(), LONGEST_MATCH))
    first = found.index(True)
    assert 0 < max(read) <= requests * most_pages * PAGE_TOKENS
    assert first < most_steps
    assert all(found[first:])
    assert not any(read[first + 1 :])
    lookup.forget(torch.arange(requests))
    read.append(0)
    proposed(lookup, history, range(requests), [length] * requests)
    assert read[-1] > 0, "a new request in the same row starts with no cursor"


def made_blocks(logits, plan, sources, kinds, shifts, drafts=(99, 99, 99)):
    """Each text is a count that has begun again, so its copy is 3, 4, 5 and so on. 99 is nowhere in it."""
    requests, slots = len(logits), max(plan.lookup_slots, logits.shape[1])
    device = DeviceStep(block_size=3, copy_size=SLOTS, rows=requests, vocab_size=100, steps_in_flight=1, device=CPU)
    device.admit(dict.fromkeys(range(requests), ()))
    inputs = np.column_stack([kinds, np.ones(requests), shifts]).astype(np.float32)
    assert inputs.shape[1] == FIRST_SHIFT + len(sources.all)
    ids = list(range(requests))
    step = StepPlan(plan=plan, ids=ids, scales_and_biases=sources.scales_and_biases(), request_inputs=inputs)
    history = torch.tensor([[*range(20), 0, 1, 2]] * requests, dtype=torch.int32)
    drafter = DrafterOutput(
        torch.tensor([drafts] * requests), torch.tensor(logits, dtype=torch.float32), are_logits=True
    )
    tokens, chances = torch.full((requests, slots), -1), torch.zeros(requests, slots)
    texts = texts_of(history, ids, [23] * requests)
    device.make_blocks(step, ids, texts, drafter, tokens=tokens, chances=chances, chances_by_row=False)
    return device, tokens.numpy(), chances.numpy()


def sources_with_random_calibrations(rng):
    sources = Sources(Calibration.identity(3), Abilities(block_size=3, ragged=True, copy_size=SLOTS))
    for source in sources.all:
        source.calibration.table = rng.random(source.calibration.table.shape)
    return sources


@pytest.mark.parametrize("seed", range(5))
def test_the_device_calibrates_as_the_controller_does(seed):
    rng = np.random.default_rng(seed)
    sources, plan = sources_with_random_calibrations(rng), Plan(budget=0, lookups=(COPY,), lookup_slots=SLOTS)
    logits, kinds = rng.choice([-np.inf, -2, 0.5, 9, np.nan], (64, 3)), rng.integers(0, 3, 64)
    shifts = rng.normal(size=(64, 2))
    device, tokens, chances = made_blocks(logits, plan, sources, kinds, shifts)
    drafted = device.drawn_slots.numpy() > 0
    of_drafts = sources.drafter.calibration.confidences(logits, kinds, shifts[:, 1])
    of_copies = sources.lookups[COPY].calibration.confidences(lookup_logits(np.full(64, 3), SLOTS), kinds, shifts[:, 0])
    assert 0 < drafted.sum() < 64
    assert chances == pytest.approx(
        np.where(drafted[:, None], np.pad(of_drafts, ((0, 0), (0, 3))), of_copies), abs=1e-6
    )
    assert (tokens == np.where(drafted[:, None], [99, 99, 99, 0, 0, 0], [3, 4, 5, 6, 7, 8])).all()


@pytest.mark.parametrize(
    ("drafts", "logits", "block", "drawn_slots"),
    [
        ((99, 10, 11), (9, 9, 9), [99, 10, 11, 12, 13, 14], 3),
        ((14, 15, 99), (9, 9, -9), [14, 15, 16, 17, 18, 19], 2),
        ((14, 15, 99), (-9, 9, 9), [3, 4, 5, 6, 7, 8], 0),
        ((99, 1, 2), (9, 9, 9), [99, 1, 2, 99, 1, 2], 3),
    ],
    ids=["past the block", "inside it", "from the start", "into the drafts"],
)
def test_a_copy_takes_over_from_the_drafter_where_it_is_worth_more(drafts, logits, block, drawn_slots):
    sources = Sources(Calibration.identity(3), Abilities(block_size=3, ragged=True, copy_size=SLOTS))
    plan = Plan(budget=0, lookups=(COPY,), lookup_slots=SLOTS)
    device, tokens, chances = made_blocks(np.array([logits]), plan, sources, [0], np.zeros((1, 2)), drafts)
    assert (tokens[0].tolist(), device.drawn_slots.item()) == (block, drawn_slots)
    assert (chances[0, :drawn_slots] > 0.99).all()
    assert (np.diff(chances[0, drawn_slots:]) > 0).all(), "each right token makes the match longer"


@pytest.mark.parametrize("failing", ["search_pages", "choose_blocks"])
def test_after_a_failure_on_the_device_a_block_is_the_drafters_own(failing, monkeypatch):
    monkeypatch.setattr(_on_host, failing, lambda *_: 1 / 0)
    sources = sources_with_random_calibrations(np.random.default_rng(0))
    plan = Plan(budget=0, lookups=(COPY,), lookup_slots=SLOTS)
    device, tokens, _ = made_blocks(np.full((2, 3), -9.0), plan, sources, [0, 0], np.zeros((2, 2)))
    assert device.guard.take_failure()
    assert device.send_notes(np.arange(2)) is None, "those of an earlier step would mislead the controller"
    assert (tokens.tolist(), device.drawn_slots.tolist()) == ([[99, 99, 99, 0, 0, 0]] * 2, [3] * 2)
