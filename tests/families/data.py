"""Tiny targets of the families that people serve, with their drafters and Transformers' greedy answers."""

import json

from tests.support import ROOT

FAMILIES = ROOT / "tests/data/families"
STOP = 3


def rows_of(family):
    """Eight prompts and answers. The last prompt is long, and its answer copies it."""
    return [json.loads(line) for line in (FAMILIES / family / "expected.jsonl").read_text().splitlines()]
