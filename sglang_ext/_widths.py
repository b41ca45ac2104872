"""Steps with another window than a block's: narrower, down to the plain step's one token, or as wide as a copy.

An attention back end and its graphs are built for one width. So each width gets its own, as in SGLang's adaptive EAGLE,
and a step swaps them in.
"""

import functools
import gc
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import msgspec
import torch
from sglang.srt.environ import envs
from sglang.srt.model_executor.model_runner_components import cuda_graph_setup
from sglang.srt.model_executor.runner import decode_cuda_graph_runner
from sglang.srt.runtime_context import get_schedule, get_spec
from sglang.srt.speculative.dspark_components.dspark_planner import ragged_capture_num_tokens

from dspark_plugin.runtime import swapped
from dspark_plugin.runtime.device import RankFailure, together
from dspark_plugin.runtime.serving import COPY_GRAPH_TOKENS, thinned
from dspark_plugin.scheduler.cost import Graphs
from sglang_ext._launch import launch_of
from sglang_ext._modes import uses_graphs

logger = logging.getLogger(__name__)

_WIDE_GRAPHS = 8


@dataclass(frozen=True, kw_only=True)
class Width:
    tokens: int
    """For each request, anchor included."""
    attention: Any
    ragged: bool
    """It takes requests of any lengths up to that."""
    max_requests: float
    offsets: torch.Tensor
    planning: dict[str, Any]
    """The planner's own attributes for this window."""
    graphs: Any
    lora: dict[str, Any]
    """The buffers of the LoRA back end that those graphs read."""

    @property
    def request_sizes(self) -> tuple[int, ...]:
        return tuple(getattr(self.graphs, "capture_bs", ()))

    def filled(self, requests: int, budget: int) -> int:
        """The budget that takes the same graph as this one, and leaves it no padding."""
        sizes = self.graphs.capture_num_tokens if self.ragged and uses_graphs() else ()
        tokens = next((size for size in sizes if size >= requests + budget), requests + budget)
        return min(tokens, requests * self.tokens) - requests

    @contextmanager
    def in_place(self, worker: Any) -> Iterator[None]:
        runner, executor = worker.model_runner, worker._verify_executor
        swaps = [
            (runner, "attn_backend", self.attention),
            (runner, "decode_cuda_graph_runner", self.graphs),
            (worker, "verify_num_draft_tokens", self.tokens),
            (worker, "_block_pos_offsets", self.offsets),
            (executor, "verify_num_draft_tokens", self.tokens),
            (executor, "gamma", self.tokens - 1),
            *((runner.lora_manager.lora_backend, *each) for each in self.lora.items()),
        ]
        if self.ragged:
            swaps += [
                *((worker._verify_planner, *each) for each in self.planning.items()),
                (worker._kv_injector, "verify_num_draft_tokens", self.tokens),
                (worker._kv_injector, "_block_pos_offsets", self.offsets),
                (executor, "verify_epilogue", None),
            ]
        with ExitStack() as stack:
            for swap in swaps:
                stack.enter_context(swapped(*swap))
            yield


def captured(worker: Any, widths: dict[int, Width]) -> Graphs:
    target, drafter = worker.model_runner, worker.draft_model_runner
    whole = tuple(getattr(target.decode_cuda_graph_runner, "capture_bs", ()))
    sizes = {
        tokens: own.request_sizes for tokens, own in sorted(widths.items()) if own.request_sizes and not own.ragged
    }
    if buckets := tuple(ragged_capture_num_tokens(model_runner=target) or ()):
        wide = (size for own in widths.values() if own.ragged for size in own.graphs.capture_num_tokens)
        buckets += tuple(size for size in wide if size > buckets[-1])
    return Graphs(
        buckets=buckets,
        bucket_requests=whole[-1] if buckets else None,
        widths=sizes if buckets or not whole else sizes | {worker.gamma + 1: whole},
        draft_requests=max(getattr(drafter.decode_cuda_graph_runner, "capture_bs", ()), default=None),
    )


