"""Plans that verify trees, whatever they cost."""

import itertools
from dataclasses import replace

from dspark_plugin.scheduler import DraftPass, Plan


def by_turns():
    """Each size, with each kind of heads and with copies or none. Every seventh step is a chain's, or plain."""
    counter = itertools.count()

    def plan(controller, shape):
        turn, abilities = next(counter), controller.abilities
        sizes = [size for size in abilities.trees if shape.may_branch and size.tokens(shape.anchors)]
        if turn % 7 == 6 or not sizes:
            made = Plan(budget=0, draft=turn % 14 != 13)
            return made.verifying(made.draft, shape, ragged=abilities.ragged)
        made = Plan(budget=0, tree=sizes[turn % len(sizes)])
        if turn % 3:
            slots = max(shape.max_lookup_slots, abilities.block_size)
            made = replace(made, lookups=abilities.lookups, lookup_slots=slots)
        if turn % 5 == 0 and abilities.has_shortlist:
            made = replace(made, light_pass=DraftPass(abilities.block_size, shortlisted=True))
        return made.verifying(1, shape.with_blocks_of(made), ragged=abilities.ragged)

    return plan


def check_branches_were_accepted(count):
    assert count["controller_errors"] == 0
    assert count["tree_accepted_tokens"] > count["tree_chain_tokens"] > 0
