"""What either engine must do with a target of any family, and with any drafter or none.

A test lends it a `Served`, whose server was launched with `control` and `gpu_like` costs.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch

from tests.families.data import FAMILIES
from tests.families.make import texts
from tests.laws import law_of
from tests.support import linear_profile

NEW_TOKENS, FEW_TOKENS = 48, 10
"""Triton's interpreter takes milliseconds for each token, so most answers are cut to the second."""


@dataclass
class Served:
    generate: Callable
    """From prompts and a length to greedy answers."""
    steer: Callable
    counted: Callable
    rows: list

    def answer(self, rows, tokens=NEW_TOKENS):
        """Returns what that added to the counters."""
        with self.counted() as count:
            answers = self.generate([row["prompt_ids"] for row in rows], tokens)
        assert answers == [row["output_ids"][:tokens] for row in rows]
        assert count["controller_errors"] == 0
        return count


def gpu_like(folder):
    """Options under which a verified token is nearly free, whatever this machine's speed."""
    profile = linear_profile(folder / "profile.json", fixed=0.01, per_token=0.0001, draft=0.0005)
    return {"profile": str(profile), "learn": False, "control": True}


def check_each_policy(served):
    """For eight users, and for one."""
    for changes in ({"policy": "auto"}, {"budget_fraction": 0.5}, {"policy": "plain"}):
        served.steer(changes)
        for count in (served.answer(served.rows, FEW_TOKENS), served.answer(served.rows[2:3], 2 * FEW_TOKENS)):
            if changes.get("policy") == "plain":
                assert count["verified_tokens"] == 0 < count["plain_rounds"]
            else:
                assert 0 < count["accepted_tokens"] < count["verified_tokens"]
                assert "policy" in changes or count["verified_tokens"] < count["proposed_tokens"]
    served.steer({"policy": "auto"})


def check_ranks_in_lockstep(served, *, has_drafter):
    """With five users the ranks' batches differ, and with one a rank is idle."""
    for changes in ({"policy": "auto"}, *[{"budget_fraction": 0.5}] * has_drafter, {"policy": "plain"}):
        served.steer(changes)
        served.answer(served.rows[:1], 4)  # ranks follow a change two steps late
        count = served.answer(served.rows[:5], FEW_TOKENS) + served.answer(served.rows[-1:], 2 * FEW_TOKENS)
        if changes.get("policy") == "plain":
            assert count["verified_tokens"] == 0 < count["rounds"]
        else:
            assert 0 < count["accepted_tokens"] < count["verified_tokens"]
            assert "policy" in changes or count["verified_tokens"] < count["proposed_tokens"]


def check_a_long_copy(served, block_size):
    """The last row's answer copies its prompt, so most rounds must give more than a block and its anchor."""
    count = served.answer(served.rows[-1:])
    assert count["copied_accepted_tokens"] > block_size * count["rounds"]


@functools.cache
def open_prompt_and_law(family):
    """The prompt that has many answers, and by Transformers the chance of each that has at least 0.1%."""
    prompt, answer = texts()[1][0]
    return prompt, law_of(FAMILIES / family / "target", prompt, len(answer) - 1, torch.float32)
