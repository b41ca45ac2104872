"""The graphs that one length for the batch adds, and the controller's keeping to them."""

import random

import numpy as np
import pytest
from scipy.special import expit

from dspark_plugin.runtime.serving._graphs import added_shapes
from dspark_plugin.scheduler import Abilities, Outcome, StepShape
from dspark_plugin.scheduler._controller import Controller, Drafting
from dspark_plugin.scheduler._options import Options
from dspark_plugin.scheduler.confidence._calibration import Calibration
from dspark_plugin.scheduler.cost import StepSample
from dspark_plugin.scheduler.cost._live import LiveCost
from dspark_plugin.scheduler.cost._model import CostModel, Curve

TOKENS = [1, 2, 4, *range(8, 256, 8), *range(256, 513, 16)]


def test_at_the_usual_sizes_a_plain_step_keeps_its_graphs_and_is_padded_by_little():
    stock = [(requests, 8) for requests in sorted({-(-size // 8) for size in TOKENS})]
    added = added_shapes(stock, Options(), block_size=7, token_sizes=TOKENS, max_requests=1024)
    plain = [requests for requests, width in added if width == 1]
    assert len(added) <= len(stock) == 48
    assert {width: requests for requests, width in added} == {1: 512, 2: 256, 4: 128}
    assert all(min(size for size in plain if size >= batch) <= 1.25 * batch + 8 for batch in range(1, 513))


@pytest.mark.parametrize("seed", range(200))
def test_any_launch_adds_no_more_than_it_had_and_nothing_larger(seed):
    rng = random.Random(seed)
    block_size, max_requests = rng.randint(1, 15), rng.choice([1, 3, 8, 100, 1024])
    tokens = sorted({*rng.sample(TOKENS, rng.randint(1, len(TOKENS))), 16})
    stock = {(min(max(size // (block_size + 1), 1), max_requests), block_size + 1) for size in tokens}
    options = Options.parse(rng.choice([{}, {"policy": "cap-accept"}, {"budget_fraction": 1 - rng.random()}]))
    added = added_shapes(stock, options, block_size=block_size, token_sizes=tokens, max_requests=max_requests)
    assert len(set(added)) == len(added) <= len(stock)
    assert all(0 < n <= max_requests and 0 < width <= block_size and n * width <= tokens[-1] for n, width in added)
    for width in {width for _, width in added} | ({1} if options.policy != "fixed" else set()):
        assert max(n for n, own in added if own == width) >= max(n for n, _ in stock)


@pytest.mark.parametrize(("lengths", "taken"), [((), set(range(8))), ((0, 1, 3, 7), {0, 1, 3, 7})])
def test_the_controller_and_its_trials_keep_to_the_lengths_that_have_graphs(lengths, taken):
    cost = LiveCost(CostModel(fixed_seconds=1.0, verify=Curve((0, 1), (0.0, 0.02))), block_size=7, graphs=CostModel())
    given = {"options": Options(), "calibration": Calibration.identity(7), "cost": cost}
    abilities = Abilities(block_size=7, ragged=False, lengths=lengths, drafting=Drafting.AT_END)
    controller, seen = Controller(**given, abilities=abilities), set()
    rng = np.random.default_rng(0)
    for step in range(1500):
        requests = 1 + step // 10 % 30
        seen.add(length := controller.plan(StepShape.decoding(range(requests), 7, 100 * requests)).length)
        verified, logits = np.full(requests, length), np.full((requests, 7), 2 - step // 300)
        offered, size = np.full(requests, 7), {"requests": requests, "tokens": requests * (1 + length)}
        timed = [
            StepSample(**size, context_tokens=100 * requests, drafted=length > 0, seconds=1 + 0.02 * size["tokens"])
        ]
        controller.observe(
            Outcome(
                ids=range(requests),
                proposed=offered,
                verify_lens=verified,
                accepted=np.minimum(verified, rng.geometric(1 - expit(logits[:, 0])) - 1),
                confidence_logits=logits,
                timed=timed,
            )
        )
    assert seen <= taken
    assert len(seen) >= len(taken) - 2
