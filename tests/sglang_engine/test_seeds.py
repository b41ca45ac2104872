"""A seed gives the text that it gives in stock SGLang's plain decoding."""

import pytest

from tests.laws import NEW_TOKENS, exact_law, skewed_prompt
from tests.sglang_engine import spies
from tests.sglang_engine.servers import EAGER, NO_OVERLAP, server, speculation
from tests.sglang_engine.test_sampling import UNSEEDED_SIGNIFICANCE, WIDE
from tests.support import chi_square, expected

STOCK = {"DSPARK_PLUGIN": "off"}
PROMPTS = [row["prompt_ids"] for row in expected()]
SAMPLED = {"temperature": 0.8, "max_new_tokens": 16}
SEEDED = [
    (PROMPTS[seed % len(PROMPTS)], SAMPLED | {"sampling_seed": seed} | more)
    for more in ({}, {"top_p": 0.9})
    for seed in range(20)
]
# Of every kind, since in plain decoding a neighbour's filter changes how a seed is used.
OTHERS = [
    (prompt, SAMPLED | more)
    for prompt, more in zip(
        PROMPTS,
        [{}, {}, {"temperature": 0}, {"top_k": 5}, {"top_p": 0.5}, {"sampling_seed": 1}, {"frequency_penalty": 1}],
        strict=False,
    )
]


def together(sglang, requests):
    return sglang.generate(*map(list, zip(*requests, strict=True)))


def alone(sglang, requests):
    return [together(sglang, [request])[0] for request in requests]


def accepted_length(count):
    return 1 + count["accepted_tokens"] / count["rounds"]


@pytest.fixture(scope="module")
def wanted():
    with server(env=STOCK) as plain:
        texts = alone(plain, SEEDED)
        assert texts != alone(plain, [(prompt, params | {"sampling_seed": 99}) for prompt, params in SEEDED])
    return texts


@pytest.mark.parametrize("policy", ["auto", "fixed", "half", "plain"])
def test_alone_and_among_seven_others(policy, wanted, steep):
    options = {"auto": steep, "half": {"budget_fraction": 0.5}}.get(policy, {"policy": policy})
    with server(*speculation(**options), spies=[spies.plain_every_third_step] * (policy == "auto")) as sglang:
        with sglang.counted() as seeded:
            assert alone(sglang, SEEDED) == wanted
        with sglang.counted() as among:
            assert [together(sglang, [*OTHERS[:3], request, *OTHERS[3:]])[3] for request in SEEDED] == wanted
        if policy == "fixed":
            with sglang.counted() as unseeded:
                alone(sglang, [(prompt, params | {"sampling_seed": None}) for prompt, params in SEEDED])
            print(f"Accepted length {accepted_length(seeded):.2f} with a seed, {accepted_length(unseeded):.2f} without")
            assert accepted_length(seeded) > 0.5 * accepted_length(unseeded)
    for count in (seeded, among):
        assert count["replayed_steps"] == count["steps"]
        assert (count["accepted_tokens"] > 0.1 * count["proposed_tokens"]) == (policy != "plain")
    assert (among["verified_tokens"] < among["proposed_tokens"]) == (policy in ("auto", "half"))


@pytest.mark.parametrize(
    ("flags", "env"),
    [
        (speculation("weak"), {"SGLANG_RAGGED_VERIFY_MODE": "static"}),
        ([*speculation(budget_fraction=0.5), NO_OVERLAP, "--cuda-graph-max-bs-decode=2"], {}),
        (speculation("rnn", policy="cap-accept"), {}),
        (speculation("parallel", budget_fraction=0.5), EAGER),
    ],
    ids=["whole blocks", "past the largest graph", "cap-accept", "eager"],
)
def test_in_every_mode(flags, env, wanted):
    with server(*flags, env=env) as sglang, sglang.counted() as count:
        assert together(sglang, SEEDED[::2] + SEEDED[1::2]) == wanted[::2] + wanted[1::2]
    assert count["accepted_tokens"] > 0


def test_stock_sglangs_dspark_does_not(wanted):
    """When this fails, the adapter need no longer draw for itself."""
    with server(*speculation(), env=STOCK) as stock:
        assert alone(stock, SEEDED[:20]) != wanted[:20]


def allow_deterministic_inference():
    """Its batch-invariant kernels need a GPU. In float32 on a CPU, no text here depends on them."""
    from sglang.srt.model_executor.model_runner import ModelRunner

    ModelRunner.maybe_enable_batch_invariant_mode = lambda runner: None


def test_under_deterministic_inference_a_request_with_no_seed_repeats_too():
    requests, texts = [*SEEDED[::4], *((prompt, SAMPLED) for prompt in PROMPTS)], []
    for flags, env in (([], STOCK), (speculation(budget_fraction=0.5), {})):
        with server(
            *flags, "--enable-deterministic-inference", env=env, spies=[allow_deterministic_inference]
        ) as sglang:
            texts.append((together if flags else alone)(sglang, requests))
    assert texts[0] == texts[1]


def test_requests_with_no_seed_keep_the_law_beside_those_with_one():
    params = [
        {"temperature": 1, "max_new_tokens": NEW_TOKENS, "sampling_seed": None if n % 4 else 7} for n in range(1200)
    ]
    with server(*speculation("weak", budget_fraction=0.5), *WIDE) as sglang:
        texts = list(map(tuple, sglang.generate([skewed_prompt()] * len(params), params)))
    assert len(set(texts[::4])) == 1
    assert chi_square([text for n, text in enumerate(texts) if n % 4], exact_law()) > UNSEEDED_SIGNIFICANCE
