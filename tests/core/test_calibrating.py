"""`dspark calibrate` on rounds whose true chances are known."""

import json

import numpy as np
import pytest
from scipy.special import expit

from dspark_plugin.cli import main
from dspark_plugin.commands.calibrate._calibrating import calibrate
from dspark_plugin.commands.calibrate._fit import METHODS
from dspark_plugin.runtime.monitoring._scores import score
from dspark_plugin.runtime.serving._recording import open_trace
from dspark_plugin.scheduler.confidence._calibration import load_calibration
from dspark_plugin.scheduler.confidence._trace import Trace


def overconfident(rng, count, *, scale=0.5, bias=-0.7, cut=True):
    """Blocks are cut where their survival looks poor, as a scheduler cuts them."""
    logits = rng.normal(2, 2, (count, 5))
    accepted = (rng.random(logits.shape) < expit(scale * logits + bias)).cumprod(axis=1).sum(axis=1)
    lengths = (expit(logits).cumprod(axis=1) > cut * rng.random((count, 1)) / 2).sum(axis=1)
    return Trace(logits, lengths, np.minimum(accepted, lengths), np.zeros(count, int))


def saved(path, *parts):
    open_trace(path, 5)
    path.write_text(path.read_text() + "".join(part.lines() for part in parts))
    return str(path)


@pytest.mark.parametrize("seed", range(4))
def test_each_method_finds_the_truth_from_censored_rounds(seed):
    rng = np.random.default_rng(seed)
    scale, bias = rng.uniform(0.4, 1.5), rng.uniform(-0.7, 0.7)
    fitted = METHODS["scale-bias"](overconfident(rng, 20_000, scale=scale, bias=bias))
    assert (*fitted.scale[:3], *fitted.bias[:3]) == pytest.approx([scale] * 3 + [bias] * 3, abs=0.2)
    assert METHODS["sts"](overconfident(rng, 20_000, scale=scale, bias=0)).scale[:3] == pytest.approx(
        [scale] * 3, rel=0.2
    )


def test_held_out_ece_falls_under_2_percent_and_would_not_if_a_cut_were_a_rejection():
    rounds = overconfident(np.random.default_rng(0), 20_000)
    fitted = calibrate(rounds)
    assert fitted.mean("scale-bias", "ece") < 0.02 < 0.2 < fitted.mean("before", "ece")
    naive = METHODS["scale-bias"](Trace(rounds.logits, np.full(len(rounds), 5), rounds.accepted, rounds.kinds))
    assert abs(naive.scale[0] - 0.5) > 3 * abs(fitted.calibrations["scale-bias"].scale[0] - 0.5)


def test_scores_by_hand():
    found = score(np.array([0.12, 0.18, 0.18, 0.9]), np.array([False, True, False, True]))
    assert (found.ece, found.auc) == pytest.approx(((1 - 0.48 + 0.1) / 4, 3.5 / 4))
    assert found.brier == pytest.approx((0.12**2 + 0.82**2 + 0.18**2 + 0.1**2) / 4)
    assert score(np.array([0.5]), np.array([True])).auc is None


@pytest.mark.parametrize("method", METHODS)
def test_the_command_writes_one_file_for_both_readers_and_leaves_grammars_out(method, tmp_path, capsys):
    rng = np.random.default_rng(0)
    constrained = overconfident(rng, 500, bias=-9)
    constrained.kinds[:] = 2
    trace = saved(tmp_path / "t.jsonl", rounds := overconfident(rng, 1000), constrained)
    assert main(["calibrate", "--trace", trace, f"--method={method}", f"--out={tmp_path / 'c.json'}", "--json"]) == 0
    report, content = json.loads(capsys.readouterr().out), json.loads((tmp_path / "c.json").read_text())
    assert sum(report["rounds"].values()) == (rounds.verify_lens > 0).sum()
    assert list(load_calibration(tmp_path / "c.json", 5).bias) == report["after"]["bias"]
    assert any(report["after"]["bias"]) == (method == "scale-bias")
    assert np.multiply(content["temperatures"], report["methods"]["sts"]["scale"]) == pytest.approx(1)
    assert (tmp_path / "c.report.html").read_text().count("<svg") == 5


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "too few"),
        (["--kind=sampled"], "0 rounds"),
        (["--target=a"], "either --trace"),
        (["--out={trace}"], "is named twice"),
    ],
)
def test_unusable_input_exits_2(flags, words, tmp_path, capsys):
    trace = saved(tmp_path / "t.jsonl", overconfident(np.random.default_rng(0), 50))
    assert main(["calibrate", "--trace", trace, *(flag.format(trace=trace) for flag in flags)]) == 2
    assert words in capsys.readouterr().err
