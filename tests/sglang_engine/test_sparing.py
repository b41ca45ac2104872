"""Narrower steps, requests that leave the draft batch, upkeep that is put off, and a window."""

import argparse
import functools
from collections import defaultdict

import pytest
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dspark_plugin.runtime import swapped
from dspark_plugin.runtime.device import Backlog
from dspark_plugin.scheduler import Controller, Plan
from dspark_plugin.scheduler.confidence import COPY
from tests import sparing
from tests.sglang_engine import spies
from tests.sglang_engine.servers import EAGER, NO_OVERLAP, note, server, speculation
from tests.sglang_engine.test_sampling import UNSEEDED_SIGNIFICANCE, WIDE, p_value
from tests.support import expected

ROWS = sorted(expected(), key=lambda row: -len(row["output_ids"]))[:4]
PROMPTS, OUTPUTS = [row["prompt_ids"] for row in ROWS], [row["output_ids"] for row in ROWS]
TRITON = "--attention-backend=triton"
LORA = "--enable-lora", "--max-lora-rank=4", "--lora-target-modules=q_proj"
FEW_GRAPHS = "--cuda-graph-bs-decode", 1, 2, 4


def planning(make, **given):
    Controller.plan, observe = make(**given), Controller.observe

    def noted(controller, outcome):
        for request, proposed, *round_ in zip(
            outcome.ids, outcome.proposed, outcome.contexts, outcome.accepted, strict=True
        ):
            if proposed:
                note("round", request=int(request), round=list(map(int, round_)))
        observe(controller, outcome)

    Controller.observe = noted


def numbered(sglang, prompts, first=0, tokens=96):
    ids = [str(first + at) for at in range(len(prompts))]
    return [
        each["output_ids"] for each in sglang.outputs(prompts, {"temperature": 0, "max_new_tokens": tokens}, rid=ids)
    ]


def rounds_of(sglang):
    found = defaultdict(list)
    for each in sglang.notes("round"):
        found[each["request"]].append(each["round"])
    return found


def every_width():
    lengths = iter(range(10**9))

    def plan(controller, shape):
        length = (own := [each for each in controller.abilities.lengths if each <= 7])[next(lengths) % len(own)]
        return Plan(budget=length * shape.requests, length=length, draft=length > 0)

    return plan


