"""On a CUDA device: real graphs, real streams, and vLLM's own detector of host-device syncs."""

import functools
import subprocess
import sys

import pytest

from tests.support import CLEAN_ENV, PAIRS, ROOT, expected
from tests.vllm_engine.engines import speculation
from tests.vllm_engine.test_server import complete_all, serve

pytestmark = pytest.mark.gpu

LIMITS = ["--dtype", "float16", "--max-model-len", "512", "--max-num-seqs", "16", "--gpu-memory-utilization", "0.2"]


@functools.cache
def has_gpu():
    """Asked of another process: the CPU back end hides the GPUs from this one."""
    probe = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return subprocess.run([sys.executable, "-c", probe], env=CLEAN_ENV, capture_output=True).returncode == 0


@pytest.fixture(autouse=True)
def needs_gpu():
    if not has_gpu():
        pytest.skip("no CUDA device")


@pytest.mark.parametrize("check", ["heads_replay_in_a_graph", "the_ring_makes_no_sync", "the_reference_decoder_runs"])
def test_on_the_device(check):
    program = f"from tests.vllm_engine.on_gpu import {check}; {check}()"
    result = subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=CLEAN_ENV, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]


@pytest.mark.parametrize("name", ["gated", "rnn", "parallel"])
def test_each_head_is_accepted_as_often_inside_vllms_graphs(name):
    rows = [row for row in expected(name) if row["kind"] == "count"]
    with serve(
        PAIRS / "qwen3/target", speculation(name, options={"policy": "fixed"}), *LIMITS, env=CLEAN_ENV
    ) as server:
        complete_all(server, rows)
        rounds = server.counters()["dspark_rounds_total"]
    assert rounds == pytest.approx(sum(len(row["accepted_drafts_per_round"]) for row in rows), rel=0.1)


@pytest.mark.parametrize("flags", [[], ["--enforce-eager"], ["--enable-lora"]], ids=["graphs", "eager", "lora"])
@pytest.mark.parametrize(
    "options", [{}, {"budget_fraction": 0.5}, {"policy": "cap-accept"}], ids=["auto", "fixed", "cap-accept"]
)
def test_serving_is_exact_and_makes_no_sync(options, flags):
    rows = [row for row in expected() if row["kind"] == "count"] * 3  # no near-ties for float16 to flip
    env = CLEAN_ENV | {"VLLM_GPU_SYNC_CHECK": "error"}
    with serve(PAIRS / "qwen3/target", speculation(options=options), *LIMITS, *flags, env=env) as server:
        outputs = complete_all(server, rows)
        count, log = server.counters(), server.log()
    assert [output[:16] for output in outputs] == [row["output_ids"][:16] for row in rows]
    assert "could not" not in "".join(line for line in log.splitlines() if "dspark-plugin" in line)
    assert count["dspark_accepted_tokens_total"] > 0 == count["dspark_controller_errors_total"]
