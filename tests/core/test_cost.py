import dataclasses
import json

import numpy as np
import pytest

from dspark_plugin.scheduler.cost._fit import StepSample, fit_cost_model
from dspark_plugin.scheduler.cost._graphs import Graphs
from dspark_plugin.scheduler.cost._live import LiveCost
from dspark_plugin.scheduler.cost._model import CostModel, Curve
from dspark_plugin.scheduler.cost._profile import Profile, additive_table, load_profile, save_profile, token_table
from dspark_plugin.support._errors import InputError
from tests.support import ROOT, SHARED, write_json

# A made-up GPU: free tokens up to a knee, then a slope; requests and context cost on top.
TRUE = CostModel(
    fixed_seconds=0.006,
    requests=Curve((0, 1), (0.0, 2e-5)),
    verify=Curve((1, 128, 1024), (0.0, 0.0005, 0.02)),
    draft=Curve((1, 256), (0.002, 0.008)),
    kv_seconds_per_token=5e-8,
    draft_kv_seconds_per_token=1e-8,
)


def timed(rng, noise):
    """The shapes that the vLLM adapter times."""
    shapes = [(2**power, 64, length, True) for power in range(9) for length in (7, 3, 1, 0)]
    shapes += [(2**power, 64, 0, False) for power in range(9)] + [
        (32, 4096, 7, True),
        (32, 4096, 0, True),
        (32, 4096, 0, False),
    ]
    samples = []
    for requests, context, length, drafted in shapes:
        shape = {"requests": requests, "tokens": requests * (length + 1), "context_tokens": requests * context}
        seconds = float(TRUE.seconds(**shape, drafts=drafted)) * rng.lognormal(0, noise)
        samples.append(StepSample(**shape, drafted=drafted, seconds=seconds))
    return samples


def test_a_curve_is_flat_before_its_start_and_keeps_its_last_slope():
    assert Curve((2, 4, 8), (1.0, 1.0, 3.0))([0, 3, 6, 16]).tolist() == [1, 1, 2, 7]


def test_tokens_are_padded_to_a_bucket_up_to_the_last():
    assert CostModel(buckets=(4, 8)).padded([1, 4, 5, 8, 9]).tolist() == [4, 4, 8, 8, 9]


@pytest.mark.parametrize("seed", range(10))
def test_the_fit_predicts_shapes_that_it_has_not_seen(seed):
    rng = np.random.default_rng(seed)
    fitted = fit_cost_model(timed(rng, 0.02))
    for requests in (3, 24, 100, 200):
        shape = {"requests": requests, "tokens": requests * np.arange(1, 9), "context_tokens": requests * 1500}
        assert fitted.seconds(**shape) == pytest.approx(TRUE.seconds(**shape), rel=0.1)


def test_the_fit_prices_a_draft_below_a_request():
    fitted = fit_cost_model(timed(np.random.default_rng(0), 0.01))
    base = fitted.seconds(requests=16, tokens=16, context_tokens=16 * 4096)
    as_drafts = fitted.seconds(requests=16, tokens=64, context_tokens=16 * 4096)
    as_requests = fitted.seconds(requests=64, tokens=64, context_tokens=64 * 4096)
    assert as_drafts - base < 0.1 * (as_requests - base)


@pytest.mark.parametrize("seed", range(20))
def test_the_fit_is_monotone_and_positive_whatever_the_noise(seed):
    rng = np.random.default_rng(seed)
    samples = timed(rng, 1.0)[: int(rng.integers(1, 48))]
    fitted = fit_cost_model(samples, Graphs(buckets=(8, 16, 64) if seed % 2 else ()))
    grid = np.array(
        [
            [fitted.seconds(requests=r, tokens=r * np.arange(1, 30), context_tokens=r * c) for c in (0, 10**3, 10**6)]
            for r in (1, 9, 900)
        ]
    )
    assert grid.min() > 0
    assert all((np.diff(grid, axis=axis) >= -1e-12).all() for axis in range(3))


