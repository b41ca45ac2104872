"""Speculative decoding over two tokens, enumerated in rational numbers, under this project's scheduler.

Every draft, every acceptance and every resampling is summed over, round after round, with the controller
learning in between. The result is the exact joint law of what the requests emit.
"""

import copy
import itertools
import math
import random
from collections import defaultdict
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np
import pytest

from dspark_plugin.scheduler import Abilities, Outcome, StepShape, allocate, early_stop, survival, threshold
from dspark_plugin.scheduler._controller import Controller, Drafting
from dspark_plugin.scheduler._options import Options
from dspark_plugin.scheduler.confidence import Calibration, join_sources
from dspark_plugin.scheduler.cost import LiveCost
from dspark_plugin.scheduler.cost._model import CostModel, Curve

TOKENS = (0, 1)


def sequences(length):
    return list(itertools.product(TOKENS, repeat=length))


@dataclass
class Pair:
    """Each maps the text so far: to the target's law, the drafter's, and the confidence in the next draft."""

    target: dict
    drafter: dict
    confidence: dict

    @classmethod
    def random(cls, rng, depth):
        texts = [text for length in range(depth) for text in sequences(length)]

        def laws():
            chances = {text: Fraction(rng.randint(1, 9), 10) for text in texts}
            return {text: (chance, 1 - chance) for text, chance in chances.items()}

        return cls(laws(), laws(), {text: Fraction(rng.choice([1, 4, 4, 7, 7]), 8) for text in texts})


def chance_of(laws, text, more):
    return math.prod(laws[text + more[:k]][token] for k, token in enumerate(more))


def verified(pair, text, drafts):
    """The law of what one round emits."""
    law, reached = defaultdict(Fraction), Fraction(1)
    for k, draft in enumerate(drafts):
        target, drafter = pair.target[text + drafts[:k]], pair.drafter[text + drafts[:k]]
        accepted = min(1, target[draft] / drafter[draft])
        law[(*drafts[:k], 1 - draft)] += reached * (1 - accepted)  # the residual has one token left
        reached *= accepted
    for token in TOKENS:
        law[(*drafts, token)] += reached * pair.target[text + drafts][token]
    return {emitted: chance for emitted, chance in law.items() if chance}


def verified_as_a_block(pair, text, drafts):
    """The same under block verification (Sun et al., 2024), which keeps the longest prefix that passes its own test."""
    weights, surpluses = [Fraction(1)], []
    for k, draft in enumerate(drafts):
        target, drafter = pair.target[text + drafts[:k]], pair.drafter[text + drafts[:k]]
        surpluses.append([max(weights[k] * target[token] - drafter[token], 0) for token in TOKENS])
        weights.append(min(1, weights[k] * target[draft] / drafter[draft]))
    law = {(*drafts, token): weights[-1] * pair.target[text + drafts][token] for token in TOKENS}
    undecided = 1 - weights[-1]
    for k in reversed(range(len(drafts))):
        if surplus := sum(surpluses[k]):
            passes = surplus / (surplus + 1 - weights[k])
            law |= {(*drafts[:k], token): undecided * passes * surpluses[k][token] / surplus for token in TOKENS}
            undecided *= 1 - passes
    return {emitted: chance for emitted, chance in law.items() if chance}


def joint_law(pairs, scheduler, *, block_size, rounds, horizon):
    """The first `horizon` tokens of each request: `rounds` speculative rounds, then plain decoding."""
    states = [(((),) * len(pairs), scheduler, Fraction(1))]
    for _ in range(rounds):
        states = [after for state in states for after in one_round(pairs, *state, block_size)]
    cut = defaultdict(Fraction)
    for texts, _, chance in states:
        cut[tuple(text[:horizon] for text in texts)] += chance
    law = defaultdict(Fraction)
    for texts, chance in cut.items():
        for ends in itertools.product(*(sequences(horizon - len(text)) for text in texts)):
            rest = math.prod(chance_of(p.target, text, end) for p, text, end in zip(pairs, texts, ends, strict=True))
            law[tuple(text + end for text, end in zip(texts, ends, strict=True))] += chance * rest
    return law


