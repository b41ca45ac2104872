"""Checks on real processes that both engines share."""

import json
import subprocess
import sys
import time

import psutil
import pytest

from tests.support import CLEAN_ENV

DEMO = [sys.executable, "-m", "dspark_plugin", "demo"]


def family(pid):
    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]


def idle_cores(processes):
    def cpu_seconds():
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    time.sleep(2)
    busy = cpu_seconds()
    time.sleep(4)
    return (cpu_seconds() - busy) / 4


def check_demo(engine):
    result = subprocess.run([*DEMO, "--engine", engine, "--json"], env=CLEAN_ENV, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    answers = json.loads(result.stdout)["answers"]
    assert {answer["domain"] for answer in answers} == {"maths", "code", "chat"}
    for answer in answers:
        assert answer["text"] in result.stderr
        assert 0 <= answer["verified_share"] <= 1
        assert 0 <= answer["plain_share"] <= 1
        # Less the token of the prefill, and give or take what the last round ran over.
        assert answer["rounds"] * answer["accepted_length"] == pytest.approx(answer["tokens"] + 1.5, abs=2.6)