def wide_requests(block_size: int, tokens: int) -> int:
    """The most in a step this wide. Its logits then take no more room than those of the largest batch of blocks."""
    running = get_schedule().max_running_requests
    return max(min(running, max(running * (block_size + 1), COPY_GRAPH_TOKENS) // tokens), 1)


def request_sizes(tokens: int, stock: Sequence[int], block_size: int) -> list[int]:
    """A plain step must keep up with plain decoding, so it has all of SGLang's sizes. Others have half, or a few."""
    if tokens > block_size + 1:
        most = min(wide_requests(block_size, tokens), stock[-1])
        return sorted({1, *thinned([*(size for size in stock if size < most), most], _WIDE_GRAPHS)})
    return list(stock) if tokens == 1 else thinned(list(stock), -(-len(stock) // 2))


def build_widths(worker: Any, wanted: Sequence[int]) -> dict[int, Width]:
    """Every rank must call this. A width that fails on any of them is left out on all."""
    built, group = {}, worker._tp_sync._tp_group
    for tokens in wanted:
        try:
            built[tokens] = together(functools.partial(_build, worker, tokens), group.cpu_group)
        except RankFailure:
            logger.warning("dspark-plugin goes without steps of %d tokens a request.", tokens, exc_info=True)
        if tokens not in built:
            gc.collect()  # out here, the error no longer holds the memory of the frames that it passed through
    return built


def close_capture_last(original: Callable[[Any], None], scheduler: Any) -> None:
    """SGLang would register the user's forward hooks before the widths are captured, and so trace them into those."""
    finalize = cuda_graph_setup.finalize_cuda_graph_capture
    targets: list[Any] = []

    def put_off(runner: Any) -> None:
        if runner.is_draft_worker:
            finalize(runner)
        else:
            targets.append(runner)

    if not launch_of(scheduler.server_args):
        return original(scheduler)
    with swapped(cuda_graph_setup, "finalize_cuda_graph_capture", put_off):
        original(scheduler)
    for runner in targets:
        finalize(runner)
    return None


def _build(worker: Any, tokens: int) -> Width:
    runner, epilogue = worker.model_runner, worker._verify_epilogue
    wide, planner = tokens > worker.gamma + 1, worker._verify_planner
    ragged = wide and planner.is_compact_mode
    stock_sizes = decode_cuda_graph_runner.get_batch_sizes_to_capture

    def sizes(*given: Any, **more: Any) -> tuple[list[int], list[int]]:
        captured, compiled = stock_sizes(*given, **more)
        return request_sizes(tokens, captured, worker.gamma), compiled

    tail_hooks = [hook for hook in runner.capture_tail_hooks if epilogue is None or hook != epilogue.capture_hook]
    with (
        get_spec().override(speculative_num_draft_tokens=tokens),
        envs.SGLANG_RAGGED_VERIFY_MODE.override("compact" if ragged else "static"),
        swapped(runner, "capture_tail_hooks", tail_hooks),
        swapped(decode_cuda_graph_runner, "get_batch_sizes_to_capture", sizes),
        _own_lora_buffers(runner.lora_manager) as lora,
    ):
        attention = runner._get_attention_backend()  # no two widths run at once, so they share a workspace
        for name in ("prefill_attention_backend_str", "decode_attention_backend_str"):
            setattr(attention, name, getattr(runner.attn_backend, name))
        runner.runner_ids.bind_and_verify_backends([attention])
        with swapped(runner, "attn_backend", attention), torch.no_grad():
            graphs = runner.decode_cuda_graph_runner
            if uses_graphs():
                graphs = cuda_graph_setup.capture_decode_graph(model_runner=runner).runner
    return Width(
        tokens=tokens,
        attention=attention,
        graphs=graphs,
        lora=lora,
        ragged=ragged,
        max_requests=min(wide_requests(worker.gamma, tokens), graphs.max_bs if uses_graphs() else math.inf)
        if wide
        else math.inf,
        offsets=torch.arange(tokens).to(worker._block_pos_offsets),
        planning={
            "gamma": tokens - 1,
            "verify_num_draft_tokens": tokens,
            "_schedule_cfg": msgspec.structs.replace(planner._schedule_cfg, gamma=max(tokens - 1, 1), survival_eps=0.0),
            "_uniform_layout_cache": {},
        },
    )


@contextmanager
def _own_lora_buffers(manager: Any) -> Iterator[dict[str, Any]]:
    """A capture replaces the buffers that earlier graphs read. Afterwards those are back, and the new ones here."""
    own: dict[str, Any] = {}
    if manager is None:
        yield own
        return
    state = vars(manager.lora_backend)
    before = dict(state)
    try:
        # The rest of the manager's method would shrink buffers that all widths share.
        with swapped(
            manager, "init_decode_cuda_graph_batch_info", manager.lora_backend.init_decode_cuda_graph_batch_info
        ):
            yield own
    finally:
        own |= {name: value for name, value in state.items() if value is not before.get(name)}
        state.update(before)


def recapture(original: Callable[[Any], None], runner: Any) -> None:
    """New weights may lie elsewhere, so no graph from before may run again."""
    worker = vars(runner).get("dspark_worker")
    wanted = list(widths := worker.dspark_widths if worker else {})
    widths.clear()
    original(runner)
    widths |= build_widths(worker, wanted) if wanted else {}
