"""The shortlist: its heads, the tokens that it shares, and when it is used."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from dspark_plugin.runtime.device import FullHeads, ShortlistHeads
from dspark_plugin.runtime.planning import Request, StepPlan, shortlist_sizes
from dspark_plugin.runtime.planning._shortlist import Shortlist
from dspark_plugin.scheduler import Abilities, DraftPass, Plan, tuning

VOCAB, WIDTH, RANK, SLOTS = 4096, 16, 4, 3
SHARED, OWN = shortlist_sizes(VOCAB)


def heads_on(lm, markov, held=range(VOCAB), all_reduce=None):
    layers = {
        "lm_head": SimpleNamespace(weight=lm[held.start : held.stop]),
        "markov_w2": SimpleNamespace(weight=markov),
    }
    heads = ShortlistHeads(FullHeads(**layers, vocab_size=VOCAB, scale=0.5, lm_tokens=held, all_reduce=all_reduce), 4)
    heads.admit({2: [3000, 5, 3001, -7, 10**9], 0: [*range(2000, 2100)]})
    heads.prepare()
    heads.change(np.array([[9, 3001], [10, 4000]]))
    return heads


@pytest.fixture
def tensors():
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(*shape, generator=generator)
        for shape in [(VOCAB, WIDTH), (VOCAB, RANK), (2, SLOTS, WIDTH), (2, RANK)]
    ]


def test_a_listed_token_has_the_full_heads_logit_and_no_other_has_any_chance(tensors):
    lm, markov, hidden, markov_input = tensors
    logits_of_slot = heads_on(lm, markov).begin_block(hidden, torch.tensor([2, 0]), torch.float32)
    listed = torch.zeros(2, VOCAB, dtype=torch.bool)
    listed[:, [*range(9), *range(11, SHARED), 3001, 4000]] = listed[0, 3000] = listed[1, 2100 - OWN : 2100] = True
    for slot in range(SLOTS):
        wanted = 0.5 * (hidden[:, slot] @ lm.T + markov_input @ markov.T)
        torch.testing.assert_close(logits_of_slot(slot, markov_input), wanted.where(listed, -torch.inf))


def test_two_ranks_give_the_logits_of_one(tensors):
    lm, markov, hidden, markov_input = tensors
    sent, rows = [], torch.tensor([2, 0])
    heads_on(lm, markov, range(2050), lambda x: sent.append(x) or x).begin_block(hidden, rows, torch.float32)
    ranks = heads_on(lm, markov), heads_on(lm, markov, range(2050, VOCAB), lambda x: x + sent.pop(0))
    torch.testing.assert_close(*(each.begin_block(hidden, rows, torch.float32)(1, markov_input) for each in ranks))


def test_after_a_sleep_or_new_weights_all_of_it_is_copied_again(tensors):
    lm, markov, hidden, markov_input = tensors
    heads = heads_on(lm, markov)
    for table in filter(torch.is_tensor, vars(heads).values()):
        table.fill_(77)
    lm += 1
    heads.mark_stale()
    heads.prepare()
    both = heads, heads_on(lm, markov)
    torch.testing.assert_close(
        *(each.begin_block(hidden, torch.tensor([2, 0]), lm.dtype)(0, markov_input) for each in both)
    )


def test_a_token_is_shared_only_once_many_answers_have_used_it():
    shortlist = Shortlist(VOCAB)
    for _ in range(4):
        shortlist.add_answer([3000] * 100 + [SHARED - 1])
        assert shortlist.changes() is None
    shortlist.add_answer([3000, 3001, SHARED - 1])
    changes = shortlist.changes()
    assert changes.tolist() == [[SHARED - 2, 3000]], "it takes the highest place not in use"
    assert shortlist.changes().tolist() == changes.tolist(), "a plan may never be carried out"
    shortlist.confirmed(changes)
    assert shortlist.changes() is None


def test_a_light_plan_reaches_other_ranks_whole():
    passes = DraftPass(7, True), DraftPass(2, False)
    abilities = Abilities(block_size=7, ragged=True, light_passes=passes)
    plan, changes = Plan(budget=3, light_pass=passes[1], admits_dormant=True), np.array([[32_767, 262_143], [0, 5]])
    inputs = {"scales_and_biases": np.ones((1, 3, 2, 7), np.float32), "request_inputs": np.ones((1, 3), np.float32)}
    sent = StepPlan(plan=plan, ids=["a"], shortlist_changes=changes, **inputs)
    received = StepPlan.from_array(sent.to_array(abilities), ["a"], abilities)
    assert (received.plan, received.shortlist_changes.tolist()) == (plan, changes.tolist())


class Traffic:
    """One user. The drafter gets a token right with a chance that does not depend on the shortlist, if it is on it."""

    def __init__(self, seed, *, follows_its_loss=True):
        self.rng, self.shortlist, self._follows = np.random.default_rng(seed), Shortlist(VOCAB), follows_its_loss
        self._request = Request(0, answer=[])

    def run(self, rounds, language):
        """The accepted length over the full heads', and the share of rounds that used the shortlist."""
        tokens = full_tokens = uses = 0
        for _ in range(rounds):
            is_used = not self._follows or self.shortlist.loss < tuning.MAX_SHORTLIST_LOSS
            text = (language + np.minimum(self.rng.zipf(1.6, 6), VOCAB - 1 - language)).tolist()
            full = gained = min(self.rng.geometric(0.4) - 1, 5)
            if is_used:
                gained = next((at for at in range(full) if text[at] not in self.shortlist._shared), full)
            self._request.answer += text[: gained + 1]
            self.shortlist.add_rounds([self._request], [gained], None if is_used else [gained])
            tokens, full_tokens, uses = tokens + gained + 1, full_tokens + full + 1, uses + is_used
            if len(self._request.answer) > 150:
                self.shortlist.add_answer(self._request.answer)
                self._request = Request(0, answer=[])
        return tokens / full_tokens, uses / rounds


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("follows", [True, False], ids=["as it is", "negative control"])
def test_accepted_length_is_within_2_per_cent_and_is_back_within_3_soon_after_the_language_changes(seed, follows):
    traffic = Traffic(seed, follows_its_loss=follows)
    ratio, uses = traffic.run(3000, language=0)
    assert ratio > 0.98
    assert uses > 0.5
    traffic.run(100, language=2000)
    assert (traffic.run(400, language=2000)[0] > 0.97) == follows
