"""How the check at start judges logits, and what it leaves of a launch. Each engine's tests run it whole."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from dspark_plugin.runtime.starting import Logits, Round
from dspark_plugin.runtime.starting._comparison import (
    Disagreement,
    Played,
    Reference,
    require_agreement,
    rounding_error,
)
from dspark_plugin.runtime.starting._kinds import kinds_of, without
from dspark_plugin.scheduler import Abilities, Drafting, Options

TOLERANCE, PROMPT, WIDTH, STEPS = 0.06, 5, 8, 2


def played(seed, error=lambda request, step, slot: 0.02, requests=4):
    """Steps that accept every draft, with logits that are off by this share of their spread."""
    generator, run = torch.Generator().manual_seed(seed), []
    for request in range(requests):
        right = torch.randn(STEPS * WIDTH, 640, generator=generator)
        right[range(len(right)), torch.randint(640, (len(right),), generator=generator)] += 20
        text, columns = [1] * PROMPT + right.argmax(1).tolist(), Logits.of(right).columns
        rounds = []
        for step in range(STEPS):
            first = step * WIDTH
            shares = torch.tensor([error(request, step, slot) for slot in range(WIDTH)])[:, None]
            logits = right[first : first + WIDTH] + shares * torch.randn(WIDTH, 640, generator=generator)
            tokens = text[PROMPT - 1 + first : PROMPT + first + WIDTH]
            rounds.append(Round(inputs=tokens[:-1], logits=Logits.of(logits), outputs=tokens[1:]))
        run.append(Played(Reference(text, dict(enumerate(columns, PROMPT - 1))), text[:PROMPT], 0.0, rounds))
    return run


@pytest.mark.parametrize("seed", range(20))
def test_rounding_passes_even_where_it_moves_one_token_to_another_expert(seed):
    flipped = tuple(np.random.default_rng(seed).integers((4, STEPS, WIDTH)))
    require_agreement(played(seed, lambda *row: 0.5 if row == flipped else 0.03), TOLERANCE)


@pytest.mark.parametrize(
    "is_wrong",
    [lambda request, *_: request == 2, lambda _, step, slot: step == 1, lambda _, step, slot: slot >= 4],
    ids=["one request", "one step", "the last slots"],
)
def test_a_fault_in_any_part_of_a_run_fails(is_wrong):
    for seed in range(20):
        with pytest.raises(Disagreement, match="in a batch of 4, the logits differ"):
            require_agreement(played(seed, lambda *row: 0.15 if is_wrong(*row) else 0.02), TOLERANCE)


def test_one_row_that_is_not_finite_fails():
    with pytest.raises(Disagreement, match="are not finite"):
        require_agreement(played(0, lambda *row: np.nan if row == (1, 1, 3) else 0.0), TOLERANCE)


def test_a_fault_that_changes_the_text_at_once_fails_by_its_only_row():
    [request] = played(0, lambda *_: 0.5, requests=1)
    first = request.rounds[0]
    only_row = Round(inputs=first.inputs[:1], logits=first.logits[:1], outputs=first.outputs[:1])
    with pytest.raises(Disagreement, match="the logits differ"):
        require_agreement([replace(request, rounds=[only_row])], TOLERANCE)


def test_right_logits_do_not_excuse_a_wrong_token():
    [request] = played(0, requests=1)
    last = request.rounds[-1]
    wrong = replace(last, outputs=[*last.outputs[:-1], (last.outputs[-1] + 1) % 640])
    with pytest.raises(Disagreement, match="a token came out"):
        require_agreement([replace(request, rounds=[request.rounds[0], wrong])], TOLERANCE)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_tolerance_of_a_type_covers_its_rounding_and_little_more(dtype):
    """A stack of residual layers, whose sums are rounded in two different orders."""
    generator, layers, size = torch.Generator().manual_seed(0), 30, 256
    weights = (torch.randn(layers, 2, size, size, generator=generator) / size**0.5).to(dtype)

    def logits(parts):
        state = torch.ones(size).cumsum(0).sin().to(dtype)
        for up, down in weights:
            inner = torch.nn.functional.silu(up @ torch.nn.functional.rms_norm(state, (size,)))
            state = state + sum(a @ b for a, b in zip(down.chunk(parts, 1), inner.chunk(parts), strict=True))
        return state.double()

    error = float((logits(1) - logits(4)).std() / logits(1).std())
    assert error < rounding_error(dtype, layers) < 10 * error


RAGGED = Abilities(block_size=7, ragged=True, drafting=Drafting.AT_END, may_rest=True, copy_size=15)
ONE_LENGTH = replace(RAGGED, ragged=False, lengths=(0, 1, 3, 7, 15))


def names(abilities, **options):
    return [kind.name for kind in kinds_of(abilities, Options.parse(options))]


@pytest.mark.parametrize(
    ("abilities", "off", "left"),
    [
        (RAGGED, [], ["seeded", "plain", "trimmed", "copies", "wide", "resting"]),
        (RAGGED, ["plain"], ["seeded", "trimmed", "copies", "wide"]),
        (RAGGED, ["copies"], ["seeded", "plain", "trimmed", "resting"]),
        (ONE_LENGTH, ["length 1", "wide"], ["seeded", "plain", "length 3", "copies"]),
    ],
)
def test_a_kind_goes_with_those_that_it_builds_on(abilities, off, left):
    assert names(without(abilities, off)) == left


def test_the_controller_is_left_no_length_that_was_turned_off():
    assert without(ONE_LENGTH, []) == ONE_LENGTH
    assert without(ONE_LENGTH, ["plain", "length 3", "wide"]).lengths == (1, 7)
    with_no_graphs = replace(ONE_LENGTH, lengths=())
    assert without(with_no_graphs, []).lengths == ()
    assert without(with_no_graphs, ["length 2", "copies"]).lengths == (0, 1, 3, 4, 5, 6, 7)


def test_only_kinds_that_the_options_can_lead_to_are_checked():
    assert names(RAGGED, policy="plain") == ["seeded", "plain"]
    assert names(RAGGED, policy="plain", control=True) == names(RAGGED)
