import numpy as np
import pytest

from dspark_plugin.scheduler.confidence._calibration import Calibration, load_calibration
from dspark_plugin.support._errors import InputError
from tests.support import write_json

OURS = {"format": "dspark-calibration", "version": 1, "scale": [2, 1, 0.5], "bias": [0, -1, 1]}


@pytest.mark.parametrize("seed", range(20))
def test_calibration_is_causal_monotone_and_a_probability(seed):
    rng = np.random.default_rng(seed)
    calibration = Calibration(scale=tuple(rng.lognormal(0, 2, 6)), bias=tuple(rng.normal(0, 5, 6)))
    logits = rng.choice([-np.inf, -1e30, -4, 0, 0.5, 800, np.inf, np.nan], size=(16, 6))
    confidences = calibration.confidences(logits)
    assert ((confidences >= 0) & (confidences <= 1)).all()
    assert (calibration.confidences(logits + 1) >= confidences).all()
    slot = int(rng.integers(6))
    logits[:, slot:] = rng.normal(size=(16, 6 - slot))
    assert (calibration.confidences(logits)[:, :slot] == confidences[:, :slot]).all()


def test_our_file_is_cut_to_the_block(tmp_path):
    assert load_calibration(write_json(tmp_path / "c.json", OURS), 2) == Calibration(scale=(2, 1), bias=(0, -1))


def test_sglangs_temperatures_divide_the_logit(tmp_path):
    path = write_json(tmp_path / "sts.json", {"temperatures": [2, 0.5], "dataset": "x", "ece_after": 0.01})
    confidences = load_calibration(path, 2).confidences(np.array([[2.0, 0.5]]))
    assert confidences == pytest.approx(np.full((1, 2), 1 / (1 + np.exp(-1))))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"temperatures": [1, 1]}, "calibrates 2 positions, but blocks have 3"),
        ({"temperatures": [1, 0, 1]}, "'temperatures.1' is 0"),
        ({"temperatures": [1, float("nan"), 1]}, "finite"),
        (OURS | {"scale": [1, -1, 1]}, "greater than 0"),
        (OURS | {"bias": [0]}, "must match"),
        (OURS | {"version": None}, "version None"),
        ({"scale": [1]}, "not a calibration"),
    ],
)
def test_a_bad_calibration_names_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        load_calibration(write_json(tmp_path / "c.json", content), 3)
