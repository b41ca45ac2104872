"""Each stock engine's own budget code, set up as it would be for a simulated scene.

A planner is called with the confidences of two steps ago, as in the engines, and returns a budget.
"""

import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dspark_plugin.commands.plan import Scene
from dspark_plugin.scheduler.cost import additive_table

Planner = Callable[[NDArray[np.float32]], int]
_VLLM_PROFILE_CONTEXT, _VLLM_MAX_REQUESTS, _VLLM_MAX_TOKENS = 8192, 1024, 8192


def default_and_tuned(engine: str, scene: Scene) -> tuple[Planner, list[Planner]]:
    """With adaptive verification on and nothing else set; and with each setting that an operator could try."""
    os.environ["DSPARK_CPU"] = "1"
    if engine == "vllm":
        contexts = {16, 128, scene.context // 8, scene.context // 3, scene.context}
        return _vllm(scene, _VLLM_PROFILE_CONTEXT), [_vllm(scene, context) for context in contexts]
    from sglang.srt.plugins import load_plugins

    load_plugins()
    from sglang.srt.speculative.dspark_components import dspark_sps

    block_size = scene.workload.block_size
    table = additive_table(scene.cost, context_per_request=scene.context, max_requests=512, block_size=block_size)
    flat = dspark_sps.build_uninitialized_sps_table(max_batch_tokens=512 * (block_size + 1))
    return _sglang(scene, flat), [_sglang(scene, dspark_sps.SpsAdditiveCostTable(**table))]


def _vllm(scene: Scene, context: int) -> Planner:
    from vllm.platforms import current_platform

    current_platform.pre_register_and_update()
    from vllm.v1.worker.gpu.spec_decode import adaptive_verification as stock

    # What its profile would measure: dummy batches with a request for each token.
    cost, requests, block_size = scene.cost, scene.concurrency, scene.workload.block_size
    captured = cost.buckets or (1, 2, 4, *range(8, 513, 8))
    sizes = np.array([*captured, 768, 1024, 2048, 4096, _VLLM_MAX_TOKENS])
    dummies = np.minimum(sizes, _VLLM_MAX_REQUESTS)
    verify = cost.seconds(requests=dummies, tokens=sizes, context_tokens=dummies * context, drafts=False)
    draft = cost.seconds(requests=dummies, tokens=sizes, context_tokens=dummies * context) - verify
    curves = (
        sorted(dict(zip(at, 1e3 * seconds, strict=True)).items()) for at, seconds in ((dummies, draft), (sizes, verify))
    )
    most = max(_VLLM_MAX_REQUESTS, requests), max(_VLLM_MAX_TOKENS, requests * (block_size + 1))
    manager: Any = SimpleNamespace(
        cost_tables=stock.build_cost_tables_from_curves(*curves, *most, captured[-1]),
        req_states=SimpleNamespace(
            num_computed_tokens_np=np.ones(requests),
            prefill_len=SimpleNamespace(np=np.ones(requests)),
        ),
        _stale_confidences=[SimpleNamespace()],
        _stale_idx=0,
        _max_total_logits=most[1],
        num_speculative_steps=block_size,
        num_bonus_tokens=1,
    )
    stock.get_tp_group = lambda: SimpleNamespace(broadcast_object=lambda value, src: value)  # one rank
    drafts, slots = np.full(requests, block_size), np.arange(requests)

    def plan(confidences: NDArray[np.float32]) -> int:
        manager._stale_confidences[0].np = confidences
        return stock.AdaptiveVerificationManager.get_num_tokens(manager, drafts + 1, drafts, slots) - requests

    return plan


def _sglang(scene: Scene, table: Any) -> Planner:
    import torch
    from sglang.srt.speculative.dspark_components import dspark_planner as stock

    config = stock.DSparkScheduleConfig(gamma=scene.workload.block_size)
    planner = stock.HostConfidenceBudgetPlanner(sps_table=table, cfg=config, model_runner=None, relay_lag_steps=2)
    same, rows = torch.ones(scene.concurrency, dtype=torch.int64), torch.arange(scene.concurrency)
    return lambda confidences: planner.compute_budget(
        confidence=torch.from_numpy(confidences), generation=same, current_generation=same, req_pool_indices_cpu=rows
    )
