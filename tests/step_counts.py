"""Holding both engines to the counts of `benchmarks/step_counts.py`, which runs as the program that it is."""

import json
import subprocess
import sys

import pytest

from tests.support import CLEAN_ENV, PRIVATE_ENV, ROOT


def check_step_counts(engine, *, outside_graphs, kernels, python_calls):
    """The most that the plugin may add to a step. Where one is over the benchmark's target, that is not met yet."""
    command = [sys.executable, "-m", "benchmarks.step_counts", f"--engine={engine}", "--counts-only", "--json"]
    done = subprocess.run(command, cwd=ROOT, env=CLEAN_ENV | PRIVATE_ENV, capture_output=True, text=True)
    assert done.stdout, done.stderr[-3000:]
    scenes = json.loads(done.stdout)
    trees = {name: scenes.pop(name) for name in list(scenes) if name.endswith("trees")}
    assert (len(scenes), len(trees)) == (4, 2 * (engine == "sglang"))
    for figures in trees.values():
        launches = figures["plugin"]["outside_graphs"] - figures["stock"]["outside_graphs"]
        assert 0 < launches <= 20, trees
    for figures in scenes.values():  # the lower bounds are for a counter that saw nothing
        added = {name: figures["plugin"][name] - stock for name, stock in figures["stock"].items()}
        assert min(figures["stock"]["outside_graphs"], figures["stock"]["inside_graphs"]) > 20
        assert 0 < added["outside_graphs"] <= outside_graphs, scenes
        assert added["outside_graphs"] + added["inside_graphs"] <= kernels, scenes
        assert 20 < added["python_calls"] <= python_calls, scenes
    if missed := {scene: figures["missed"] for scene, figures in (scenes | trees).items() if figures["missed"]}:
        pytest.xfail(f"the benchmark's targets are missed: {missed}")
