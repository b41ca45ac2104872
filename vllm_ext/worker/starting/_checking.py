"""The check at start, in each of vLLM's workers. Its steps are planned by the code that plans those of serving."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from vllm import SamplingParams, envs
from vllm.config import CUDAGraphMode
from vllm.distributed.parallel_state import get_pp_group
from vllm.v1.core.sched.output import SchedulerOutput

from dspark_plugin.runtime import Hook, starting, swapped
from dspark_plugin.runtime.monitoring import StartCheck
from dspark_plugin.runtime.planning import Planner
from dspark_plugin.runtime.starting import Logits, MadeUpRequest, Round, StepKind
from dspark_plugin.scheduler import Abilities
from vllm_ext._names import BATCH, GPU, RUNNER
from vllm_ext.launch import EXACT_REJECTION
from vllm_ext.scheduler import WIDE_STEP_DIVISOR, SchedulerSide
from vllm_ext.worker._graphs import managers_of_the_batch
from vllm_ext.worker.starting._ready import Readiness
from vllm_ext.worker.starting._rehearsal import Rehearsal, most_requests, output_of, together

_GRAPHS = f"{GPU}.cudagraph_utils:CudaGraphManager"
RELIES_ON = (
    Hook("vllm.v1.request:Request.append_output_token_ids", "token_ids"),
    Hook("vllm.config.model:ModelConfig.get_total_num_hidden_layers"),
    Hook("vllm.distributed.parallel_state:GroupCoordinator", "is_last_rank world_size broadcast_object"),
    Hook(RUNNER, "model"),
    Hook(f"{GPU}.states:RequestState", "draft_tokens"),
    Hook(BATCH, "input_ids logits_indices"),
    Hook(f"{_GRAPHS}.dispatch", "num_reqs num_tokens uniform_token_count num_active_loras"),
    Hook(_GRAPHS, "_graphs_captured"),
)


def check_steps(worker: Any, abilities: Abilities, readiness: Readiness) -> StartCheck:
    spec = worker.vllm_config.speculative_config
    if envs.VLLM_ELASTIC_EP_SCALE_UP_LAUNCH:
        return StartCheck(not_run="the other ranks are already serving")
    if (rule := spec.rejection_sample_method) not in EXACT_REJECTION:
        return StartCheck(not_run=f"rejection_sample_method {rule!r} does not keep to the target's tokens")
    return starting.check_steps(_Stage(worker, readiness), abilities, spec.dspark_launch.settings.options)


class _Stage:
    together = staticmethod(together)

    def __init__(self, worker: Any, readiness: Readiness) -> None:
        self._worker, self._runner, self._max_logits = worker, worker.model_runner, readiness.max_logits
        self._launch, model = worker.vllm_config.speculative_config.dspark_launch, worker.vllm_config.model_config
        self.device, self.dtype, self.graphs = self._runner.device, model.dtype, readiness.graphs
        self._has_short_passes = any(each.slots < self._launch.block_size for each in readiness.abilities.light_passes)
        self.layers, self.vocab_size = model.get_total_num_hidden_layers(), self._runner.vocab_size

    def room(self, *, prompt_tokens: int, all_tokens: int, wide: bool) -> int:
        width = 1 + (self._launch.copy_size if wide else self._launch.block_size)
        room = most_requests(self._runner, all_tokens=all_tokens, step_tokens=prompt_tokens, verified_tokens=width)
        # A larger batch is offered shorter copies.
        return min(room, max(self._runner.max_num_tokens // (WIDE_STEP_DIVISOR * width), 1)) if wide else room

    @contextmanager
    def prefill(self, requests: Sequence[MadeUpRequest], planner: Planner, all_tokens: int) -> Iterator["_Batch"]:
        sampling = [_sampling(request, all_tokens) for request in requests]
        rehearsal = Rehearsal(self._worker, [request.prompt for request in requests], sampling)
        scheduler = SchedulerSide(planner, max_logits=self._max_logits, max_tokens=self._runner.max_num_tokens)
        with rehearsal.running():
            try:
                yield _Batch(rehearsal, scheduler, all_tokens)
            finally:
                if side := getattr(self._runner, "dspark", None):
                    side.report(False)  # it takes the times of these steps, from which the controller must not learn

    def turn_off(self, kind: StepKind) -> list[str]:
        runner, side = self._runner, getattr(self._runner, "dspark", None)
        if kind.name == starting.SEEDED:
            if runner.rejection_sampler is not None:
                runner.rejection_sampler.dspark = None
                if noise := runner.speculator.shared_noise:  # rejection sampling needs drafts with noise of their own
                    noise.is_allowed = False
            # A sampled request's copy is verified that way too, and so are the slots that a short pass leaves.
            return [starting.COPIES] * bool(self._launch.copy_size) + [starting.SHORT] * self._has_short_passes
        if kind.name == starting.PLAIN and side:
            side.backlog = None
        # Such a step can still come about, as when a request wants no drafts. It then runs outside the graphs.
        if kind.name == starting.TRIMMED or kind.tokens <= self._launch.block_size:
            width = None if kind.name == starting.TRIMMED else kind.tokens
            for manager in managers_of_the_batch(runner):
                manager.dispatch = functools.partial(_dispatch_all_but, manager, manager.dispatch, width)
        return []


class _Batch:
    def __init__(self, rehearsal: Rehearsal, scheduler: SchedulerSide, all_tokens: int) -> None:
        self._rehearsal, self._runner, self._scheduler = rehearsal, rehearsal.worker.model_runner, scheduler
        self._all_slots = self._offered_slots = self._runner.num_speculative_steps
        prefill = rehearsal.first_step(all_tokens=all_tokens, next_slots=self._all_slots)
        self.first_tokens = [taken.outputs[0] for taken in self._take(prefill)]

    def step(self, drafts: list[list[int]] | None) -> list[Round]:
        if drafts is not None:
            states = self._runner.req_states
            rows = [states.req_id_to_index[name] for name in self._rehearsal.requests]
            with torch.inference_mode():
                states.draft_tokens[rows, : len(drafts[0])] = states.draft_tokens.new_tensor(drafts)
        return self._take(self._rehearsal.decode_step(slots=self._offered_slots, next_slots=self._all_slots))

    def _take(self, step: SchedulerOutput) -> list[Round]:
        requests, stages = self._rehearsal.requests, get_pp_group()
        verified: dict[str, Any] = {}
        self._scheduler.plan(step, requests)
        self._offered_slots = step.num_spec_tokens_to_schedule
        with swapped(self._runner, "sample", functools.partial(self._noting_logits, self._runner.sample, verified)):
            output = output_of(self._rehearsal.launch(step))
        if output is not None and output.dspark.failed:
            raise RuntimeError("the plugin's work on the device failed")
        rounds = None
        if stages.is_last_rank:
            outputs = dict(zip(output.req_ids, output.sampled_token_ids, strict=True))
            rounds = [Round(**verified[name], outputs=outputs[name]) for name in requests]
        if stages.world_size > 1:
            rounds = stages.broadcast_object(rounds, src=stages.world_size - 1)
            for _ in range(stages.world_size):  # an earlier stage takes in a step's tokens so many steps later
                self._rehearsal.worker.execute_model(SchedulerOutput.make_empty())
        assert rounds is not None
        for request, taken in zip(requests.values(), rounds, strict=True):
            request.append_output_token_ids(taken.outputs)
            request.num_computed_tokens = request.num_tokens - 1
        return rounds

    def _noting_logits(
        self, sample: Callable[..., Any], verified: dict[str, Any], hidden_states: Any, batch: Any, *rest: Any
    ) -> Any:
        """vLLM's own logits may be split among the ranks, so they are worked out once more."""
        logits = Logits.of(self._runner.model.compute_logits(hidden_states[batch.logits_indices]))
        inputs, bounds = batch.input_ids[batch.logits_indices].tolist(), batch.cu_num_logits.tolist()
        for name, rows in zip(batch.req_ids, itertools.starmap(slice, itertools.pairwise(bounds)), strict=False):
            verified[name] = {"inputs": inputs[rows], "logits": logits[rows]}
        return sample(hidden_states, batch, *rest)


def _sampling(request: MadeUpRequest, all_tokens: int) -> SamplingParams:
    most = all_tokens - len(request.prompt)
    return SamplingParams(temperature=request.temperature, seed=request.seed, max_tokens=most, **request.filters)


def _dispatch_all_but(
    manager: Any,
    dispatch: Callable[..., Any],
    width: int | None,
    num_reqs: int,
    num_tokens: int,
    uniform_token_count: int | None,
    *rest: Any,
    **more: Any,
) -> Any:
    """A batch whose requests each have `width` tokens gets no full graph. None stands for a ragged batch."""
    graph = dispatch(num_reqs, num_tokens, uniform_token_count, *rest, **more)
    if uniform_token_count != width or graph.cg_mode != CUDAGraphMode.FULL:
        return graph
    with swapped(manager, "_graphs_captured", False):
        return dispatch(num_reqs, num_tokens, uniform_token_count, *rest, **more)
