"""`vllm serve` and `dspark demo` as users run them, with DSPARK_CPU and nothing else."""

import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from dspark_plugin.commands import server_info
from dspark_plugin.runtime import DRILL
from dspark_plugin.runtime.monitoring._metrics import COUNTERS
from dspark_plugin.runtime.serving import choose_drill
from dspark_plugin.scheduler.confidence._trace import load_trace
from dspark_plugin.scheduler.cost._profile import load_profile
from dspark_plugin.support import EngineError
from dspark_plugin.support.servers._process import engine_server
from tests.commands import (
    DEMO,
    benched,
    benched_on_the_priced_clock,
    check_demo,
    check_doctor,
    check_doctor_serves,
    doctor_serves,
    family,
    idle_cores,
)
from tests.copying import NEW_TOKENS, repeating
from tests.manual import launch_line
from tests.support import CLEAN_ENV, PAIRS, PRIVATE_ENV, ROOT, USERS_ENV, eventually, expected
from tests.vllm_engine.engines import speculation

SMALL = "--max-model-len", "256", "--max-num-seqs", "8"
WITH_TESTS = CLEAN_ENV | {"DSPARK_CPU": "graphs", "PYTHONPATH": str(ROOT)}


def serve(target, spec, *flags, env=None):
    env = WITH_TESTS if env is None else env
    return engine_server("vllm", [str(target), "--speculative-config", json.dumps(spec), *flags], env=env)


def every_kind_of_step(folder):
    """In turn, whatever this machine's timings would choose."""
    choose_drill(folder / "drill", "all three in turn")
    return WITH_TESTS | {DRILL: str(folder / "drill")}


def complete_all(server, rows, tokens=96):
    def complete(row):
        body = {"prompt": row["prompt_ids"], "temperature": 0, "max_tokens": tokens, "return_token_ids": True}
        return server.post("/v1/completions", body)["choices"][0]["token_ids"]

    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(complete, rows))


def test_the_main_job():
    with engine_server("vllm", launch_line("vllm", "serve"), env=USERS_ENV | {"DSPARK_CPU": "graphs"}) as server:
        assert all(f"\n{name}{{" in server.get("/metrics") for name in COUNTERS), "exported before any request"
        info = server_info(server)
        chat = {"messages": [{"role": "user", "content": "Write a python function to add two numbers."}]}
        reply = server.post("/v1/chat/completions", chat | {"temperature": 0, "max_tokens": 32})
        count = server.counters()
        processes = family(server.pid)
        memory = sum(process.memory_full_info().pss for process in processes)
        idle = idle_cores(processes)
        log = server.log()
    assert "def " in reply["choices"][0]["message"]["content"]
    assert log.count("ragged verification, because") == 1
    assert (info["mode"], info["policy"]) == ("ragged", "auto")
    assert info["profile"] in log
    # How many rounds draft depends on this machine's timings, but these hold for any number.
    drafted = count["dspark_rounds_total"] - count["dspark_plain_rounds_total"]
    assert drafted <= count["dspark_proposed_tokens_total"] <= 15 * drafted
    assert count["dspark_accepted_tokens_total"] == count["vllm:spec_decode_num_accepted_tokens_total"]
    assert count["dspark_replayed_steps_total"] > 0.9 * count["dspark_steps_total"]
    assert memory < 8 * 2**30
    assert idle < 0.05
    assert psutil.wait_procs(processes, timeout=10)[1] == []


def test_two_tensor_ranks_follow_one_plan_down_to_an_empty_batch(tmp_path):
    rows, env = expected("weak"), every_kind_of_step(tmp_path) | {"TEST_NOTES": str(tmp_path)}
    flags = "--tensor-parallel-size", "2", "--worker-extension-cls", "tests.vllm_engine.skew.Skew"
    with serve(PAIRS / "qwen3/target", speculation("weak"), *SMALL, *flags, env=env) as server:
        for _ in range(2):
            assert complete_all(server, rows) == [row["output_ids"] for row in rows]
        choose_drill(tmp_path / "drill", "copies")
        for got, row in zip(complete_all(server, repeating(), NEW_TOKENS), repeating(), strict=True):
            assert got == row["output_ids"]
        assert server.counters()["dspark_copied_accepted_tokens_total"] > 0
        assert "ragged verification" in server.log()
        assert "costs timed in" in server.log()
    first, second = ([json.loads(line) for line in (tmp_path / rank).read_text().splitlines()] for rank in "01")
    assert first == second
    assert {drafts for drafts, _ in first} == {True, False}
    assert any(len(set(lengths)) > 1 for _, lengths in first)