@pytest.mark.parametrize("seed", range(5))
def test_a_saved_profile_reads_back_the_same(tmp_path, seed):
    model = fit_cost_model(
        timed(np.random.default_rng(seed), 0.1), Graphs(buckets=(8, 16), widths={1: (2, 4)}, draft_requests=4)
    )
    save_profile(
        tmp_path / "p.json", profile := Profile.of(model, origin='simulated, with "quotes"', key={"engine": "none"})
    )
    assert load_profile(tmp_path / "p.json") == profile
    assert profile.cost == model
    assert [path.name for path in tmp_path.iterdir()] == ["p.json"]


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    path = write_json(tmp_path / "p.json", {"old": True})
    monkeypatch.setattr("os.fsync", lambda descriptor: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        save_profile(path, Profile.of(TRUE))
    assert list(tmp_path.iterdir()) == [path]
    assert json.loads(path.read_text()) == {"old": True}


def load_cost(path):
    return load_profile(path).cost


def test_sglangs_tables_are_written_as_they_are_read(tmp_path):
    cost, sizes = (
        dataclasses.replace(TRUE, buckets=(8, 16, 64)),
        {"context_per_request": 500, "max_requests": 32, "block_size": 5},
    )
    additive = load_cost(write_json(tmp_path / "a.json", additive_table(cost, **sizes)))
    by_tokens = load_cost(write_json(tmp_path / "t.json", token_table(cost, **sizes)))
    for requests in (1, 3, 20, 32):
        shape = {
            "requests": requests,
            "tokens": np.arange(requests, 6 * requests + 1),
            "context_tokens": 500 * requests,
        }
        assert additive.seconds(**shape) == pytest.approx(cost.seconds(**shape), rel=1e-6)
        assert by_tokens.seconds(**shape)[-1] == pytest.approx(cost.seconds(**shape)[-1], rel=0.02)


def test_sglangs_token_table(tmp_path):
    table = {"sample_batch_tokens": [16, 8], "sample_steps_per_sec": [50, 100], "max_batch_tokens": 16}
    model = load_cost(write_json(tmp_path / "t.json", table))
    assert model.seconds(requests=1, tokens=[1, 8, 12, 32], context_tokens=0) == pytest.approx(
        [0.01, 0.01, 0.015, 0.04]
    )


def test_sglangs_additive_table(tmp_path):
    table = {
        "bias_seconds": 0.02,
        "bs_probes": [1, 9],
        "alpha_seconds": [0, 0.008],
        "m_probes": [0, 64],
        "theta_seconds": [-0.001, 0.063],
    }
    model = load_cost(write_json(tmp_path / "t.json", table))
    assert model.seconds(requests=5, tokens=20, context_tokens=0) == pytest.approx(0.02 + 0.004 + 0.019)


def test_a_table_whose_cost_falls_is_read_as_flat_with_a_warning(tmp_path, caplog):
    model = load_cost(
        write_json(tmp_path / "t.json", {"sample_batch_tokens": [1, 8], "sample_steps_per_sec": [10, 20]})
    )
    assert model.seconds(requests=1, tokens=[1, 99], context_tokens=0) == pytest.approx([0.1, 0.1])
    assert "cost falls" in caplog.text


OURS = {"format": "dspark-profile", "version": 1, "verify": {"at": [1, 2], "seconds": [1, 2]}}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (OURS | {"version": 4}, "upgrade dspark-plugin"),
        (OURS | {"format": "dspark-calibration"}, "'dspark-profile' file is needed"),
        (OURS | {"fixed_second": 1}, "did you mean 'fixed_seconds'"),
        (OURS | {"fixed_seconds": -1}, "'fixed_seconds' must be finite and not negative"),
        (OURS | {"verify": {"at": [1, 2], "seconds": [2, 1]}}, "'verify'.*fall"),
        (OURS | {"verify": {"at": [2, 1], "seconds": [1, 2]}}, "'at' must rise"),
        (OURS | {"verify": {"at": [1], "seconds": [0]}}, "no time at all"),
        ({"sample_batch_tokens": [1, 2], "sample_steps_per_sec": [1]}, "2 probes but 1 values"),
        ({"sample_batch_tokens": [1], "sample_steps_per_sec": [0]}, "'sample_steps_per_sec.0' is 0"),
        ({"sample_batch_tokens": [1, 1], "sample_steps_per_sec": [1, 2]}, "repeats a probe"),
        ({"bias_seconds": 1}, "'bs_probes' is missing"),
        ({"temperatures": [1]}, "not a cost profile"),
    ],
)
def test_a_bad_profile_names_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        load_profile(write_json(tmp_path / "p.json", content))


def test_every_shipped_profile_loads_and_states_its_origin():
    paths = list((ROOT / "sps_profiles").glob("*.json"))
    assert paths
    for path in paths:
        assert json.loads(path.read_text())["origin"].startswith(
            "Modelled" if load_profile(path).modelled else "Measured"
        )
        assert load_cost(path).seconds(requests=1, tokens=1, context_tokens=0) > 0


@pytest.mark.skipif(not SHARED.exists(), reason="../shared is absent")
def test_operators_tables_load():
    paths = list((SHARED / "field/sps").glob("*.json"))
    assert paths
    assert all(0.01 < load_cost(path).seconds(requests=4, tokens=24, context_tokens=0) < 1 for path in paths)


def test_no_timings_however_wild_make_a_step_free():
    rng, shapes = np.random.default_rng(0), [(requests, length) for requests in (1, 2, 4, 8) for length in (0, 1, 3, 7)]
    for _ in range(100):
        samples = [
            StepSample(
                requests=requests,
                tokens=requests * (1 + length),
                context_tokens=32 * requests,
                drafted=length > 0,
                trimmed=False,
                seconds=(0.01 + 0.001 * requests * length) * rng.lognormal(0, 2),
            )
            for requests, length in shapes
        ]
        assert fit_cost_model(samples).seconds(requests=1, tokens=1, context_tokens=0, drafts=False) > 0


@pytest.mark.parametrize("seed", range(5))
def test_a_shape_that_has_not_run_for_long_keeps_its_price_beside_the_one_that_runs(seed):
    live, rng = LiveCost(None, block_size=5, graphs=Graphs()), np.random.default_rng(seed)
    plain, whole = ({"requests": 1, "tokens": tokens, "context_tokens": 9} for tokens in (1, 6))
    for shape, drafted, seconds, steps in ((plain, 0, 0.01, 200), (whole, 1, 0.02, 4000)):
        for noise in rng.lognormal(0, 0.1, steps):
            live.add(StepSample(**shape, drafted=drafted, seconds=seconds * noise))
    assert live.model.seconds(**whole) / live.model.seconds(**plain, drafts=False) == pytest.approx(2, rel=0.05)
