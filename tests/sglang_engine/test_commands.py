"""SGLang's launcher and the `dspark` commands as users run them, with DSPARK_CPU and nothing else."""

import json
import subprocess
import sys

import psutil
import pytest

from dspark_plugin.commands import server_info
from dspark_plugin.runtime.monitoring._metrics import COUNTERS
from dspark_plugin.support.servers._process import engine_server
from tests.commands import (
    benched_on_the_priced_clock,
    check_demo,
    check_doctor,
    check_doctor_serves,
    family,
    idle_cores,
)
from tests.manual import launch_line
from tests.sglang_engine.servers import server, speculation
from tests.support import CLEAN_ENV, PAIRS, expected

DSPARK = [sys.executable, "-m", "dspark_plugin"]


def test_the_main_job():
    flags = launch_line("python", "-m", "sglang.launch_server")
    with engine_server("sglang", [*flags, "--enable-metrics"], env=CLEAN_ENV | {"DSPARK_CPU": "graphs"}) as sglang:
        assert all(f"\n{name}{{" in sglang.get("/metrics") for name in COUNTERS)
        assert server_info(sglang)["mode"] == "ragged"
        before = sglang.counters()
        body = {"text": "def add(a, b):", "sampling_params": {"temperature": 0, "max_new_tokens": 32}}
        reply = sglang.post("/generate", body)
        count, processes = sglang.counters() - before, family(sglang.pid)
        memory, idle = sum(process.memory_full_info().pss for process in processes), idle_cores(processes)
        addresses = {c.laddr.ip for p in processes for c in p.net_connections() if c.status == psutil.CONN_LISTEN}
        log = sglang.log()
    assert "return" in reply["text"]
    assert log.count("ragged verification, because") == 1
    assert count["dspark_rounds_total"] == reply["meta_info"]["spec_verify_ct"] > 0
    assert count["dspark_replayed_steps_total"] > 0.9 * count["dspark_steps_total"]
    assert memory < 8 * 2**30
    assert addresses == {"127.0.0.1"}
    assert psutil.wait_procs(processes, timeout=10)[1] == []
    assert idle < 0.05


def test_the_doctor_checks_the_hooks():
    check_doctor("sglang")


def test_the_doctor_drills_every_kind_of_step_under_graphs():
    line, drills, warnings = check_doctor_serves("sglang", "--context-length=256", env={"DSPARK_CPU": "graphs"})
    assert "ragged verification" in line
    assert warnings == []
    assert [drill["replayed_steps"] == drill["steps"] for drill in drills.values()] == [True] * 6 + [False]


def test_the_demo():
    check_demo("sglang")


@pytest.mark.thorough
def test_the_bench_command_on_the_priced_clock(tmp_path):
    rows = benched_on_the_priced_clock(tmp_path, "sglang", "--arms=adaptive")
    assert {"plain", "stock-adaptive", "plugin"} <= {arm for arm, _ in rows}
    assert 1 < rows["stock-adaptive", 1]["accepted_length"] <= 8


def test_a_profile_serves_the_next_start_and_stock_sglang(tmp_path, profile_cache):
    pair = ["--target", PAIRS / "qwen3/target", "--drafter", PAIRS / "qwen3/drafter-markov"]
    command = [*DSPARK, "profile", *pair, "--concurrency", "1,4", "--steps", "64", "--context", "32", "--json"]
    command += ["--", "--context-length=256"]
    result = subprocess.run(command, env=CLEAN_ENV | {"DSPARK_CPU": "graphs"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    assert json.loads(result.stdout)["origin"].startswith("Measured")
    (saved,) = profile_cache.iterdir()
    with server(*speculation()) as sglang:
        assert f"costs from {saved}" in sglang.startup_line
    with server(*speculation("gated")) as sglang:
        assert "costs assumed" in sglang.startup_line

    rows, stock = expected(), {"DSPARK_PLUGIN": "off", "SGLANG_RAGGED_VERIFY_MODE": "compact"}
    for table_format in ("sglang-additive", "sglang-tokens"):
        table = tmp_path / f"{table_format}.json"
        subprocess.run([*DSPARK, "profile", "--sps", saved, "--format", table_format, "--out", table], check=True)
        with server(*speculation(sps_table_path=table), env=stock) as sglang:
            assert sglang.generate([row["prompt_ids"] for row in rows]) == [row["output_ids"] for row in rows]
            assert f"sps_table={table}" in sglang.log()
