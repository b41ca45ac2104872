"""Checks that `test_gpu.py` runs in a process of their own, where the GPU is not hidden."""

import torch

from dspark_plugin.decoding import Decoder
from tests.support import PAIRS, REFERENCE_DRAFTERS, expected


def decoder(family, name):
    return Decoder(PAIRS / family / "target", PAIRS / family / f"drafter-{name}", dtype="float32", device="cuda")


@torch.inference_mode()
def heads_replay_in_a_graph():
    for family, name in REFERENCE_DRAFTERS:
        drafter = decoder(family, name)._drafter
        hidden, anchors = torch.randn(4, 7, 128, device="cuda"), torch.randint(640, (4,), device="cuda")
        drafter.draft(hidden, anchors)  # libraries set themselves up on a first call, which cannot be captured
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            replayed = drafter.draft(hidden, anchors)
        for _ in range(3):
            hidden.normal_()
            anchors.random_(640)
            graph.replay()
            torch.testing.assert_close(vars(replayed), vars(drafter.draft(hidden, anchors)))


def the_ring_makes_no_sync():
    from vllm_ext._ring import OutcomeRing

    device, copy_stream = torch.device("cuda"), torch.cuda.Stream()
    streams = {"main_stream": torch.cuda.current_stream(), "copy_stream": copy_stream}
    ring = OutcomeRing(slots=3, requests=8, block_size=5, device=device, **streams)
    confidences, lengths = torch.rand(4, 5, device=device), torch.arange(4, device=device)
    ring.send(confidences / 2, lengths)
    torch.cuda.synchronize()
    torch.cuda._sleep(2 * 10**9)  # about a second of work ahead of the copy
    torch.cuda.set_sync_debug_mode("error")
    rounds = ring.send(confidences, lengths)
    torch.cuda.set_sync_debug_mode("default")
    assert not copy_stream.query(), "the host should have run ahead of the device"
    copy_stream.synchronize()
    assert rounds.tolist() == torch.cat([confidences, lengths[:, None]], dim=1).tolist()


def the_reference_decoder_runs():
    for family, name in REFERENCE_DRAFTERS:
        rows = expected(name, family)
        results = decoder(family, name).generate([row["prompt_ids"] for row in rows])
        assert [result.output_ids for result in results] == [row["output_ids"] for row in rows]
