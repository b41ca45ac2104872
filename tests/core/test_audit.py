"""The audit's two judgements, on laws that are known. The engines' tests run it against real servers."""

import numpy as np
import pytest

from dspark_plugin.cli import main
from dspark_plugin.commands.audit._clients import Scored
from dspark_plugin.commands.audit._distribution import judge
from dspark_plugin.commands.audit._greedy import compare, tolerance
from dspark_plugin.support.servers._process import free_port

LAWS = -np.sort(-np.random.default_rng(0).dirichlet(np.full(12, 0.15), 1000).clip(1e-30))
TOPS = [dict(enumerate(np.log(law[:5]).tolist())) for law in LAWS]


def drawn(rng, best_share=0.0):
    tokens = (rng.random((len(LAWS), 1)) > LAWS.cumsum(1)[:, :-1]).sum(1) * (rng.random(len(LAWS)) >= best_share)
    return [Scored(token, 0.0, top) for token, top in zip(tokens.tolist(), TOPS, strict=True)]


def test_an_exact_sampler_gives_uniform_p_values_and_the_stated_power_is_met():
    rng = np.random.default_rng(1)
    exact = [judge(drawn(rng)) for _ in range(150)]
    assert np.mean([each.p_value < 0.2 for each in exact]) == pytest.approx(0.2, abs=0.09)
    assert np.mean([each.passed for each in exact]) > 0.99
    caught = [not judge(drawn(rng, exact[0].detectable_share)).passed for _ in range(150)]
    assert np.mean(caught) == pytest.approx(exact[0].power, abs=0.07)


def test_text_that_leaves_nothing_to_chance_claims_nothing():
    for scored in ([], [Scored(0, 0.0, {0: 0.0, 1: -30.0})] * 100):
        assert judge(scored).p_value is judge(scored).detectable_share is judge(scored).passed is None


def answer(*tokens_and_gaps):
    return [Scored(token, -0.7 - gap, {9 if gap else token: -0.7, 8: -5.0}) for token, gap in tokens_and_gaps]


@pytest.mark.parametrize(
    ("scored", "verdict"),
    [
        (answer((1, 0), (9, 0), (3, 0)), None),
        (answer((1, 0), (2, 0.001), (7, 0)), ("near-tie", 2)),
        (answer((1, 0), (2, 0.5), (7, 0)), ("fault", 2)),
        (answer((1, 0), (2, 0.001), (7, 3)), ("fault", 3)),
        (answer((1, 0), (9, 0)), ("fault", 3)),
        (answer((1, 0), (9, 0), (3, 0), (4, 0)), ("fault", 4)),
    ],
)
def test_a_near_tie_is_told_from_a_fault(scored, verdict):
    found = compare(1, scored, [1, 9, 3], 0.01)
    assert (found and (found.kind, found.position)) == verdict


def test_the_tolerance_follows_the_references_noise_and_precision():
    gaps = np.random.default_rng(0).exponential(3, 200)

    def within(gaps, noise):
        return tolerance([-0.5 + noise] * len(gaps), [Scored(0, -0.5, {0: -0.5, 1: -0.5 - gap}) for gap in gaps])

    assert within(gaps, 0) == 1e-3
    assert within(gaps, 0.01) == pytest.approx(0.04)
    assert within(np.round(gaps * 8) / 8, 0) == pytest.approx(0.25, rel=0.01)


@pytest.mark.parametrize(("url", "words"), [("file:///a", "not a server's address"), (None, "does not answer")])
def test_an_address_that_is_no_server_exits_2(url, words, capsys):
    url = url or f"127.0.0.1:{free_port()}"
    assert main(["audit", "--url", url, "--reference-url", url]) == 2
    assert words in capsys.readouterr().err