def one_round(pairs, texts, scheduler, chance, block_size):
    for blocks in itertools.product(sequences(block_size), repeat=len(pairs)):
        requests = list(zip(pairs, texts, blocks, strict=True))
        drafted = chance * math.prod(chance_of(pair.drafter, text, block) for pair, text, block in requests)
        confidences = np.array(
            [[p.confidence[text + block[:k]] for k in range(block_size)] for p, text, block in requests]
        )
        lengths, caps = scheduler.cut(confidences)
        laws = [verified(p, text, block[:n]).items() for (p, text, block), n in zip(requests, lengths, strict=True)]
        for results in itertools.product(*laws):
            emitted = [tokens[: cap + 1] for (tokens, _), cap in zip(results, caps, strict=True)]
            yield (
                tuple(text + tokens for text, tokens in zip(texts, emitted, strict=True)),
                scheduler.after(confidences, lengths, [len(tokens) - 1 for tokens in emitted]),
                drafted * math.prod(part for _, part in results),
            )


def bias(pairs, scheduler, *, block_size, rounds=1, horizon=4):
    """Total variation from the target's law."""
    law = joint_law(pairs, scheduler, block_size=block_size, rounds=rounds, horizon=horizon)
    assert sum(law.values()) == 1
    return (
        sum(
            abs(law[texts] - math.prod(chance_of(p.target, (), text) for p, text in zip(pairs, texts, strict=True)))
            for texts in itertools.product(sequences(horizon), repeat=len(pairs))
        )
        / 2
    )


@dataclass
class Controlled:
    """The controller, driven as an adapter drives it. `seen` collects the plans of all branches."""

    controller: Controller
    seen: set

    def cut(self, confidences):
        requests, block_size = confidences.shape
        plan = self.controller.plan(
            StepShape(requests=requests, ids=range(requests), blocks=requests, max_drafts=confidences.size)
        )
        self.seen.add(plan.budget)
        shifts = self.controller.sources.shifts(range(requests), [0] * requests)[:, -1]
        calibrated = self.controller.sources.drafter.calibration.confidences(logits(confidences), None, shifts)
        offered = np.array([block_size * (plan.draft and each not in plan.resting) for each in range(requests)])
        ragged = allocate(survival(calibrated), plan.budget, offered)
        lengths = ragged if plan.length is None else [plan.length] * requests
        return [block_size] * requests if plan.cap_only else lengths, lengths

    def after(self, confidences, lengths, accepted):
        controller = copy.copy(self.controller)
        controller.sources = copy.deepcopy(controller.sources)
        controller._exploration = copy.copy(controller._exploration)
        proposed = np.full(len(accepted), confidences.shape[1])
        controller.observe(
            Outcome(
                ids=range(len(accepted)),
                proposed=proposed,
                verify_lens=np.array(lengths),
                accepted=np.array(accepted),
                confidence_logits=logits(confidences),
            )
        )
        return Controlled(controller, self.seen)


def logits(confidences):
    return np.log((confidences / (1 - confidences)).astype(float))


@dataclass
class Pure:
    rule: object
    rates: dict

    def cut(self, confidences):
        lengths = self.rule(survival(confidences), self.rates.__getitem__)
        return lengths, lengths

    def after(self, confidences, lengths, accepted):
        return self


def look_ahead(survivals, steps_per_second):
    """What the controller must never do: search for the budget over the current block's confidences."""
    anchors, gains = len(survivals), np.cumsum([0, *sorted(survivals.flat, reverse=True)])
    budget = max(range(len(gains)), key=lambda k: (anchors + gains[k]) * steps_per_second(anchors + k))
    return allocate(survivals, budget)


def controlled(options, block_size, ragged):
    calibration = Calibration(scale=(1.3, 0.7, 1.0)[:block_size], bias=(0.2, -0.1, 0.3)[:block_size])
    cost = CostModel(fixed_seconds=1.0, verify=Curve((0, 1), (0.0, 0.6)))
    return Controlled(
        Controller(
            options=Options.parse(options),
            calibration=calibration,
            cost=cost,
            abilities=Abilities(block_size=block_size, ragged=ragged),
        ),
        set(),
    )


POLICIES = [{"policy": "auto"}, {"policy": "cap-accept"}, {"policy": "fixed", "budget_fraction": 0.5}]


