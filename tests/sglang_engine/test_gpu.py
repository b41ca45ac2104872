"""On a CUDA device: real graphs, real streams, and the GPU's own attention back ends."""

import pytest

from tests.commands import check_doctor_serves

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("needs_gpu")]

LIMITS = "--dtype=float16", "--context-length=256", "--mem-fraction-static=0.2"
FLASHINFER = "--attention-backend=flashinfer"
NO_GRAPHS = "No step was a replayed graph, so graphs were not tested"
WHOLE_BLOCKS = "This launch can take no plain steps and trimmed blocks, so they were not tested"


@pytest.mark.parametrize("flags", [[], ["--disable-overlap-schedule"]], ids=["overlap", "no overlap"])
def test_the_devices_own_back_end_and_the_one_that_is_advised(flags):
    line, _, warnings = check_doctor_serves("sglang", *LIMITS, *flags)
    assert warnings == [WHOLE_BLOCKS] * ("whole blocks, as in" in line)
    if advised := line.partition("--attention-backend ")[2].partition(" ")[0]:
        line, _, warnings = check_doctor_serves("sglang", *LIMITS, *flags, f"--attention-backend={advised}")
        assert "ragged verification" in line
        assert warnings == []


@pytest.mark.parametrize(
    ("flags", "mode", "warning"),
    [([], "whole blocks, as in", WHOLE_BLOCKS), (["--disable-decode-cuda-graph"], "ragged verification", NO_GRAPHS)],
    ids=["graphs", "eager"],
)
def test_flashinfer_trims_only_without_graphs(flags, mode, warning):
    line, _, warnings = check_doctor_serves("sglang", *LIMITS, FLASHINFER, *flags)
    assert mode in line
    assert warnings == [warning]
