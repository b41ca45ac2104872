"""Judging a drafter that was swapped in."""

from unittest import mock

import numpy as np
import pytest

from dspark_plugin.runtime.serving import DrafterSwap
from dspark_plugin.scheduler import Outcome
from dspark_plugin.support import InputError


def serve(swap, rng, ids, requests, quality):
    """Four at a time. Requests differ far more than two drafters do."""
    for _ in range(requests // 4):
        own, chances = [next(ids) for _ in range(4)], quality * rng.choice([0.3, 0.6, 0.9], 4)
        for _ in range(20):
            accepted, slots = np.minimum(rng.geometric(1 - chances) - 1, 5), np.full(4, 5)
            swap.observe(Outcome(ids=own, proposed=slots, verify_lens=slots, accepted=accepted))
            if swap.must_go_back:
                return swap.go_back()
    return None


def swapped(seed, before, after, earlier_requests=300):
    rng, ids, weights = np.random.default_rng(seed), iter(range(10**6)), mock.Mock()
    swap = DrafterSwap(weights, may_salt=True)
    serve(swap, rng, ids, earlier_requests, before)
    for apply in (False, True):
        swap.change("new", apply)
    assert swap.salted("a") not in ("a", swap.salted(None))
    serve(swap, rng, ids, 300, after)
    assert not swap.gauges()["dspark_drafter_on_trial"]
    assert weights.go_back.call_count == (swap.name is None) == (swap.salted("a") == "a")
    return swap.name is not None


def test_a_worse_drafter_is_rolled_back_and_an_equal_one_is_nearly_always_kept():
    assert not any(swapped(seed, 1, 0.75) for seed in range(10))
    assert sum(swapped(seed, 1, 1) for seed in range(20)) >= 18
    assert all(swapped(seed, 0.8, 1) for seed in range(10))


def test_with_no_earlier_traffic_only_a_useless_drafter_is_rolled_back():
    assert [swapped(0, 1, after, earlier_requests=0) for after in (0.01, 0.5)] == [False, True]


def test_nothing_is_applied_that_was_not_checked():
    swap = DrafterSwap(weights := mock.Mock(), may_salt=False)
    swap.change("a", False)
    with pytest.raises(InputError):
        swap.change("b", True)
    swap.go_back()
    assert weights.method_calls == [mock.call.stage("a")]
