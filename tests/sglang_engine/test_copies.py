"""Drafts that are copied from a request's own text, under graphs."""

import functools
import itertools

import pytest
import torch

from dspark_plugin.scheduler import Controller
from tests import copying
from tests.copying import NEW_TOKENS, SIZE, repeating
from tests.laws import NEW_TOKENS as SAMPLED_TOKENS
from tests.laws import SAMPLES, exact_law, skewed_prompt
from tests.sglang_engine import spies
from tests.sglang_engine.servers import EAGER, NO_OVERLAP, note, server, speculation
from tests.sglang_engine.test_features import retract_every_fourth_step
from tests.sglang_engine.test_sampling import UNSEEDED_SIGNIFICANCE, WIDE
from tests.sglang_engine.test_sparing import FEW_GRAPHS, TRITON
from tests.support import chi_square, linear_profile


def planning(make):
    Controller.plan = make()


def by_turns():
    """Each kind of plan for a few steps, so that long copies follow one another too."""
    plans, steps = [copying.every_kind(), copying.copies_alone(), copying.both_sources()], itertools.count()
    return lambda *given: plans[next(steps) // 7 % 3](*given)


EVERY_KIND = functools.partial(planning, by_turns)


def greedy(sglang):
    return lambda prompts, tokens, *stop: sglang.generate(
        prompts, {"temperature": 0, "max_new_tokens": tokens, "stop_token_ids": list(stop)}
    )


@pytest.mark.parametrize(
    ("flags", "env"),
    [([], {}), ([TRITON, *FEW_GRAPHS], {}), ([NO_OVERLAP], {}), ([], EAGER), (["--tp-size=2"], {})],
    ids=["ragged", "widths", "no overlap", "eager", "two ranks"],
)
def test_greedy_output_is_exact_in_every_kind_of_step(flags, env, steep):
    with server(*speculation("weak", **steep), *flags, env=env, spies=[EVERY_KIND, spies.on_controller]) as sglang:
        count = copying.check_exact_and_long(greedy(sglang), sglang.counted)
        assert env or count["replayed_steps"] == count["steps"]
        copying.check_ends_inside_a_copy(greedy(sglang))
        assert copying.most_accepted(sglang.notes("outcome")) == SIZE
        copying.check_joins(sglang.notes("outcome"))


def test_left_to_itself_it_copies_and_leaves_a_dear_draft_pass_out(tmp_path):
    profile = linear_profile(tmp_path / "p.json", fixed=1, per_token=0.01, draft=1)
    with server(*speculation("weak", profile=profile, learn=False), spies=[spies.on_controller]) as sglang:
        copying.check_exact_and_long(greedy(sglang), sglang.counted)
        assert copying.most_accepted(sglang.notes("outcome")) > copying.BLOCK
        drafted = ["confidence_logits" in outcome for outcome in sglang.notes("outcome")]
        assert sum(drafted) < len(drafted) / 2
        assert "; copies of up to 15 tokens" in sglang.startup_line
        before = len(sglang.notes("outcome"))
        copying.check_delivered(greedy(sglang), lambda: sglang.notes("outcome")[before:])


def test_on_short_answers_only_the_tokens_that_are_returned_count(steep):
    watching = [functools.partial(planning, copying.copies_alone), spies.on_controller]
    with server(*speculation(**steep), spies=watching) as sglang:
        outcomes = functools.partial(sglang.notes, "outcome")
        copying.check_a_copy_stops_at_a_stop_token(greedy(sglang), sglang.counted, outcomes)
        for ending in ({"stop": "."}, {"stop_regex": "[.]"}, {"regex": "[a-z ]+[.]"}):
            params = {"temperature": 0, "max_new_tokens": NEW_TOKENS} | ending
            copying.check_only_returned_tokens_count(functools.partial(sglang.generate, params=params), sglang.counted)
        for ignored in (False, True):
            before = len(outcomes())
            sglang.generate([copying.ending_again()], {"temperature": 0, "max_new_tokens": 4, "ignore_eos": ignored})
            assert copying.first_copys_length(outcomes()[before:]) == (SIZE if ignored else 2)


def answers(sglang):
    prompt = repeating()[3]["prompt_ids"]
    requests = [
        {"frequency_penalty": 0.1, "presence_penalty": 0.1},
        {"regex": r"[a-y .]{150}"},
        {"temperature": 0.3, "sampling_seed": 1},
        {"temperature": 1, "top_k": 2, "sampling_seed": 2},
        {"max_new_tokens": 158 - len(prompt), "ignore_eos": True},  # up to the context's end
    ]
    return sglang.generate(
        [prompt] * len(requests), [{"temperature": 0, "max_new_tokens": 40} | each for each in requests]
    )


@pytest.mark.parametrize("flags", [[], [TRITON, *FEW_GRAPHS, 8]], ids=["ragged", "widths"])
def test_penalties_grammars_seeds_the_context_limit_and_retraction(flags, steep):
    with server(*speculation(policy="plain"), "--context-length=160") as sglang:  # stock would drop the seeds
        wanted = answers(sglang)
    watching = [EVERY_KIND, retract_every_fourth_step]
    with server(*speculation("weak", **steep), "--context-length=160", *flags, spies=watching) as sglang:
        with sglang.counted() as count:
            assert answers(sglang) == wanted
        assert count["controller_errors"] == 0 < count["copied_accepted_tokens"]


def forgetting():
    """A copy is taken for a draw from the drafter's law."""
    from dspark_plugin.runtime.device.kernels import _on_host

    make_certain = _on_host.make_certain
    _on_host.make_certain = lambda logits, tokens, drawn_slots, rows: make_certain(
        logits, tokens, torch.full_like(drawn_slots, 7), rows
    )


@pytest.mark.parametrize("forgets", [False, True], ids=["as it is", "control"])
def test_sampled_output_keeps_its_law(forgets, steep):
    watching = [EVERY_KIND, *[forgetting, spies.unchecked] * forgets]
    with server(*speculation("weak", **steep), *WIDE, spies=watching) as sglang, sglang.counted() as count:
        # In batches that are small enough for whole copies.
        outputs = sglang.in_batches(
            [skewed_prompt(1)] * SAMPLES, 30, {"temperature": 1, "max_new_tokens": SAMPLED_TOKENS}
        )
    p_value = chi_square([tuple(each["output_ids"]) for each in outputs], exact_law(1))
    assert (p_value < UNSEEDED_SIGNIFICANCE) == forgets
    assert 0 < count["copied_accepted_tokens"] < count["accepted_tokens"]


def on_copies():
    from sglang_ext.worker._proposer import Proposer

    propose = Proposer.propose

    @functools.wraps(propose)
    def noted(proposer, **given):
        made = propose(proposer, **given)
        for request, tokens in zip(given["batch"].reqs, made.draft_block.draft_tokens.tolist(), strict=True):
            note("copy", tokens=tokens, prompt=list(request.origin_input_ids))
        return made

    Proposer.propose = noted


def test_one_requests_text_is_never_in_anothers_copies(steep):
    story, other, secret = copying.strangers()
    watching = [functools.partial(planning, copying.copies_alone), on_copies]
    with server(*speculation(**steep), "--max-running-requests=2", spies=watching) as sglang:
        # Beside the story, and then in its row and under its id.
        params = {"temperature": 0, "max_new_tokens": NEW_TOKENS}
        for prompts in ([story, other], [other, other]):
            output = sglang.outputs(prompts, params, rid=["a", "b"])[1]["output_ids"]
        own, others = (
            {token for each in sglang.notes("copy") if each["prompt"] == prompt for token in each["tokens"]}
            for prompt in (story, other)
        )
    assert own & secret
    assert others
    assert not others & secret - set(output)
