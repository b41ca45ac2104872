"""Sampling options against SGLang's plain decoding, and bfloat16, in which users serve."""

import pytest

from dspark_plugin.support import EngineError
from tests.laws import FILTERS, NEW_TOKENS, UNFILTERED, check_same_law, same_law_p_value, skewed_prompt
from tests.sglang_engine import spies
from tests.sglang_engine.servers import server, speculation
from tests.sglang_engine.test_sampling import UNSEEDED_SIGNIFICANCE, WIDE
from tests.support import expected

SAMPLES = 400
ALLOWED = {kind: options for kind, options in FILTERS.items() if kind != "min-p"}
KINDS = ALLOWED | UNFILTERED


def sample(sglang, kinds):
    """By kind, from batches in which these take turns with greedy requests, if there are several."""
    turn = [KINDS[kind] for kind in kinds] + [{"temperature": 0}] * (len(kinds) > 1)
    params = [options | {"max_new_tokens": NEW_TOKENS} for options in turn] * SAMPLES
    texts = list(map(tuple, sglang.generate([skewed_prompt()] * len(params), params)))
    assert len(kinds) == 1 or len(set(texts[len(kinds) :: len(turn)])) == 1
    return {kind: texts[place :: len(turn)] for place, kind in enumerate(kinds)}


@pytest.fixture(scope="module")
def plain():
    with server(*WIDE, env={"DSPARK_PLUGIN": "off"}) as sglang:
        return {kind: sample(sglang, [kind])[kind] for kind in KINDS}


@pytest.fixture(scope="module")
def trimming():
    with server(*speculation("weak", budget_fraction=0.5), *WIDE, spies=[spies.plain_every_third_step]) as sglang:
        yield sglang


@pytest.mark.parametrize("kinds", [*([kind] for kind in ALLOWED), list(KINDS)], ids=[*ALLOWED, "mixed"])
def test_the_law_is_plain_decodings(kinds, plain, trimming):
    with trimming.counted() as count:
        found = sample(trimming, kinds)
    for kind in kinds:
        check_same_law(found[kind], plain[kind], UNSEEDED_SIGNIFICANCE)
    assert 0 < count["accepted_tokens"] < count["verified_tokens"] < count["proposed_tokens"]
    assert count["replayed_steps"] == count["steps"]


@pytest.mark.parametrize("kind", ALLOWED)
def test_a_server_that_ignored_the_option_would_fail(kind, plain):
    assert same_law_p_value(plain[kind], plain[FILTERS[kind]["temperature"]]) < UNSEEDED_SIGNIFICANCE


def test_sglang_refuses_min_p_with_a_drafter_and_does_not_ignore_it(trimming):
    with pytest.raises(EngineError, match="min_p is not supported"):
        trimming.generate([skewed_prompt()], FILTERS["min-p"])


def test_bfloat16_gives_plain_decodings_tokens_and_law_and_is_accepted_as_often():
    rows = [row for row in expected() if row["kind"] != "story"]  # stories have near-ties, which rounding can flip
    prompts, found = [row["prompt_ids"] for row in rows], []
    for flags in ([], speculation(budget_fraction=0.7)):
        with server(*flags, *WIDE, "--dtype=bfloat16") as sglang:
            with sglang.counted() as count:
                greedy = sglang.generate(prompts)
            found.append((greedy, sample(sglang, ["top-p"])["top-p"]))
    (plain_greedy, plain_texts), (greedy, texts) = found
    assert greedy == plain_greedy
    check_same_law(texts, plain_texts, UNSEEDED_SIGNIFICANCE)
    assert count["position_accepted"] > 0.75 * count["position_reached"]
    assert count["replayed_steps"] == count["steps"]
