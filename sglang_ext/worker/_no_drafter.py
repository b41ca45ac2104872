"""Copies alone: SGLang's DSpark worker, with its verifier and no drafter.

It asks nothing of the target but its logits, so it serves any model.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.runtime_context import get_exec, get_parallel, get_schedule, get_server_args, get_spec
from sglang.srt.speculative.dspark_components import dspark_worker_v2 as stock
from sglang.srt.speculative.dspark_components.dspark_draft import DraftBlockResult, DraftProposal

from dspark_plugin.runtime import Hook, hook, overrides
from sglang_ext._paths import DSPARK, EPILOGUE, PLANNER, WORKER
from sglang_ext.launch import launch_of, uses_graphs

RELIES_ON = (
    *overrides(
        WORKER,
        _forward_prefill="batch on_publish pp_proxy_tensors",
        _draft_context="",
        alloc_memory_pool="",
        init_attention_backends="",
        init_cuda_graphs="",
        weight_update_runners="",
    ),
    Hook(
        f"{PLANNER}.__init__",
        "draft_model gamma model_runner device tp_rank verify_num_draft_tokens tp_sync online_confidence",
    ),
    Hook(f"{EPILOGUE}.__init__", "max_bs verify_num_draft_tokens device tp_sync"),
    Hook(f"{DSPARK}.dspark_worker_v2:make_next_draft_input", "bonus_tokens new_seq_lens"),
    Hook(WORKER, "_decode_idle_result _need_mamba_verify_commit _compact_attention_dp _draft_requires_dp_sync"),
)


def _copies_alone(server_args: Any) -> bool:
    launch = launch_of(server_args)
    return launch is not None and not launch.has_drafter


@hook("sglang.srt.speculative.spec_info:SpeculativeAlgorithm.create_worker", "server_args")
def choose_worker(original: Callable[..., Any], algorithm: Any, server_args: Any) -> Any:
    return CopyWorker if _copies_alone(server_args) else original(algorithm, server_args)


@hook("sglang.srt.speculative.spec_info:SpeculativeAlgorithm.has_draft_model")
def has_draft_model(original: Callable[..., bool], algorithm: Any) -> bool:
    return original(algorithm) and not (algorithm.is_dspark() and _copies_alone(get_server_args()))


@hook("sglang.srt.model_executor.model_runner_components.spec_aux_hidden_state:_resolve_dflash_aux_hidden_state")
def choose_taps(original: Callable[..., None], **given: Any) -> None:
    """With none, the target keeps no states for a drafter, and the KV cache no room."""
    return None if _copies_alone(given["server_args"]) else original(**given)


class _NoDrafts(stock.DraftBlockProposer):
    """Only made-up steps and failed plans ask for a draft pass. They get token 0, with no confidence."""

    def __init__(self, gamma: int) -> None:
        self.gamma, self._mask_token_id, self.query_token_num = gamma, 0, gamma

    def propose(self, **given: Any) -> Any:
        anchors, requests = given["draft_input"].bonus_tokens.view(-1, 1), given["bs"]
        block = DraftBlockResult(
            draft_tokens=anchors.new_zeros(requests, self.gamma, dtype=torch.int64),
            corrected_logits=None,
            greedy_mask=given["sampling_info"].top_ks[:requests] <= 1,
            temperatures=anchors.new_ones(requests, dtype=torch.float32),
            greedy_draft=True,
        )
        block_ids, confidence = anchors.long().repeat(1, self.gamma), block.draft_tokens.float()
        return DraftProposal(draft_block_ids=block_ids, draft_block=block, confidence=confidence)


class _NoUpkeep(stock.TargetVerifyExecutor):
    def commit_hidden(self, **given: Any) -> None:
        return


class CopyWorker(stock.DSparkWorkerV2):
    draft_model = draft_model_runner = _draft_worker = _kv_injector = _acceptance_estimator = None
    _simulated_num_correct_drafts = None
    _draft_is_moe = _draft_requires_dp_sync = _sharded_accept = _compact_attention_dp = False
    enable_dp_spec_prefill_coordination = False
    _hosts_draft, _simulate_acc_len = True, 0.0

    def __init__(self, server_args: Any, gpu_id: int, target_worker: Any, **_: Any) -> None:
        stock.BaseSpecWorker.__init__(self)
        self.server_args, self.gpu_id, self._target_worker = server_args, gpu_id, target_worker
        self.model_runner, self.device = target_worker.model_runner, target_worker.device
        self.page_size, window = get_schedule().page_size, get_spec().speculative_num_draft_tokens
        self.gamma, self.verify_num_draft_tokens, self.speculative_num_draft_tokens = window - 1, window, window
        self._tp_sync = stock.SpecTpSync(stock.get_dp_tp_group())
        self._block_pos_offsets = stock.build_block_pos_offsets(length=window, device=self.device)
        self._proposer = _NoDrafts(self.gamma)
        sizes = {"gamma": self.gamma, "verify_num_draft_tokens": window}
        place = {"device": self.device, "tp_rank": get_parallel().tp_rank}
        shared = {"model_runner": self.model_runner, "tp_sync": self._tp_sync}
        self._verify_planner = planner = stock.DSparkVerifyPlanner(
            draft_model=None, online_confidence=True, **sizes, **place, **shared
        )
        self._verify_epilogue = None
        if planner.is_compact_mode and uses_graphs() and stock.is_cuda():
            most = max(get_exec().graph.cuda_graph_config.decode.bs)
            self._verify_epilogue = stock.DsparkVerifyEpilogue(
                max_bs=most, verify_num_draft_tokens=window, device=self.device, tp_sync=self._tp_sync
            )
            self.model_runner.capture_tail_hooks.append(self._verify_epilogue.capture_hook)
        self._verify_executor = _NoUpkeep(
            target_worker=target_worker, verify_epilogue=self._verify_epilogue, **sizes, **shared
        )
        self._observers = stock.DsparkStepObservers(planner=planner, simulate_acc_len=0.0, **sizes, **place)

    @property
    def spec_v2_attn_backends(self) -> tuple[Any, ...]:
        return (self.model_runner.attn_backend,)

    def weight_update_runners(self) -> list[Any]:
        return []

    def alloc_memory_pool(self, *given: Any, **more: Any) -> None:
        return

    def init_cuda_graphs(self) -> None:
        return

    def init_attention_backends(self) -> None:
        is_recurrent = mambaish_config(self.model_runner.model_config) is not None
        can_commit = hasattr(self.model_runner.attn_backend, "update_mamba_state_after_mtp_verify")
        self._need_mamba_verify_commit = is_recurrent and can_commit

    def _draft_context(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _forward_prefill(self, batch: Any, on_publish: Any, pp_proxy_tensors: Any = None) -> Any:
        is_idle = batch.forward_mode.is_idle()
        if not is_idle or get_parallel().attn_dp_enabled:
            # SGLang's graphs for this algorithm's prefills return every token's state, so the batch must ask for that.
            result = self.target_worker.forward_batch_generation(
                batch, pp_proxy_tensors=pp_proxy_tensors, capture_hidden_mode=stock.CaptureHiddenMode.FULL
            )
        if is_idle:
            return self._decode_idle_result(on_publish=on_publish)
        self._tp_sync.sync(stock.SpecTpSyncSite.DSPARK_TARGET, result.next_token_ids)
        result.new_seq_lens = batch.seq_lens
        if on_publish is not None:
            on_publish(batch.seq_lens)
        result.logits_output.hidden_states = result.logits_output.hidden_states_token_indices = None
        result.next_draft_input = stock.make_next_draft_input(
            bonus_tokens=result.next_token_ids, new_seq_lens=batch.seq_lens
        )
        return result
