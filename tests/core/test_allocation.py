import itertools

import numpy as np
import pytest

from dspark_plugin.scheduler import allocate, early_stop, survival, threshold


def test_survival_is_the_running_product():
    assert survival([[0.9, 0.8, 0.5]]) == pytest.approx(np.array([[0.9, 0.72, 0.36]]))


def test_the_worked_example():
    rates = {2: 1.00, 3: 0.92, 4: 0.84, 5: 0.68}
    lengths = early_stop([[0.90, 0.72], [0.80, 0.0]], rates.__getitem__, offered=[2, 1])
    assert lengths.tolist() == [1, 1]


def test_algorithm_1_stalls_at_a_step_in_the_cost_curve():
    rates = {1: 1.0, 2: 0.5, 3: 0.5, 4: 0.5}
    assert early_stop([[0.9, 0.9, 0.9]], rates.__getitem__).tolist() == [0]


def test_a_tie_goes_to_the_shallower_slot():
    assert allocate(np.ones((3, 3)), 4).tolist() == [2, 1, 1]


@pytest.mark.parametrize("seed", range(40))
def test_allocation_is_the_best_way_to_spend_the_budget(seed):
    rng = np.random.default_rng(seed)
    survivals = survival(rng.choice([0, 0.25, 0.5, 0.9, 1], size=(3, 4)))
    offered, budget = rng.integers(0, 5, size=3), int(rng.integers(0, 14))

    def gain(lengths):
        return sum(row[:length].sum() for row, length in zip(survivals, lengths, strict=True))

    lengths = allocate(survivals, budget, offered)
    assert (lengths <= offered).all()
    assert lengths.sum() == min(budget, offered.sum())
    rivals = [other for other in itertools.product(*map(range, offered + 1)) if sum(other) <= budget]
    assert gain(lengths) == pytest.approx(max(map(gain, rivals)))


def test_an_empty_batch():
    assert allocate(np.zeros((0, 5)), 3).tolist() == []
    assert early_stop(np.zeros((0, 5)), lambda tokens: 1.0).tolist() == []


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="budget"):
        allocate([[0.5]], -1)
    with pytest.raises(ValueError, match="shape"):
        allocate([0.5], 1)


def test_threshold_ends_a_block_at_its_first_doubt():
    assert threshold([[0.9, 0.4, 0.9], [0.5, 0.6, 0.7], [0.1, 0.9, 0.9]], 0.5).tolist() == [1, 3, 0]
