"""On a CUDA device: real graphs, the overlap scheduler, and the GPU's own attention back ends."""

import pytest

from dspark_plugin.tools._server import engine_server
from tests.sglang_engine.servers import arguments, speculation
from tests.support import CLEAN_ENV, expected

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("needs_gpu")]

LIMITS = ["--dtype=float16", "--mem-fraction-static=0.2", "--enable-metrics"]
FLASHINFER = "--attention-backend=flashinfer"


@pytest.mark.parametrize(
    ("flags", "mode"),
    [([], ""), ([FLASHINFER], "whole blocks, as in"), ([FLASHINFER, "--disable-decode-cuda-graph"], "ragged")],
    ids=["default", "flashinfer", "flashinfer-eager"],
)
@pytest.mark.parametrize("options", [{}, {"budget_fraction": 0.5}], ids=["auto", "fixed"])
def test_serving_is_exact(options, flags, mode):
    rows = [row for row in expected() if row["kind"] == "count"] * 3  # no near-ties for float16 to flip
    body = {
        "input_ids": [row["prompt_ids"] for row in rows],
        "sampling_params": {"temperature": 0, "max_new_tokens": 16},
    }
    with engine_server("sglang", arguments(*speculation(**options), *LIMITS, *flags), env=CLEAN_ENV) as server:
        for _ in range(8):
            outputs = server.post("/generate", body)
            assert [output["output_ids"] for output in outputs] == [row["output_ids"][:16] for row in rows]
        count, log = server.counters(), server.log()
    assert f"dspark-plugin 0.1.0: {mode}" in log
    assert count["dspark_accepted_tokens_total"] > 0 == count["dspark_controller_errors_total"]
