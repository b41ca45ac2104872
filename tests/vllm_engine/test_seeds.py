"""A seeded request gets the stock engine's plain text, whatever the policy, the drafter or its neighbours."""

import pytest
from vllm import SamplingParams

from tests.support import expected
from tests.vllm_engine.engines import UNIFORM, counted, engine, speculation

ROWS = expected()
PROMPTS = [row["prompt_ids"] for row in ROWS]
FREE = [row["prompt_ids"] for row in ROWS if row["kind"] != "count"]
REQUESTS = [
    (FREE[seed % len(FREE)], {"temperature": 0.8, "top_p": top_p, "max_tokens": 16, "seed": seed})
    for top_p in (1.0, 0.9)
    for seed in range(20)
]
NEIGHBOURS = [{"temperature": 0}, {"temperature": 1.2, "top_k": 5}, {"temperature": 0.5}, {"seed": 7}]


def answers(vllm, requests):
    return vllm.generate([prompt for prompt, _ in requests], [SamplingParams(**params) for _, params in requests])


def alone(vllm):
    return [answers(vllm, [request])[0] for request in REQUESTS]


def among_seven(vllm):
    """Four of them are not under test: greedy, unseeded and seeded."""
    others = [(prompt, params | {"max_tokens": 16}) for prompt, params in zip(PROMPTS, NEIGHBOURS, strict=False)]
    return [text for first in range(0, 40, 4) for text in answers(vllm, others + REQUESTS[first : first + 4])[4:]]


@pytest.fixture(scope="module")
def plain():
    with engine(None, env={"DSPARK_PLUGIN": "off"}) as vllm:
        texts = alone(vllm)
    assert len(set(map(tuple, texts))) > 15, "the seeds should matter"
    return texts


@pytest.mark.parametrize(
    ("options", "more", "mode"),
    [
        pytest.param({}, {"draft_sample_method": "probabilistic"}, {}, marks=pytest.mark.every_release),
        ({"policy": "fixed"}, {}, {}),
        ({"budget_fraction": 0.5}, {"draft_sample_method": "probabilistic"}, UNIFORM),
        ({"policy": "plain"}, {}, {}),
        ({"policy": "cap-accept"}, {}, {}),
        (None, {"enable_adaptive_verification": False}, {}),
    ],
    ids=["auto", "fixed", "fixed 0.5", "plain", "cap-accept", "whole blocks"],
)
def test_the_text_is_plain_decodings(options, more, mode, plain):
    with engine(speculation(options=options, **more), **mode) as vllm:
        with counted() as count:
            assert alone(vllm) == plain
        assert among_seven(vllm) == plain
    assert (count["accepted_tokens"] > 0) == (options != {"policy": "plain"})
    assert count["replayed_steps"] > 0.9 * count["steps"]


def test_stock_dspark_gives_other_texts(plain):
    with engine(speculation(), env={"DSPARK_PLUGIN": "off"}) as stock:
        assert answers(stock, REQUESTS) != plain


@pytest.mark.parametrize("drafts", ["greedy", "probabilistic"])
def test_a_seed_costs_few_accepted_drafts(drafts):
    lengths = {}
    with engine(speculation(options={"policy": "fixed"}, draft_sample_method=drafts)) as vllm:
        for seeded in (True, False):
            params = [{"temperature": 0.8, "max_tokens": 48, "seed": seed if seeded else None} for seed in range(96)]
            with counted() as count:
                answers(vllm, list(zip(PROMPTS * 8, params, strict=True)))
            lengths[seeded] = 1 + count["accepted_tokens"] / count["rounds"]
    print(f"Accepted length with {drafts} drafts: {lengths[True]:.2f} with a seed, {lengths[False]:.2f} without")
    assert lengths[True] > 0.92 * lengths[False]
