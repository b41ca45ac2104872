"""Checks that `test_gpu.py` runs in a process of their own, where the GPU is not hidden."""

import statistics
from pathlib import Path

import torch

from dspark_plugin.decoding import Decoder
from dspark_plugin.runtime.device import HostRing, StepClock
from dspark_plugin.runtime.starting._timing import _time_batch
from dspark_plugin.scheduler.cost._fit import StepSample
from dspark_plugin.scheduler.cost._profile import Profile, save_profile
from tests.support import PAIRS, REFERENCE_DRAFTERS, expected, with_config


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
    notes = torch.rand(4, 5, device="cuda")
    ring = HostRing(3, notes)
    ring.send(notes / 2)
    torch.cuda.synchronize()
    torch.cuda._sleep(2 * 10**9)  # about a second of work ahead of the copy
    torch.cuda.set_sync_debug_mode("error")
    sent = ring.send(notes)
    torch.cuda.set_sync_debug_mode("default")
    assert not torch.cuda.current_stream().query(), "the host should have run ahead of the device"
    torch.cuda.synchronize()
    assert sent.tolist() == notes.tolist()


def the_reference_decoder_runs():
    for family, name in REFERENCE_DRAFTERS:
        rows = expected(name, family)
        results = decoder(family, name).generate([row["prompt_ids"] for row in rows])
        assert [result.output_ids for result in results] == [row["output_ids"] for row in rows]


def the_clock_times_the_device():
    clock = StepClock(4, torch.device("cuda"))
    clock.mark(None)
    for cycles in (10**9, 2 * 10**9):
        torch.cuda._sleep(cycles)
        clock.mark(StepSample(requests=1, tokens=1, context_tokens=0, drafted=True, seconds=0))
    assert clock.finished() == [], "the host should have run ahead of the device"
    torch.cuda.synchronize()
    short, long = clock.finished()
    assert 1.8 < long.seconds / short.seconds < 2.2


def profile_qwen3_8b(folder):
    from vllm import LLM

    from vllm_ext.worker.starting._timing import _Stage

    def shaped(name, layers, **more):
        sizes = {"hidden_size": 4096, "intermediate_size": 12288, "head_dim": 128, "vocab_size": 151936}
        sizes |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
        depth = {"num_hidden_layers": layers, "layer_types": ["full_attention"] * layers, "tie_word_embeddings": False}
        return with_config(PAIRS / "qwen3" / name, Path(folder, name), **sizes, **depth, **more)

    drafter = shaped("drafter-markov", 5, target_layer_ids=[1, 9, 17, 25, 33], num_target_layers=36, markov_rank=256)
    spec = {"method": "dspark", "model": drafter}
    llm = LLM(shaped("target", 36), speculative_config=spec, load_format="dummy", dtype="bfloat16", max_num_seqs=256)
    core = llm.llm_engine.engine_core.engine_core
    cost, worker = core.scheduler.dspark.planner.controller.cost, core.model_executor.driver_worker.worker
    origin = f"Measured: vLLM on one {torch.cuda.get_device_name()}, random weights of Qwen3-8B's shape"
    save_profile(Path(folder, "profile.json"), Profile.of(cost, origin=origin))
    shapes = (3, 3000), (12, 700), (48, 300), (100, 100)
    unseen = [sample for shape in shapes for sample in _time_batch(_Stage(worker, 7), *shape, [5, 2])]
    errors = [
        abs(
            cost.seconds(requests=s.requests, tokens=s.tokens, context_tokens=s.context_tokens, drafts=s.drafted)
            / s.seconds
            - 1
        )
        for s in unseen
    ]
    print(f"{folder}: median error {statistics.median(errors):.1%}, worst {max(errors):.1%}")
    assert statistics.median(errors) < 0.15
