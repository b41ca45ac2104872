"""The check at start, in each of SGLang's schedulers. Its batches go through `run_batch`, as those of serving do.

They never enter the queue, the prefix cache or the processing of results. So no client and no metric hears of them.
"""

from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from sglang.srt.environ import envs
from sglang.srt.managers.req import Req
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.mem_cache.common import release_kv_cache
from sglang.srt.runtime_context import get_parallel
from sglang.srt.sampling.sampling_params import SamplingParams

from dspark_plugin.runtime import Hook, starting, swapped
from dspark_plugin.runtime.device import together
from dspark_plugin.runtime.monitoring import StartCheck
from dspark_plugin.runtime.planning import Planner
from dspark_plugin.runtime.starting import Logits, MadeUpRequest, Round, StepKind
from dspark_plugin.scheduler import Abilities, Options
from sglang_ext._paths import SCHEDULER
from sglang_ext.scheduler._scheduling import SchedulerSide
from sglang_ext.worker import WorkerSide, drop_seeds

RELIES_ON = (
    Hook("sglang.srt.managers.req:Req.__init__", "rid origin_input_text origin_input_ids sampling_params"),
    Hook("sglang.srt.managers.req:Req", "init_next_round_input lock last_node extend_end logprob_start_len"),
    Hook("sglang.srt.sampling.sampling_params:SamplingParams.normalize", "tokenizer"),
    Hook(
        "sglang.srt.managers.schedule_batch:ScheduleBatch.init_new",
        "reqs req_to_token_pool token_to_kv_pool_allocator tree_cache model_config spec_algorithm",
    ),
    Hook("sglang.srt.managers.schedule_batch:ScheduleBatch", "prepare_for_extend prepare_for_decode forward_iter"),
    Hook("sglang.srt.mem_cache.common:release_kv_cache", "req tree_cache checkpoint"),
    Hook(
        SCHEDULER,
        "schedule_stream device_module page_size chunked_prefill_size max_prefill_tokens max_req_len forward_ct "
        "tree_cache token_to_kv_pool_allocator sampling_params_pool dp_attn_adapter batch_result_processor",
    ),
)

Result = TypeVar("Result")


def check_steps(scheduler: Any, side: WorkerSide, abilities: Abilities, options: Options) -> StartCheck:
    """Every rank must call this."""
    if get_parallel().pp_size > 1:
        return StartCheck(not_run="only the last pipeline stage has a drafter")
    if envs.SGLANG_SIMULATE_ACC_LEN.get() > 0:
        return StartCheck(not_run="acceptance is simulated")
    with torch.no_grad(), scheduler.device_module.StreamContext(scheduler.schedule_stream), side.unobserved():
        return starting.check_steps(_Stage(scheduler, side), abilities, options)


