"""Made-up requests in a worker, before it serves. Both the check at start and the timing of steps run on them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch.distributed import ReduceOp
from vllm import SamplingParams
from vllm.distributed.parallel_state import get_world_group
from vllm.distributed.utils import all_reduce_int
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.worker.gpu import warmup

from dspark_plugin.runtime import Hook, device
from vllm_ext._names import GPU, RUNNER, SCHEDULED, SPECULATOR

Result = TypeVar("Result")

RELIES_ON = (
    Hook("vllm.v1.request:Request.__init__", "request_id prompt_token_ids sampling_params pooling_params"),
    Hook(f"{SCHEDULED}:NewRequestData.from_request", "request block_ids prefill_token_ids"),
    Hook(f"{SCHEDULED}:NewRequestData", "req_id sampling_params"),
    Hook(f"{SCHEDULED}:SchedulerOutput", "make_empty scheduled_cached_reqs finished_req_ids new_block_ids_to_zero"),
    Hook(f"{SCHEDULED}:CachedRequestData", "req_ids new_block_ids num_computed_tokens num_output_tokens"),
    Hook(RUNNER, "kv_block_zeroer kv_connector eplb max_num_tokens max_model_len use_pp"),
    Hook("vllm.v1.kv_cache_interface:KVCacheConfig", "kv_cache_groups num_blocks"),
    Hook(f"{GPU}.warmup:_warmup_block_counter", "model_runner"),
    Hook(f"{GPU}.warmup:_cap_num_warmup_reqs", "model_runner num_reqs num_tokens_per_req"),
    Hook(f"{GPU}.kv_connector:KVConnector.set_disabled", "disabled"),
    Hook(f"{GPU}.eplb_utils:EPLBController.suppress"),
    Hook(f"{SPECULATOR}.reset_state"),
    Hook("vllm.v1.outputs:AsyncModelRunnerOutput.get_output"),
    Hook("vllm.distributed.parallel_state:GroupCoordinator", "cpu_group"),
)


class Rehearsal:
    """One batch, in the place of vLLM's scheduler. Each request has its blocks of the KV cache from the start."""

    def __init__(self, worker: Any, prompts: Sequence[list[int]], sampling: Sequence[SamplingParams]) -> None:
        self.worker = worker
        self.requests = {
            (name := f"_dspark_rehearsal_{number}_"): Request(name, prompt, params, None)
            for number, (prompt, params) in enumerate(zip(prompts, sampling, strict=True))
        }

    def first_step(self, *, all_tokens: int, next_slots: int, cached_tokens: int = 0) -> SchedulerOutput:
        """Requests enter as if so many `cached_tokens` had been found in the prefix cache."""
        runner, step = self.worker.model_runner, SchedulerOutput.make_empty()
        free_blocks = iter(range(1, runner.kv_cache_config.num_blocks))
        blocks_per_group = _blocks_per_group(runner, all_tokens)
        for name, request in self.requests.items():
            request.num_computed_tokens = cached_tokens
            blocks = tuple([next(free_blocks) for _ in range(count)] for count in blocks_per_group)
            step.scheduled_new_reqs.append(NewRequestData.from_request(request, blocks, request.prompt_token_ids))
            step.num_scheduled_tokens[name] = request.num_tokens - cached_tokens
        step.total_num_scheduled_tokens = sum(step.num_scheduled_tokens.values())
        step.num_spec_tokens_to_schedule = next_slots
        if runner.kv_block_zeroer is not None:  # a hybrid model's old recurrent state may read as NaN to attention
            step.new_block_ids_to_zero = list(range(1, 1 + len(self.requests) * sum(blocks_per_group)))
        return step

    def decode_step(self, *, slots: int, next_slots: int) -> SchedulerOutput:
        """Each request offers so many `slots` of drafts, and the step ends by filling the `next_slots`."""
        step, count = SchedulerOutput.make_empty(), len(self.requests)
        step.num_scheduled_tokens = dict.fromkeys(self.requests, slots + 1)
        step.total_num_scheduled_tokens = count * (slots + 1)
        step.num_spec_tokens_to_schedule = next_slots
        step.scheduled_spec_decode_tokens = {name: [-1] * slots for name in self.requests if slots}
        cached = step.scheduled_cached_reqs
        cached.req_ids, cached.new_block_ids, cached.num_output_tokens = [*self.requests], [None] * count, [1] * count
        cached.num_computed_tokens = [request.num_computed_tokens for request in self.requests.values()]
        return step

    def launch(self, step: SchedulerOutput) -> Any:
        self.worker.execute_model(step)
        return self.worker.sample_tokens(None)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Nothing outside the worker hears of these requests, and afterwards nothing inside it remembers them."""
        runner = self.worker.model_runner
        runner.kv_connector.set_disabled(True)
        try:
            with runner.eplb.suppress():
                yield
        finally:
            last = SchedulerOutput.make_empty()
            last.finished_req_ids = set(self.requests)
            self.worker.execute_model(last)
            torch.accelerator.synchronize()
            runner.kv_connector.set_disabled(False)
            if runner.speculator is not None:
                runner.speculator.reset_state()


def output_of(launched: Any) -> Any:
    """Waits for the step. An earlier pipeline stage has no tokens to wait for, and no output."""
    if isinstance(launched, AsyncModelRunnerOutput):
        return launched.get_output()
    torch.accelerator.synchronize()
    return None


def most_requests(runner: Any, *, all_tokens: int, step_tokens: int, verified_tokens: int) -> int:
    """On all ranks. A request has `all_tokens` in the end, and in one step `step_tokens`, or so many with logits."""
    in_cache = (runner.kv_cache_config.num_blocks - 1) // sum(_blocks_per_group(runner, all_tokens))
    in_step = warmup._cap_num_warmup_reqs(runner, runner.max_num_reqs, step_tokens)
    if (manager := runner.adaptive_verification) is not None:
        in_step = min(in_step, manager.max_logits // verified_tokens)
    return agreed(min(in_cache, in_step) * (all_tokens <= runner.max_model_len), ReduceOp.MIN)


def agreed(value: int, op: ReduceOp.RedOpType) -> int:
    return all_reduce_int(get_world_group().cpu_group, value, op)


def together(work: Callable[[], Result]) -> Result:
    """Every rank must call this. It returns on all of them, or raises `RankFailure` on all."""
    return device.together(work, get_world_group().cpu_group)


def _blocks_per_group(runner: Any, tokens: int) -> list[int]:
    count = warmup._warmup_block_counter(runner)
    return [count(tokens, group) for group in runner.kv_cache_config.kv_cache_groups]
