"""A stored file of each version of each format still opens, whole. Training's runs are in tests/reference."""

import pytest

from dspark_plugin.scheduler.confidence._calibration import load_calibration
from dspark_plugin.scheduler.confidence._trace import load_recording
from dspark_plugin.scheduler.cost._profile import load_profile
from tests.support import ROOT

FORMATS = ROOT / "tests/data/formats"


@pytest.mark.parametrize(("version", "plain"), [(1, [0, 0, 0]), (2, [2, 2, 8]), (3, [2, 2, 8])])
def test_traces(version, plain):
    recording = load_recording(FORMATS / f"trace-{version}.jsonl")
    drafted, found = recording.drafted, recording.plain_after
    assert drafted.logits.tolist() == [[2.1, 0.4, -1.3], [0.5, 0.25, 0], [-3, 1, 2]]
    assert (drafted.verify_lens.tolist(), drafted.accepted.tolist()) == ([2, 3, 0], [1, 3, 0])
    assert (drafted.kinds.tolist(), found.tolist()) == ([0, 1, 2], plain)


def test_a_traces_trees():
    found = [load_recording(FORMATS / f"trace-{version}.jsonl").tree_surplus for version in (1, 2, 3)]
    assert found == [{}, {}, {15: 0.5, 31: 3}]


def test_a_traces_copies():
    assert load_recording(FORMATS / "trace-1.jsonl").copied is None
    recording = load_recording(FORMATS / "trace-2.jsonl")
    assert (recording.matched.tolist(), recording.beside.tolist()) == ([2, 16], [0, 1])
    assert (recording.copied.verify_lens.tolist(), recording.copied.accepted.tolist()) == ([1, 15], [0, 4])


@pytest.mark.parametrize(("version", "copies"), [(1, (0, 0, 0)), (2, (-0.4, 0.3, 0.3))])
def test_calibrations(version, copies):
    calibration = load_calibration(FORMATS / f"calibration-{version}.json", 3)
    assert (calibration.scale, calibration.bias) == ((1.0, 0.9, 0.8), (0.0, -0.1, -0.2))
    assert calibration.for_copies(3).bias == copies


@pytest.mark.parametrize(
    ("version", "attention", "cliffs", "lookup"),
    [(1, 0, (0, 0), 0), (2, 1.1e-5, (0.004, 0.001), 0), (3, 1.1e-5, (0.004, 0.001), 4e-5)],
)
def test_profiles(version, attention, cliffs, lookup):
    profile = load_profile(FORMATS / f"profile-{version}.json")
    assert (profile.cost.eager_seconds, profile.cost.draft_eager_seconds) == cliffs
    assert profile.cost.lookup_seconds == lookup
    assert profile.cost.seconds(requests=1, tokens=11, context_tokens=1000) == pytest.approx(
        0.006 + 0.001 + 0.002 + 5e-5 + attention
    )
    assert profile.key == {"hardware": "an example", "block_size": "3"}
    assert profile.calibrations["greedy"].bias == (0.0, -0.1, -0.2)