def test_when_one_rank_fails_to_time_a_step_both_give_up_and_serve():
    rows, flags = expected(), ("--tensor-parallel-size=2", "--worker-extension-cls=tests.vllm_engine.stumble.Stumble")
    with serve(PAIRS / "qwen3/target", speculation(), *SMALL, *flags, env=WITH_TESTS) as server:
        assert complete_all(server, rows) == [row["output_ids"] for row in rows]
        log = server.log()
    assert log.count("could not time") == 2
    assert "costs assumed for now" in log


def test_the_doctor_drills_a_real_server():
    """With LoRA, for which the engine core checks a config whose mode has changed."""
    line, drills, warnings = check_doctor_serves("vllm", "--max-model-len=256", "--enable-lora")
    assert "one verify length" in line
    assert warnings == []
    assert {drill["near_ties"] for drill in drills.values()} == {0}


def test_the_doctor_finds_a_server_whose_graphs_go_wrong():
    flags = "--max-model-len=256", "--worker-extension-cls=tests.vllm_engine.stale.Stale"
    findings = doctor_serves("vllm", *flags, env=WITH_TESTS)["findings"]
    assert {finding["check"] for finding in findings if finding["severity"] == "fault"} == {"output", "graphs"}


def test_two_pipeline_stages_follow_one_plan(tmp_path):
    rows, env = expected("weak"), every_kind_of_step(tmp_path)
    with serve(PAIRS / "qwen3/target", speculation("weak"), *SMALL, "--pipeline-parallel-size", "2", env=env) as server:
        assert complete_all(server, rows) == [row["output_ids"] for row in rows]
        count, log = server.counters(), server.log()
    assert "one verify length" in log
    assert "the check at start passed these steps: seeded, plain, length 1, length 3, copies, wide, shortlist." in log
    assert "costs timed in" in log
    assert 0 < count["dspark_verified_tokens_total"] < count["dspark_proposed_tokens_total"]
    assert count["dspark_plain_rounds_total"] > 0


def test_the_profile_command(tmp_path, profile_cache):
    pair = [
        "--target",
        PAIRS / "qwen3/target",
        "--drafter",
        PAIRS / "qwen3/drafter-markov",
        "--out",
        tmp_path / "p.json",
    ]
    pair += ["--trace", tmp_path / "t.jsonl"]
    command = [sys.executable, "-m", "dspark_plugin", "profile", *pair, "--concurrency=1,4", "--steps=64", "--", *SMALL]
    result = subprocess.run(command, env=CLEAN_ENV, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    assert len(load_trace(tmp_path / "t.jsonl")) > 10
    (saved,) = profile_cache.iterdir()
    assert load_profile(tmp_path / "p.json").key == load_profile(saved).key != {}


def test_the_bench_command(tmp_path):
    short = json.dumps(speculation() | {"num_speculative_tokens": 2})
    report, rows = benched(tmp_path, "--arms=adaptive", f"--arm=mine=--speculative-config '{short}'")
    assert {arm for arm, _ in rows} == {"plain", "mine", "plugin"}
    assert "CUDA graphs" in report["failed"]["stock-adaptive"]
    assert 1 < (length := rows["mine", 1]["accepted_length"]) <= 3
    assert rows["mine", 1]["verify_waste"] == pytest.approx(1 - (length - 1) / 2, abs=0.05)


def test_the_bench_command_on_the_priced_clock(tmp_path):
    benched_on_the_priced_clock(tmp_path, "vllm", "--arms=plain")


def test_a_misspelt_option_stops_the_server():
    with (
        pytest.raises(EngineError, match="id you mean 'policy'"),
        serve(PAIRS / "qwen3/target", speculation(options={"polcy": "auto"})),
    ):
        pass


def test_the_back_end_works_if_triton_was_imported_first():
    program = """
import triton.language
from vllm import LLM, SamplingParams
from tests.support import PAIRS, expected
row = expected()[0]
llm = LLM(str(PAIRS / "qwen3/target"), max_model_len=128)
params = SamplingParams(temperature=0, max_tokens=4, logprobs=1)
[result] = llm.generate({"prompt_token_ids": row["prompt_ids"]}, params)
assert list(result.outputs[0].token_ids) == row["output_ids"][:4]
"""
    env = CLEAN_ENV | {"DSPARK_CPU": "1"} | PRIVATE_ENV | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    result = subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]


def test_the_doctor_checks_the_hooks():
    check_doctor("vllm")


def test_the_demo():
    check_demo("vllm")


def test_a_demo_that_is_stopped_takes_its_engine_with_it():
    with subprocess.Popen(DEMO, env=CLEAN_ENV, stderr=subprocess.PIPE, text=True) as demo:
        assert any("Starting vLLM" in line for line in iter(demo.stderr.readline, ""))
        eventually(lambda: any("serve" in process.cmdline() for process in family(demo.pid)))
        processes = family(demo.pid)
        demo.send_signal(signal.SIGTERM)
        assert demo.wait(60) == 130
    assert len(processes) > 1
    assert psutil.wait_procs(processes[1:], timeout=10)[1] == []
