"""DeepSeek-V4 and its fused drafter, on vLLM's own compressor, 8-bit caches and sparse metadata."""

from tests.families import checks
from tests.families.data import rows_of
from tests.families.fused import BLOCK_SIZE, with_fused_drafter
from tests.vllm_engine.engines import EAGER, engine, leave_out_the_check
from tests.vllm_models.served import served


def test_eagerly(tmp_path, monkeypatch):
    leave_out_the_check(monkeypatch)
    spec = {"method": "dspark", "num_speculative_tokens": BLOCK_SIZE, "speculator_options": checks.gpu_like(tmp_path)}
    flags = {"dtype": "bfloat16", "block_size": 256, "max_num_batched_tokens": 256, "kv_cache_memory_bytes": 2**28}
    with engine(spec, model=with_fused_drafter(tmp_path / "model"), **flags, **EAGER) as vllm:
        print(served(vllm, rows := rows_of("deepseek_v4")).answer(rows[:2], 8))
