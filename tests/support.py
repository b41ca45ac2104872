"""Paths and data that tests of every kind share."""

import json
import os
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
from scipy.stats import chisquare

ROOT = Path(__file__).parent.parent
PAIRS = ROOT / "tests/data/reference-pairs"
SHARED = ROOT.parent / "shared"

# The environment before any test, or any engine in this process, has changed it.
CLEAN_ENV = {name: value for name, value in os.environ.items() if not name.startswith("DSPARK_")}
PRIVATE_ENV = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}


def expected(drafter="markov", family="qwen3"):
    """DeepSpec's greedy runs: `prompt_ids`, `output_ids` and `accepted_drafts_per_round`."""
    lines = (PAIRS / family / "expected" / f"drafter-{drafter}.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def write_json(path, content):
    path.write_text(json.dumps(content))
    return path


def linear_profile(path, *, fixed, per_token):
    verify = {"at": [0, 1], "seconds": [0, per_token]}
    return write_json(path, {"format": "dspark-profile", "version": 1, "fixed_seconds": fixed, "verify": verify})


def with_config(source, folder, **changes):
    shutil.copytree(source, folder)
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | changes))
    return str(folder)


def chi_square(texts, law):
    """The p-value of sampled texts under a law. Texts that are too rare to be tested alone share one cell."""
    seen, total = Counter(texts), len(texts)
    cells = [text for text, chance in law.items() if chance * total >= 8]
    assert len(cells) >= 4
    observed, wanted = np.array([[seen[text], law[text] * total] for text in cells]).T
    result = chisquare([*observed, total - observed.sum()], [*wanted, total - wanted.sum()]).pvalue
    print(f"p = {result:.2g}: {observed} against {wanted.round()}")
    return result