@pytest.mark.parametrize("ragged", [True, False])
@pytest.mark.parametrize("options", POLICIES, ids=lambda options: options["policy"])
def test_the_controller_has_no_bias_as_it_learns(options, ragged):
    scheduler = controlled(options, 3, ragged)
    for seed in range(3):
        assert bias([Pair.random(random.Random(seed), 9)], scheduler, block_size=3, rounds=2, horizon=6) == 0
    assert options["policy"] == "fixed" or len(scheduler.seen) > 2, "the budget should have moved between rounds"


@pytest.mark.parametrize("options", POLICIES, ids=lambda options: options["policy"])
def test_requests_that_share_a_budget_stay_exact_and_independent(options):
    for seed in range(3):
        rng = random.Random(seed)
        pairs = [Pair.random(rng, 5), Pair.random(rng, 5)]
        scheduler = controlled(options, 3, ragged=True)
        scheduler = scheduler.after(np.full((2, 3), Fraction(3, 4)), [3, 3], [1, 1])
        assert bias(pairs, scheduler, block_size=3) == 0
        assert 0 < min(scheduler.seen) < 6, "the budget should bind"


def test_a_request_may_rest_for_its_past_but_not_for_its_current_block():
    class RestsOnSight(Pure):
        def cut(self, confidences):
            lengths = [3 * (block.sum() > 1.6) for block in confidences]
            return lengths, lengths

    cost = CostModel(fixed_seconds=1.0, verify=Curve((0, 1), (0.0, 0.2)), draft=Curve((1, 2), (0.4, 0.8)))
    live = LiveCost(cost, block_size=3, graphs=cost)
    free = {"abilities": Abilities(block_size=3, ragged=True, drafting=Drafting.AT_START, may_rest=True)}
    scheduler = Controlled(Controller(options=Options(), calibration=Calibration.identity(3), cost=live, **free), set())
    for _ in range(30):
        scheduler = scheduler.after(np.array([[Fraction(3, 4)] * 3, [Fraction(1, 4)] * 3]), [3, 3], [3, 0])
    plans = (scheduler.controller.plan(StepShape.decoding(range(2), 3, 0)) for _ in range(9))
    plan = next(plan for plan in plans if plan.resting)
    scheduler.controller.plan = lambda shape: plan  # each branch would count as a step, and some as trials
    assert plan.resting == {1}
    assert scheduler.controller.sources.shifts(range(2), [0, 0]).all()
    rng = random.Random(0)
    pairs = [Pair.random(rng, 5), Pair.random(rng, 5)]
    assert bias(pairs, scheduler, block_size=3) == 0 < bias(pairs, RestsOnSight(None, {}), block_size=3)


def jagged_rates(rng, requests):
    seconds = itertools.accumulate(
        rng.choice([0, 0, Fraction(1, 10), Fraction(1, 2), 1]) for _ in range(3 * requests + 1)
    )
    return {requests + k: 1 / (1 + Fraction(extra)) for k, extra in enumerate(seconds)}


