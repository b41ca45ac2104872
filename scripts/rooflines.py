"""Write the roofline models in sps_profiles/: a dense model of Qwen3-8B's shape, with a five-layer drafter.

    python scripts/rooflines.py

A pass takes the longer of reading its weights and doing its arithmetic. Nothing here is measured.
"""

from pathlib import Path

from dspark_plugin.scheduler.cost import CostModel, Curve, Profile, save_profile

# From the makers' data sheets: memory bandwidth in TB/s, and dense 16-bit TFLOP/s.
GPUS = {"a100-80gb": (2.039, 312), "h100-sxm": (3.35, 989), "b200": (8.0, 2250), "l40s": (0.864, 362)}
BANDWIDTH_REACHED, ARITHMETIC_REACHED = 0.75, 0.6
STEP_OVERHEAD, DRAFT_OVERHEAD = 1e-3, 4e-4  # seconds

LAYERS, DRAFT_LAYERS, BLOCK_SIZE = 36, 5, 7
LAYER_WEIGHTS, HEAD_WEIGHTS, MARKOV_WEIGHTS = 193e6, 151_936 * 4096, 151_936 * 256
KV_BYTES_PER_LAYER = 2 * 8 * 128 * 2
BUCKETS = (1, 2, 4, *range(8, 256, 8), *range(256, 513, 16))


def roofline(bandwidth: float, arithmetic: float) -> CostModel:
    def passes(weights: float, rows: int) -> float:
        return max(2 * weights / bandwidth, 2 * weights * rows / arithmetic)

    def draft(requests: int) -> float:
        backbone = passes(DRAFT_LAYERS * LAYER_WEIGHTS + HEAD_WEIGHTS, requests * BLOCK_SIZE)
        return DRAFT_OVERHEAD + backbone + BLOCK_SIZE * passes(MARKOV_WEIGHTS, requests)

    knee = round(arithmetic / bandwidth)
    tokens, requests = (1, knee, 4096), (1, knee // BLOCK_SIZE, knee, 1024)
    return CostModel(
        fixed_seconds=STEP_OVERHEAD,
        verify=Curve(tokens, tuple(round(passes(LAYERS * LAYER_WEIGHTS + HEAD_WEIGHTS, n), 6) for n in tokens)),
        draft=Curve(requests, tuple(round(draft(n), 6) for n in requests)),
        kv_seconds_per_token=round(LAYERS * KV_BYTES_PER_LAYER / bandwidth, 12),
        draft_kv_seconds_per_token=round(DRAFT_LAYERS * KV_BYTES_PER_LAYER / bandwidth, 12),
        buckets=BUCKETS,
    )


def main() -> None:
    for gpu, (bandwidth, arithmetic) in GPUS.items():
        cost = roofline(bandwidth * 1e12 * BANDWIDTH_REACHED, arithmetic * 1e12 * ARITHMETIC_REACHED)
        origin = f"Modelled, not measured: a roofline for Qwen3-8B's shape in 16 bits on one {gpu.upper()}"
        path = Path(__file__).parent.parent / "sps_profiles" / f"qwen3-8b_roofline_{gpu}.json"
        save_profile(path, Profile.of(cost, origin=origin, modelled=True))


if __name__ == "__main__":
    main()
