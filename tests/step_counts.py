"""Holding both engines to the counts of `benchmarks/step_counts.py`, which runs as the program that it is."""

import json
import subprocess
import sys

from tests.support import CLEAN_ENV, PRIVATE_ENV, ROOT


def counted_steps(engine):
    """By scene: the figures of `stock` and of the `plugin`, and the targets that were `missed`."""
    command = [sys.executable, "-m", "benchmarks.step_counts", f"--engine={engine}", "--counts-only", "--json"]
    done = subprocess.run(command, cwd=ROOT, env=CLEAN_ENV | PRIVATE_ENV, capture_output=True, text=True)
    assert done.stdout, done.stderr[-3000:]
    scenes = json.loads(done.stdout)
    assert len(scenes) == 4
    for figures in scenes.values():  # a counter that saw nothing would meet every target
        assert min(figures["stock"]["outside_graphs"], figures["stock"]["inside_graphs"]) > 20
        assert figures["plugin"]["python_calls"] > 20
    return scenes
