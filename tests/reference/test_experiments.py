"""The scripts in examples/experiments. A shell script's commands are noted, and then run in this process."""

import os
import re
import subprocess
import sys

import pytest

from dspark_plugin import cli
from dspark_plugin.commands.train import _held_out
from tests.prompts import reference_prompts
from tests.support import PAIRS, ROOT

TARGET, DRAFTER = PAIRS / "qwen3/target", PAIRS / "qwen3/drafter-weak"


def commands(number, folder, *arguments):
    [script] = ROOT.glob(f"examples/experiments/{number}_*.sh")
    (folder / "dspark").write_text("#!/bin/sh\nprintf '%s\\0' \"$@\"; echo\n")
    (folder / "dspark").chmod(0o755)
    env = {"PATH": f"{folder}:{os.defpath}"}
    printed = subprocess.run([script, *map(str, arguments)], env=env, capture_output=True, text=True, check=True).stdout
    return [line.split("\0")[:-1] for line in printed.splitlines()]


def test_only_the_search_with_hindsight_is_biased():
    printed = subprocess.check_output([sys.executable, ROOT / "examples/experiments/1_exactness.py"], text=True)
    assert list(map(float, re.findall(r"0\.\d+", printed))) == pytest.approx([0.7, 0.7, 0.7, 0.85], abs=0.01)


@pytest.mark.parametrize("number", [2, 3, 4])
def test_those_that_need_no_engine_run_and_leave_a_report(number, tmp_path, monkeypatch):
    monkeypatch.setattr(_held_out, "_ROUNDS", 100)
    prompts, out = reference_prompts(tmp_path / "p.json", 9), tmp_path / "a folder"
    arguments = {2: (prompts, prompts, out, 1), 3: (DRAFTER, prompts, prompts, out, 1), 4: (DRAFTER, prompts, out)}
    for command in commands(number, tmp_path, TARGET, *arguments[number]):
        assert cli.main([*command, "--max-new-tokens=32"]) == 0
    assert list(out.glob("*report.html"))


@pytest.mark.parametrize(("number", "count"), [(5, 3), (6, 4), (7, 4)])
def test_the_others_give_commands_that_parse(number, count, tmp_path, monkeypatch):
    for module in (cli._audit, cli._bench, cli._doctor, cli._plan, cli._profile):
        monkeypatch.setattr(module, "run", lambda args: 0)
    arguments = {5: ("t", "d", tmp_path), 6: ("p",), 7: "tdpur"}[number]
    assert [cli.main(command) for command in commands(number, tmp_path, *arguments)] == [0] * count
