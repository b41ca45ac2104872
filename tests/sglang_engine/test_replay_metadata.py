"""The stand-in for a CUDA graph refuses attention metadata that a graph's kernels were not given."""

import functools

import pytest

from dspark_plugin.support import EngineError
from tests.sglang_engine import spies
from tests.sglang_engine.servers import server, speculation
from tests.support import expected


def rebind_a_buffer(back_end):
    """Its twin would notice neither, since the buffer that the graph holds keeps the right values."""

    def rebind(scheduler):
        attention = scheduler.tp_worker.model_runner.attn_backend
        if back_end == "triton":
            attention.mask_indptr = attention.mask_indptr.clone()
        else:
            metadata = attention.target_verify_metadata[1]
            metadata.cu_seqlens_k = metadata.cu_seqlens_k.clone()

    spies.once_started(rebind)


@pytest.mark.parametrize(("back_end", "buffer"), [("fa3", "cu_seqlens_k"), ("triton", "mask_indptr")])
def test_a_replay_with_a_rebound_buffer_fails(back_end, buffer):
    flags = *speculation(), f"--attention-backend={back_end}", "--cuda-graph-bs-decode", 1
    with server(*flags, env={"DSPARK_PLUGIN": "off"}, spies=[functools.partial(rebind_a_buffer, back_end)]) as sglang:
        with pytest.raises(EngineError):
            sglang.generate([expected()[0]["prompt_ids"]])
        assert f"does not fit the graph: {buffer} is a tensor" in sglang.log()
