import numpy as np
import pytest
from scipy.special import expit

from dspark_plugin.scheduler import allocate, survival
from dspark_plugin.scheduler.confidence import Kind, LiveCalibration, Trace
from dspark_plugin.scheduler.confidence._calibration import Calibration

BLOCK = 7


def ece(predicted, true):
    """Of prefix survival, at the worst position. The true chances stand in for infinitely many labels."""
    bins = np.minimum(predicted * 15, 14).astype(int)
    errors = (np.bincount(bins[:, k], (predicted - true)[:, k]) for k in range(BLOCK))
    return max(np.abs(error).sum() / len(true) for error in errors)


def blocks(rng, rounds, level=1.0):
    """An overconfident head's logits, and the true chances."""
    true = level + rng.normal(0, 1, (rounds, 1)) + rng.normal(0, 1.3, (rounds, BLOCK)) - 0.1 * np.arange(BLOCK)
    return 1.6 * true + 1, expit(true)


def serve(calibration, rng, rounds, *, batch, kind=Kind.GREEDY, keep=1.0, censored=True):
    """Half of the drafts are verified, and every draft in one step of fifty. `keep` scales the true chances."""
    for step in range(rounds // batch):
        (logits, chances), kinds = blocks(rng, batch), np.full(batch, kind)
        confidences = calibration.confidences(logits, kinds)
        lengths = allocate(survival(confidences), batch * BLOCK // (2 if step % 50 else 1))
        accepted = np.minimum((rng.random(logits.shape) < keep * chances).cumprod(axis=1).sum(axis=1), lengths)
        calibration.learn(Trace(logits, lengths if censored else np.full(batch, BLOCK), accepted, kinds), confidences)


def error_of(calibration, kind=Kind.GREEDY):
    logits, chances = blocks(np.random.default_rng(99), 20_000)
    return ece(survival(calibration.confidences(logits, np.full(len(logits), kind))), survival(chances))


@pytest.mark.parametrize(("batch", "seed"), [(4, 0), (32, 1), (256, 2)])
def test_an_overconfident_head_is_calibrated_to_1_percent_within_20000_rounds(batch, seed):
    calibration = LiveCalibration(Calibration.identity(BLOCK))
    assert error_of(calibration) > 0.1
    serve(calibration, np.random.default_rng(seed), 20_000, batch=batch)
    assert error_of(calibration) <= 0.01


def test_taking_a_trimmed_slot_for_a_rejected_one_fails_the_same_check():
    calibration = LiveCalibration(Calibration.identity(BLOCK))
    serve(calibration, np.random.default_rng(0), 20_000, batch=32, censored=False)
    assert error_of(calibration) > 0.03


@pytest.mark.parametrize("other", [Kind.SAMPLED, Kind.CONSTRAINED])
def test_one_kind_of_request_does_not_skew_another(other):
    calibration, rng = LiveCalibration(Calibration.identity(BLOCK)), np.random.default_rng(0)
    serve(calibration, rng, 8000, batch=32)
    before = error_of(calibration)
    serve(calibration, rng, 4000, batch=32, kind=other, keep=0.3)
    assert error_of(calibration) == pytest.approx(before, abs=0.005)
    logits, chances = blocks(rng, 2000)
    first_slot = calibration.confidences(logits, np.full(2000, other))[:, 0]
    assert first_slot.mean() == pytest.approx(0.3 * chances[:, 0].mean(), abs=0.03)


def test_a_collapse_is_followed_at_once_however_much_was_learned_before():
    calibration, rng = LiveCalibration(Calibration.identity(BLOCK)), np.random.default_rng(0)
    serve(calibration, rng, 20_000, batch=64)
    serve(calibration, rng, 80, batch=1, keep=0)
    assert calibration.confidences(blocks(rng, 500)[0])[:, 0].mean() < 0.2


@pytest.mark.parametrize("seed", range(10))
def test_any_labels_leave_a_finite_causal_calibration_that_keeps_the_order(seed):
    calibration, rng = LiveCalibration(Calibration.identity(BLOCK)), np.random.default_rng(seed)
    for _ in range(60):
        rows = int(rng.integers(1, 30))
        logits = rng.choice([-np.inf, -1e30, -40, -3, 0, 2, 40, np.inf, np.nan], (rows, BLOCK))
        kinds, lengths = rng.integers(0, len(Kind), rows), rng.integers(0, BLOCK + 1, rows)
        confidences = calibration.confidences(logits, kinds)
        assert ((confidences >= 0) & (confidences <= 1)).all()
        changed = np.concatenate([logits[:, :3], -logits[:, 3:]], axis=1)
        assert (calibration.confidences(changed, kinds)[:, :3] == confidences[:, :3]).all()
        calibration.learn(Trace(logits, lengths, rng.integers(0, lengths + 1) * (seed % 2), kinds), confidences)
        assert np.isfinite(calibration.table).all()
        assert (calibration.table[:, 0] > 0).all()
