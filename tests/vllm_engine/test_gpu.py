"""On a CUDA device: real graphs, real streams, and vLLM's own detector of host-device syncs."""

import subprocess
import sys

import pytest

from tests.commands import check_doctor_serves
from tests.support import PAIRS, PRIVATE_ENV, ROOT, USERS_ENV, expected
from tests.vllm_engine.engines import speculation
from tests.vllm_engine.test_server import complete_all, serve

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("needs_gpu")]

MODEL = ["--dtype=float16", "--max-model-len=512", "--gpu-memory-utilization=0.2"]
LIMITS = [*MODEL, "--max-num-seqs=16"]


@pytest.mark.parametrize(
    "check",
    ["heads_replay_in_a_graph", "the_ring_makes_no_sync", "the_clock_times_the_device", "the_reference_decoder_runs"],
)
def test_on_the_device(check):
    program = f"from tests.vllm_engine.on_gpu import {check}; {check}()"
    result = subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=USERS_ENV, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]


@pytest.mark.parametrize("name", ["gated", "rnn", "parallel"])
def test_each_head_is_accepted_as_often_inside_vllms_graphs(name):
    rows = [row for row in expected(name) if row["kind"] == "count"]
    with serve(
        PAIRS / "qwen3/target", speculation(name, options={"policy": "fixed"}), *LIMITS, env=USERS_ENV
    ) as server:
        complete_all(server, rows)
        rounds = server.counters()["dspark_rounds_total"]
    assert rounds == pytest.approx(sum(len(row["accepted_drafts_per_round"]) for row in rows), rel=0.1)


@pytest.mark.parametrize("flags", [[], ["--enforce-eager"], ["--enable-lora"]], ids=["graphs", "eager", "lora"])
def test_every_kind_of_step_is_exact_and_makes_no_sync(flags):
    _, _, warnings = check_doctor_serves("vllm", *MODEL, *flags, env={"VLLM_GPU_SYNC_CHECK": "error"})
    assert warnings == ["No step was a replayed graph, so graphs were not tested"] * ("--enforce-eager" in flags)


@pytest.mark.parametrize("options", [{}, {"policy": "cap-accept"}], ids=["auto", "cap-accept"])
def test_the_policies_that_the_doctor_does_not_drill_make_no_sync(options):
    rows = [row for row in expected() if row["kind"] == "count"] * 3  # no near-ties for float16 to flip
    env = USERS_ENV | {"VLLM_GPU_SYNC_CHECK": "error"}
    with serve(PAIRS / "qwen3/target", speculation(options=options), *LIMITS, env=env) as server:
        outputs = complete_all(server, rows)
        count, log = server.counters(), server.log()
    assert [output[:16] for output in outputs] == [row["output_ids"][:16] for row in rows]
    assert "could not" not in "".join(line for line in log.splitlines() if "dspark-plugin" in line)
    assert count["dspark_accepted_tokens_total"] > 0 == count["dspark_controller_errors_total"]


def test_a_profile_of_qwen3_8bs_shape_predicts_shapes_that_it_was_not_fitted_to(tmp_path):
    """It needs 40 GB. Run it with -s to see the errors; the profile is left in the test's folder."""
    program = f"from tests.vllm_engine.on_gpu import profile_qwen3_8b; profile_qwen3_8b({str(tmp_path)!r})"
    env = USERS_ENV | PRIVATE_ENV | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=env).returncode == 0