@pytest.mark.parametrize("requests", [1, 2])
def test_algorithm_1_has_no_bias_where_looking_ahead_has(requests):
    biases = {early_stop: [], look_ahead: []}
    for seed in range(60 // requests**3):
        rng = random.Random(seed)
        pairs, rates = [Pair.random(rng, 5) for _ in range(requests)], jagged_rates(rng, requests)
        for rule, found in biases.items():
            found.append(bias(pairs, Pure(rule, rates), block_size=3))
    assert max(biases[early_stop]) == 0
    assert max(biases[look_ahead]) > Fraction(1, 100)


def test_under_block_verification_too_only_looking_ahead_has_a_bias(monkeypatch):
    monkeypatch.setitem(globals(), "verified", verified_as_a_block)
    looking_ahead = []
    for seed in range(6):
        rng = random.Random(seed)
        pairs = [Pair.random(rng, 5), Pair.random(rng, 5)]
        for options in POLICIES:
            scheduler = controlled(options, 3, ragged=True).after(np.full((2, 3), Fraction(3, 4)), [3, 3], [1, 1])
            assert bias(pairs, scheduler, block_size=3) == 0
        looking_ahead.append(bias(pairs, Pure(look_ahead, jagged_rates(rng, 2)), block_size=3))
    assert max(looking_ahead) > Fraction(1, 1000)


def test_under_block_verification_a_slots_label_does_not_depend_on_where_its_block_is_cut():
    """So the same calibration serves trimmed blocks, and `cap-accept` accepts what `auto` would."""
    for seed in range(6):
        pair = Pair.random(random.Random(seed), 5)

        def survives(slot, length, pair=pair):
            laws = {drafts: verified_as_a_block(pair, (), drafts) for drafts in sequences(length)}
            return sum(
                chance_of(pair.drafter, (), drafts) * chance
                for drafts, law in laws.items()
                for emitted, chance in law.items()
                if len(emitted) > slot
            )

        assert survives(1, 1) == survives(1, 2) == survives(1, 3) > survives(2, 2) == survives(2, 3)


def with_copies(pair, choose, budget, verify, *, one_hot=True):
    """The law of a round's first three tokens. The drafter has two slots, and a copy may take over at any of three.

    Like a real copy, its tokens and its chances depend on the drafts before it.
    """
    law = defaultdict(Fraction)
    for block in sequences(2):
        confidences = np.array([[pair.confidence[block[:k]] for k in range(2)]])
        chances = np.array([[[pair.drafter[block[:k]][0], Fraction(5, 8), Fraction(3, 4)]] for k in range(3)])
        drawn = choose(chances, confidences, block)
        copy = (0, 0, 1) if sum(block[:drawn]) % 2 else (1, 0, 1)
        drafts = (block[:drawn] + copy)[:budget]
        certain = {
            drafts[:k]: tuple(Fraction(token == drafts[k]) for token in TOKENS) for k in range(drawn, len(drafts))
        }
        own = replace(pair, drafter=pair.drafter | certain) if one_hot else pair
        for emitted, chance in verify(own, (), drafts).items():
            for end in sequences(max(3 - len(emitted), 0)):
                rest = chance_of(pair.target, emitted, end)
                law[(emitted + end)[:3]] += chance_of(pair.drafter, (), block) * chance * rest
    return sum(abs(law[text] - chance_of(pair.target, (), text)) for text in sequences(3)) / 2


@pytest.mark.parametrize("verify", [verified, verified_as_a_block])
def test_a_joined_chain_has_no_bias_where_one_joined_by_the_sampled_token_has(verify):
    joins = set()

    def ours(copies, drafts, block):
        joins.add(drawn := join_sources(drafts, np.ones(1, bool), {0: copies}, Fraction(1, 10))[0].item())
        return drawn

    controls = {
        "by the sampled token": lambda copies, drafts, block: 2 - block[1],
        "by later confidences": lambda copies, drafts, block: 2 * (survival(copies[0]).sum() < survival(drafts).sum()),
    }
    cases = [(Pair.random(random.Random(seed), 5), budget) for seed in range(30) for budget in (1, 2, 3)]
    assert {with_copies(pair, ours, budget, verify) for pair, budget in cases} == {0}
    assert joins == {0, 1, 2}
    for control in controls.values():
        assert max(with_copies(pair, control, budget, verify) for pair, budget in cases) > Fraction(1, 100)
    assert max(with_copies(pair, ours, budget, verify, one_hot=False) for pair, budget in cases) > Fraction(1, 100)


def test_a_threshold_has_no_bias():
    class Threshold(Pure):
        def cut(self, confidences):
            return threshold(confidences, Fraction(1, 2)), [3]

    assert {bias([Pair.random(random.Random(seed), 5)], Threshold(None, {}), block_size=3) for seed in range(10)} == {0}


def test_the_papers_counterexample():
    """After draft 0 the second slot looks good, which pulls in the first; after draft 1 nothing is verified."""
    texts = [text for length in range(3) for text in sequences(length)]
    pair = Pair(
        target=dict.fromkeys(texts, (Fraction(7, 10), Fraction(3, 10))),
        drafter=dict.fromkeys(texts, (Fraction(1, 2), Fraction(1, 2))),
        confidence={(): Fraction(8, 10), (0,): Fraction(9, 10), (1,): Fraction(1, 1000)},
    )
    rates = {1: 1, 2: Fraction(1, 2), 3: Fraction(45, 100)}

    def first_token_is_0(scheduler):
        return joint_law([pair], scheduler, block_size=2, rounds=1, horizon=1)[((0,),)]

    assert first_token_is_0(Pure(look_ahead, rates)) == Fraction(85, 100)
    assert first_token_is_0(Pure(early_stop, rates)) == Fraction(70, 100)
    for options in POLICIES:
        assert first_token_is_0(controlled(options, 2, ragged=True)) == Fraction(70, 100)
