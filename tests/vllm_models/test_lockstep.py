"""Two data-parallel ranks of a target with experts, which take each step together."""

from tests.families import checks
from tests.families.data import FAMILIES, rows_of
from tests.families.fused import BLOCK_SIZE, with_fused_drafter
from tests.vllm_engine.test_server import WITH_TESTS, serve
from tests.vllm_models.served import served_over_http

MODELS = FAMILIES / "deepseek_v3"  # its attention back end refuses ragged batches
RANKS = "--data-parallel-size=2", "--max-model-len=256", "--max-num-seqs=4", "--api-server-count=1"


def test_ranks_take_the_same_lengths_in_their_graphs(tmp_path):
    spec = {"method": "dspark", "model": str(MODELS / "drafter"), "speculator_options": checks.gpu_like(tmp_path)}
    with serve(MODELS / "target", spec, *RANKS, env=WITH_TESTS) as server:
        own = served_over_http(server, rows_of("deepseek_v3"))
        assert server.log().count("one verify length") == 2
        checks.check_ranks_in_lockstep(own, has_drafter=True)
        for policy in ("plain", "auto"):  # the idle rank must not take the other out of its graphs
            own.steer({"policy": policy})
            count = own.answer(own.rows[-1:])
            assert count["replayed_steps"] == count["steps"] > 0


def test_deepseek_v4_with_its_fused_drafter(tmp_path):
    """On vLLM's own compressor, 8-bit caches and sparse metadata. The texts are longer than the window."""
    spec = {"method": "dspark", "num_speculative_tokens": BLOCK_SIZE, "speculator_options": checks.gpu_like(tmp_path)}
    flags = (
        "--dtype=bfloat16",
        "--max-num-batched-tokens=256",
        f"--kv-cache-memory-bytes={2**28}",
        "--tokenizer-mode=hf",
    )
    flags += ("--worker-extension-cls=tests.vllm_models.unchecked.Unchecked",)
    with serve(with_fused_drafter(tmp_path / "model"), spec, *RANKS, *flags, env=WITH_TESTS) as server:
        own = served_over_http(server, rows := rows_of("deepseek_v4"))
        assert server.log().count("ragged verification") == 2
        count = own.answer(rows[:1], 16)
        assert 0 < count["accepted_tokens"] < count["verified_tokens"]
        own.steer({"budget_fraction": 0.5})
        count = own.answer(rows[1:4], 10)
        assert 0 < count["accepted_tokens"] < count["verified_tokens"] < count["proposed_tokens"]
        assert count["replayed_steps"] > 0
        own.steer({"policy": "plain"})
        assert own.answer(rows[4:5], 6)["verified_tokens"] == 0