@pytest.mark.parametrize(
    ("flags", "env"),
    [([TRITON], {}), ([TRITON, NO_OVERLAP], {}), (LORA, {}), (LORA, EAGER)],
    ids=["Triton", "no overlap", "LoRA", "eager"],
)
def test_with_one_length_each_width_replays_its_own_graphs_and_changes_no_token(flags, env):
    watching = [functools.partial(planning, every_width), spies.on_passes]
    with server(*speculation(), *flags, *FEW_GRAPHS, env=env, spies=watching) as sglang, sglang.counted() as count:
        assert numbered(sglang, PROMPTS[:3]) == OUTPUTS[:3]
        assert "one verify length for the whole batch" in sglang.startup_line
        passes, drafts = sglang.notes("target"), sglang.notes("drafter")
    widths = {each["tokens"] // each["requests"] for each in passes}
    assert {1, 8} < widths
    assert {each["replayed"] for each in passes} == {not env}
    assert len(drafts) == sum(each["tokens"] > each["requests"] for each in passes)
    assert (
        count["controller_errors"]
        == 0
        < count["accepted_tokens"]
        <= count["verified_tokens"]
        < count["proposed_tokens"]
    )


def test_on_triton_auto_verifies_fewer_drafts_than_it_proposes(steep):
    with server(*speculation(**steep), TRITON, *FEW_GRAPHS) as sglang, sglang.counted() as count:
        assert sglang.generate(PROMPTS) == OUTPUTS
    assert 0 < count["verified_tokens"] < count["proposed_tokens"]
    assert count["replayed_steps"] == count["steps"]


@pytest.mark.parametrize(
    ("plan", "flags"),
    [
        (functools.partial(planning, every_width), LORA),
        (functools.partial(planning, sparing.resting_by_turns, drafts_ahead=False), []),
    ],
    ids=["every width", "resting"],
)
def test_the_law_is_kept(plan, flags):
    with server(*speculation(), *WIDE, *flags, spies=[plan, unnoted]) as sglang, sglang.counted() as count:
        assert p_value(sglang) > UNSEEDED_SIGNIFICANCE
    assert count["controller_errors"] == 0 < count["plain_rounds"] < count["rounds"]
    assert count["accepted_tokens"] > 0


def unnoted():
    Controller.observe = lambda controller, outcome: None


@pytest.mark.parametrize("flags", [[], [NO_OVERLAP]], ids=["overlap", "no overlap"])
def test_resting_requests_leave_the_draft_pass_and_resume_with_their_context(flags):
    watching = [functools.partial(planning, sparing.resting_by_turns, drafts_ahead=False), spies.on_passes]
    with server(*speculation(), *flags, *FEW_GRAPHS, spies=watching) as sglang, sglang.counted() as count:
        assert numbered(sglang, PROMPTS) == OUTPUTS
        rounds, sizes = rounds_of(sglang), [each["requests"] for each in sglang.notes("drafter")]
    assert count["controller_errors"] == 0 < count["plain_rounds"] < count["rounds"]
    assert max(sizes) == 2
    assert [sparing.wrong_blocks(rounds[at], row, at_least=3) for at, row in enumerate(ROWS)] == [0] * len(ROWS)


def by_request():
    """The first drafts after a while, the second never, and the third always."""
    late, plans = sparing.plain_at_first(), (sparing.plain_at_first(10**9), sparing.whole_blocks)
    return lambda controller, shape: (late, *plans)[int(shape.ids[0])](controller, shape)


def on_backlog(loses_rows):
    create = Backlog.__init__

    def noted(backlog, write, *rest):
        create(backlog, lambda *rows: (note("written", rows=len(rows[0])), loses_rows or write(*rows)), *rest)

    Backlog.__init__ = noted


@pytest.mark.parametrize("loses_rows", [False, True], ids=["as it is", "control"])
def test_upkeep_that_is_put_off_leaves_no_hole_for_a_request_or_for_its_prefix(loses_rows):
    row, watching = ROWS[0], [functools.partial(planning, by_request), functools.partial(on_backlog, loses_rows)]
    with server(*speculation(), *FEW_GRAPHS, spies=watching) as sglang:
        assert numbered(sglang, PROMPTS[:1]) == OUTPUTS[:1]
        sglang.http.send("/flush_cache?timeout=10", {})
        numbered(sglang, PROMPTS[:1], 1, tokens=36)
        assert max(each["rows"] for each in sglang.notes("written")) == 32
        params = {"temperature": 0, "max_new_tokens": 46}
        cached = sglang.outputs(row["prompt_ids"] + row["output_ids"][:20], params, rid="2")["meta_info"][
            "cached_tokens"
        ]
        rounds = rounds_of(sglang)
    assert cached >= len(row["prompt_ids"]) + 19
    assert (sparing.wrong_blocks(rounds[0] + rounds[2], row, at_least=3) > 0) == loses_rows


def with_other_readers_of_the_cache():
    from sglang.srt.arg_groups.model_override_base import resolved_view

    from sglang_ext.worker._drafting import make_backlog

    def try_each(scheduler):
        args, side = scheduler.server_args, scheduler.dspark.worker_side
        own = {name: getattr(resolved_view(args), name) for name in args.__struct_fields__}
        for changes in ({}, {"enable_unified_cache_external_linker": True}, {"disaggregation_mode": "decode"}):
            backlog = make_backlog(side.worker, argparse.Namespace(**own | changes), side.device.clock)
            note("backlog", puts_off=backlog is not None)

    spies.once_started(try_each)


def test_upkeep_is_not_put_off_where_something_else_reads_the_drafters_cache():
    with server(*speculation(policy="plain"), env=EAGER, spies=[with_other_readers_of_the_cache]) as sglang:
        assert sglang.generate(PROMPTS[:1]) == OUTPUTS[:1]
        assert [each["puts_off"] for each in sglang.notes("backlog")] == [True, False, False]


class NewLogits(TorchDispatchMode):
    """Notes each new tensor that spans the vocabulary for several slots, unless the drafter's own pass makes it."""

    drafting = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        made = func(*args, **(kwargs or {}))
        if not self.drafting and getattr(made, "ndim", 0) == 3 and made.shape[2] == 640 and made.numel():
            given = {each.untyped_storage().data_ptr() for each in tree_leaves((args, kwargs)) if hasattr(each, "ndim")}
            note("logits", new=made.untyped_storage().data_ptr() not in given, slots=made.shape[1])
        return made


def on_new_logits():
    from sglang.srt.speculative.dspark_components.dspark_draft import DraftBlockProposer

    from sglang_ext.worker._proposer import Proposer

    watch, stock = NewLogits(), DraftBlockProposer.propose

    @functools.wraps(stock)
    def unwatched(*args, **given):
        with swapped(watch, "drafting", True):
            return stock(*args, **given)

    @functools.wraps(ours := Proposer.propose)
    def watched(*args, **given):
        with watch:
            return ours(*args, **given)

    DraftBlockProposer.propose, Proposer.propose = unwatched, watched


def every_kind_of_block():
    """Whole, with room for long copies, and both again with the first request at rest."""
    steps = iter(range(10**9))

    def plan(controller, shape):
        step = next(steps)
        slots, resting = max(shape.max_lookup_slots, 7) if step % 2 else 7, frozenset(shape.ids[:1] * (step % 4 > 1))
        resting = resting if shape.requests > 1 else frozenset()
        return Plan(budget=slots * shape.requests, lookups=(COPY,), lookup_slots=slots, resting=resting)

    return plan


@pytest.mark.parametrize(
    ("plan", "flags", "slots"),
    [(every_kind_of_block, [], {7, 15}), (every_width, [TRITON], {1, 3})],
    ids=["ragged", "one length"],
)
def test_a_sampled_step_allocates_no_logits_for_copies_resting_or_its_width(plan, flags, slots):
    watching = [functools.partial(planning, plan), unnoted, on_new_logits]
    with server(*speculation(), *flags, "--cuda-graph-bs-decode", 2, spies=watching) as sglang:
        # So cold that only the likeliest token is ever drawn, and yet by rejection sampling.
        outputs = sglang.generate(PROMPTS[:2], {"temperature": 0.01, "max_new_tokens": 48})
        written = sglang.notes("logits")
    assert outputs == [each[:48] for each in OUTPUTS[:2]]
    assert slots <= {each["slots"] for each in written}
    assert not any(each["new"] for each in written)


def test_a_window_gives_the_reference_decoders_rounds():
    wanted = sum(map(len, sparing.reference_rounds(PROMPTS, draft_window=16)))
    with server(*speculation(policy="fixed", draft_window=16), *FEW_GRAPHS) as sglang, sglang.counted() as count:
        assert sglang.generate(PROMPTS) == OUTPUTS
        assert "The drafter's KV cache takes the room of" in sglang.startup_line
    assert count["rounds"] == wanted
