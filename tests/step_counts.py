"""Holding both engines to the counts of `benchmarks/step_counts.py`, which runs as the program that it is."""

import json
import subprocess
import sys

from tests.support import CLEAN_ENV, PRIVATE_ENV, ROOT

# The benchmark's target for Python calls is not met yet. This bound keeps their number from growing.
MOST_PYTHON_CALLS = 320


def check_step_counts(engine):
    command = [sys.executable, "-m", "benchmarks.step_counts", f"--engine={engine}", "--counts-only", "--json"]
    done = subprocess.run(command, cwd=ROOT, env=CLEAN_ENV | PRIVATE_ENV, capture_output=True, text=True)
    assert done.stdout, done.stderr[-3000:]
    scenes = json.loads(done.stdout)
    assert len(scenes) == 4
    for figures in scenes.values():  # the lower bounds are for a counter that saw nothing
        assert min(figures["stock"]["outside_graphs"], figures["stock"]["inside_graphs"]) > 20
        assert 20 < figures["plugin"]["python_calls"] - figures["stock"]["python_calls"] <= MOST_PYTHON_CALLS, scenes
        assert set(figures["missed"]) <= {"Python calls"}, scenes
