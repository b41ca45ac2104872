"""Two data-parallel ranks of a target with experts, which take each step together and agree on its length."""

import functools

import pytest

from tests.families import checks
from tests.families.data import FAMILIES, dense_rows, rows_of
from tests.marks import thorough_but
from tests.sglang_engine.servers import note, server, speculation
from tests.sglang_models import served as shared
from tests.support import PAIRS

RANKS = "--tp-size=2", "--attn-dp-size=2", "--enable-dp-lm-head", "--cuda-graph-bs-decode", "1", "4"
MODELS = FAMILIES / "qwen3_moe"


def on_widths():
    """A spy."""
    from sglang.srt.runtime_context import get_parallel
    from sglang.srt.speculative.dspark_components.dspark_worker_v2 import DSparkWorkerV2

    decode = DSparkWorkerV2._forward_decode

    @functools.wraps(decode)
    def noted(worker, batch, *rest, **more):
        note("width", rank=get_parallel().tp_rank, width=worker.verify_num_draft_tokens, idle=not batch.reqs)
        return decode(worker, batch, *rest, **more)

    DSparkWorkerV2._forward_decode = noted


@pytest.mark.parametrize("drafter", thorough_but(["DSPARK", "COPY"], "DSPARK"))
def test_ranks_take_the_same_lengths_in_their_graphs(drafter, tmp_path):
    """The check at start takes minutes with two ranks of experts in the interpreter, so only COPY's test has it."""
    flags = speculation(MODELS / "drafter", **checks.gpu_like(tmp_path))
    target, rows, spies = MODELS / "target", rows_of("qwen3_moe"), [on_widths, shared.leaving_out_the_check]
    if drafter == "COPY":
        flags, spies = ["--speculative-algorithm=COPY", *flags[2:]], spies[:1]
        target, rows = PAIRS / "qwen3/target", dense_rows()
    with server(*flags, *RANKS, target=target, spies=spies) as sglang:
        assert sglang.log().count("one verify length") == 2
        assert sglang.log().count("the check at start passed") == 2 * (drafter == "COPY")
        own = shared.served(sglang, rows)
        for row in rows[-4:] if drafter == "COPY" else ():  # each rank learns in turn that copies pay
            own.answer([row])
        with sglang.counted() as count:
            checks.check_ranks_in_lockstep(own, has_drafter=drafter == "DSPARK")
        notes = sglang.notes("width")
    first, second = ([note["width"] for note in notes if note["rank"] == rank] for rank in range(2))
    assert first == second
    assert len({note["width"] for note in notes if note["idle"]}) > 1
    assert count["replayed_steps"] == count["steps"]