class _Stage:
    def __init__(self, scheduler: Any, side: WorkerSide) -> None:
        self._scheduler, self._side, model = scheduler, side, scheduler.model_config
        self.device, self.dtype, self.graphs = torch.device(scheduler.device), model.dtype, side.widths.graphs
        self.layers, self.vocab_size = model.num_hidden_layers, model.vocab_size
        self._cpu_group = get_parallel().tp_group.cpu_group  # it spans data-parallel ranks that step together

    def together(self, work: Callable[[], Result]) -> Result:
        return together(work, self._cpu_group)

    def room(self, *, prompt_tokens: int, all_tokens: int, wide: bool) -> int:
        scheduler, side = self._scheduler, self._side
        # SGLang allocates two windows ahead of a request, in whole pages.
        held = all_tokens + 2 * (max(side.copy_size, side.worker.gamma, *side.widths.trees) + 1 + scheduler.page_size)
        prefilled = min(scheduler.chunked_prefill_size or scheduler.max_prefill_tokens, scheduler.max_prefill_tokens)
        limits = [
            scheduler.get_max_running_requests(),
            scheduler.token_to_kv_pool_allocator.available_size() // held,
            max(prefilled // prompt_tokens, 1),
            *([side.widths[side.copy_size + 1].max_requests] if wide else []),
        ]
        room = torch.tensor(int(min(limits)) * (all_tokens < scheduler.max_req_len), device="cpu")
        torch.distributed.all_reduce(room, torch.distributed.ReduceOp.MIN, self._cpu_group)
        return int(room)

    @contextmanager
    def prefill(self, requests: Sequence[MadeUpRequest], planner: Planner, all_tokens: int) -> Iterator["_Batch"]:
        """Every rank has a planner of its own here. They take the same drills, and so make the same plans."""
        scheduler, side = self._scheduler, self._side
        scheduler.dspark = SchedulerSide(worker_side=side, planner=planner)
        with ExitStack() as stack:
            stack.callback(vars(scheduler).pop, "dspark")
            made = [stack.enter_context(_request(scheduler, *each, all_tokens)) for each in enumerate(requests)]
            stack.callback(self._forget)
            yield _Batch(scheduler, side, made)

    def _forget(self) -> None:
        side = self._side
        if side.backlog is not None:
            side.backlog.begin(())
        self._scheduler.device_module.synchronize()
        side.device.clock.finished()  # the controller must not learn from the times of these steps
        side.step, side.sample, side.has_waited = None, None, True

    def turn_off(self, kind: StepKind) -> list[str]:
        side = self._side
        if kind.name == starting.SEEDED:
            drop_seeds()
        if kind.name == starting.PLAIN:
            side.backlog = None
        if kind.name == starting.TREES:
            side.trees = None
            return []
        side.widths.drop(side.copy_size + 1 if kind.name == starting.COPIES else kind.tokens)
        self.graphs = side.widths.graphs
        return []


@contextmanager
def _request(scheduler: Any, number: int, request: MadeUpRequest, all_tokens: int) -> Iterator[Req]:
    params = SamplingParams(
        temperature=request.temperature, sampling_seed=request.seed, max_new_tokens=all_tokens, **request.filters
    )
    params.normalize(None)
    made, cache = Req(f"dspark-check-{number}", "", array("q", request.prompt), params), scheduler.tree_cache
    made.logprob_start_len = -1  # it wants no logprobs of its prompt
    made.init_next_round_input(cache)
    made.lock, made.extend_end = cache.lock(made.last_node), len(request.prompt)
    try:
        yield made
    finally:
        if made.kv.holds_kv or made.kv.holds_mamba:
            release_kv_cache(made, cache, checkpoint=False)
        else:
            cache.unlock(made.lock)


class _Batch:
    def __init__(self, scheduler: Any, side: WorkerSide, requests: list[Req]) -> None:
        self._scheduler, self._side = scheduler, side
        self._batch = ScheduleBatch.init_new(
            requests,
            scheduler.req_to_token_pool,
            scheduler.token_to_kv_pool_allocator,
            scheduler.tree_cache,
            scheduler.model_config,
            scheduler.spec_algorithm,
        )
        self._batch.prepare_for_extend()
        scheduler.sampling_params_pool.admit(requests)
        self.first_tokens = [tokens[0] for tokens in self._run()[1]]

    def step(self, drafts: list[list[int]] | None) -> list[Round]:
        verified = dict[str, Any]()
        self._batch.prepare_for_decode()
        with self._side.recording(
            drafts, lambda inputs, logits: verified.update(inputs=inputs.tolist(), logits=Logits.of(logits))
        ):
            result, outputs = self._run()
        width, rounds = result.speculative_num_draft_tokens, []
        lengths = [width] * len(outputs) if result.cap_lens is None else result.cap_lens.tolist()
        if self._side.step and self._side.step.planned.plan.tree:  # only each accepted path was recorded
            lengths = list(map(len, outputs))
        for row, (request, length, tokens) in enumerate(zip(self._batch.reqs, lengths, outputs, strict=False)):
            request.kv.commit_decode(len(tokens))
            logits = verified["logits"][row * width : row * width + length]
            rounds.append(Round(inputs=verified["inputs"][row][:length], logits=logits, outputs=tokens))
        return rounds

    def _run(self) -> tuple[Any, list[list[int]]]:
        """The step's result, and each request's new tokens."""
        scheduler, batch = self._scheduler, self._batch
        with swapped(scheduler, "_on_step_launch", lambda batch: None):  # its counters are those of serving
            batch.forward_iter = scheduler.forward_ct
            result = scheduler.run_batch(scheduler.dp_attn_adapter.maybe_prepare_mlp_sync_batch(batch))
        scheduler.device_module.synchronize()
        outputs = scheduler.batch_result_processor.resolve_output_ids(result, batch)
        if self._side.device.guard.take_failure():
            raise RuntimeError("the plugin's work on the device failed")
        for request, tokens in zip(batch.reqs, outputs, strict=True):
            request.output_ids.extend(tokens)
        return result, outputs
