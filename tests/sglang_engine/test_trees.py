"""Steps that verify trees: the text, the law and the logprobs are those of plain decoding."""

import itertools
from dataclasses import replace

import pytest

from dspark_plugin.scheduler import Controller, DraftPass, Plan
from tests.sglang_engine.servers import EAGER, server, speculation
from tests.sglang_engine.test_sparing import OUTPUTS, PROMPTS


def trees_by_turns():
    """Each size, with each kind of heads and with copies or none. Every seventh step is a chain's, or plain."""
    counter = itertools.count()

    def plan(controller, shape):
        turn, abilities = next(counter), controller.abilities
        sizes = [size for size in abilities.trees if shape.may_branch and size.tokens(shape.anchors)]
        if turn % 7 == 6 or not sizes:
            made = Plan(budget=0, draft=turn % 2 == 0)
            return made.verifying(made.draft, shape, ragged=abilities.ragged)
        made = Plan(budget=0, tree=sizes[turn % len(sizes)])
        if turn % 3:
            made = replace(
                made, lookups=abilities.lookups, lookup_slots=max(shape.max_lookup_slots, abilities.block_size)
            )
        if turn % 5 == 0 and abilities.has_shortlist:
            made = replace(made, light_pass=DraftPass(abilities.block_size, shortlisted=True))
        return made.verifying(1, shape.with_blocks_of(made), ragged=abilities.ragged)

    Controller.plan = plan


@pytest.mark.parametrize("how", ["fa3", "triton", "eager"])
def test_smoke(how, steep):
    flags, env = ((), EAGER) if how == "eager" else ((f"--attention-backend={how}",), {})
    with server(*speculation("weak", **steep), *flags, env=env, spies=[trees_by_turns]) as sglang:
        print(sglang.startup_line)
        with sglang.counted() as count:
            assert sglang.generate(PROMPTS) == OUTPUTS
    print(count)
    assert count["controller_errors"] == 0 < count["tree_rounds"]
