"""`vllm serve` and `dspark demo` as users run them, with DSPARK_CPU=1 and nothing else."""

import json
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from dspark_plugin._counters import COUNTERS
from dspark_plugin.drafter._bundled import DRAFTER, TARGET
from dspark_plugin.tools._server import EngineError, engine_server
from tests.support import CLEAN_ENV, PAIRS, PRIVATE_ENV, ROOT, expected
from tests.vllm_engine.engines import speculation

CPU = CLEAN_ENV | {"DSPARK_CPU": "1"}


def serve(target, spec, *flags, env=CPU):
    return engine_server("vllm", [str(target), "--speculative-config", json.dumps(spec), *flags], env=env)


def complete_all(server, rows):
    def complete(row):
        body = {"prompt": row["prompt_ids"], "temperature": 0, "max_tokens": 96, "return_token_ids": True}
        return server.post("/v1/completions", body)["choices"][0]["token_ids"]

    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(complete, rows))


def family(pid):
    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]


def cpu_seconds(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def test_the_main_job():
    with serve(TARGET, {"method": "dspark", "model": str(DRAFTER), "num_speculative_tokens": 5}) as server:
        assert all(f"\n{name}{{" in server.get("/metrics") for name in COUNTERS), "exported before any request"
        chat = {"messages": [{"role": "user", "content": "Write a python function to add two numbers."}]}
        reply = server.post("/v1/chat/completions", chat | {"temperature": 0, "max_tokens": 32})
        count = server.counters()
        processes = family(server.pid)
        memory = sum(process.memory_full_info().pss for process in processes)
        time.sleep(2)
        busy = cpu_seconds(processes)
        time.sleep(4)
        idle_cores = (cpu_seconds(processes) - busy) / 4
        log = server.log()
    assert "def " in reply["choices"][0]["message"]["content"]
    assert log.count("ragged verification, because") == 1
    assert count["dspark_proposed_tokens_total"] == 5 * count["dspark_rounds_total"] > 0
    assert count["dspark_accepted_tokens_total"] == count["vllm:spec_decode_num_accepted_tokens_total"] > 0
    assert memory < 8 * 2**30
    assert idle_cores < 0.05
    assert psutil.wait_procs(processes, timeout=10)[1] == []


@pytest.mark.parametrize(
    ("flag", "mode"),
    [("--tensor-parallel-size", "ragged verification"), ("--pipeline-parallel-size", "one verify length")],
    ids=["tensor", "pipeline"],
)
@pytest.mark.parametrize("costs", ["timed", "steep"])
def test_two_ranks_follow_one_plan(flag, mode, costs, steep):
    rows, spec = expected(), speculation(options={"profile": steep} if costs == "steep" else {})
    with serve(PAIRS / "qwen3/target", spec, "--max-model-len", "256", "--max-num-seqs", "8", flag, "2") as server:
        assert complete_all(server, rows) == [row["output_ids"] for row in rows]
        count, log = server.counters(), server.log()
    assert mode in log
    assert ("costs timed in" in log) == (costs == "timed")
    assert costs == "timed" or 0 < count["dspark_verified_tokens_total"] < count["dspark_proposed_tokens_total"]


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
    env = CPU | PRIVATE_ENV | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    result = subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]


DEMO = [sys.executable, "-m", "dspark_plugin", "demo"]


def test_the_demo():
    result = subprocess.run([*DEMO, "--json"], env=CLEAN_ENV, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    answers = json.loads(result.stdout)["answers"]
    assert {answer["domain"] for answer in answers} == {"maths", "code", "chat"}
    for answer in answers:
        assert answer["text"] in result.stderr
        assert 0 <= answer["verified_share"] <= 1
        # Less the token of the prefill, and give or take what the last round ran over.
        assert answer["rounds"] * answer["accepted_length"] == pytest.approx(answer["tokens"] + 1.5, abs=2.6)


def test_a_demo_that_is_stopped_takes_its_engine_with_it():
    with subprocess.Popen(DEMO, env=CLEAN_ENV, stderr=subprocess.PIPE, text=True) as demo:
        assert any("still starting" in line for line in iter(demo.stderr.readline, ""))
        processes = family(demo.pid)
        demo.send_signal(signal.SIGTERM)
        assert demo.wait(60) == 130
    assert len(processes) > 1
    assert psutil.wait_procs(processes[1:], timeout=10)[1] == []
