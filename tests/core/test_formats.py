"""A stored file of each version of each format still opens, whole. Training's runs are in tests/reference."""

import pytest

from dspark_plugin.scheduler.confidence._calibration import load_calibration
from dspark_plugin.scheduler.confidence._trace import load_traffic
from dspark_plugin.scheduler.cost._profile import load_profile
from tests.support import ROOT

FORMATS = ROOT / "tests/data/formats"


@pytest.mark.parametrize(("version", "plain"), [(1, [0, 0, 0]), (2, [2, 2, 8])])
def test_traces(version, plain):
    drafted, found = load_traffic(FORMATS / f"trace-{version}.jsonl")
    assert drafted.logits.tolist() == [[2.1, 0.4, -1.3], [0.5, 0.25, 0], [-3, 1, 2]]
    assert (drafted.verify_lens.tolist(), drafted.accepted.tolist()) == ([2, 3, 0], [1, 3, 0])
    assert (drafted.kinds.tolist(), found.tolist()) == ([0, 1, 2], plain)


def test_calibrations():
    calibration = load_calibration(FORMATS / "calibration-1.json", 3)
    assert (calibration.scale, calibration.bias) == ((1.0, 0.9, 0.8), (0.0, -0.1, -0.2))


@pytest.mark.parametrize(("version", "attention", "cliffs"), [(1, 0, (0, 0)), (2, 1.1e-5, (0.004, 0.001))])
def test_profiles(version, attention, cliffs):
    profile = load_profile(FORMATS / f"profile-{version}.json")
    assert (profile.cost.eager_seconds, profile.cost.draft_eager_seconds) == cliffs
    assert profile.cost.seconds(requests=1, tokens=11, context_tokens=1000) == pytest.approx(
        0.006 + 0.001 + 0.002 + 5e-5 + attention
    )
    assert profile.key == {"hardware": "an example", "block_size": "3"}
    assert profile.calibrations["greedy"].bias == (0.0, -0.1, -0.2)
