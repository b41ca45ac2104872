"""Steps with another window than a block's: narrower, down to the plain step's one token, or as wide as a copy.

An attention back end and its graphs are built for one width. So each width gets its own, as in SGLang's adaptive EAGLE,
and a step swaps them in.
"""

import functools
import gc
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import torch
from sglang.srt.environ import envs
from sglang.srt.model_executor.model_runner_components import cuda_graph_setup
from sglang.srt.model_executor.runner import decode_cuda_graph_runner
from sglang.srt.runtime_context import get_parallel, get_spec
from sglang.srt.speculative import dflash_utils
from sglang.srt.speculative.dspark_components.dspark_planner import ragged_capture_num_tokens

from dspark_plugin.runtime import Hook, hook, swapped
from dspark_plugin.runtime.device import RankFailure, together
from dspark_plugin.scheduler.cost import Graphs
from sglang_ext._paths import EXECUTION, EXECUTOR, INJECTOR, PLANNER, RUNNER, WORKER
from sglang_ext.launch import request_sizes, tree_request_sizes, uses_graphs, wide_requests

RELIES_ON = (
    Hook(f"{EXECUTION}.model_runner_components.cuda_graph_setup:finalize_cuda_graph_capture", "model_runner"),
    Hook(RUNNER, "_get_attention_backend attn_backend decode_cuda_graph_runner lora_manager runner_ids"),
    Hook(f"{EXECUTION}.model_runner_components.cuda_graph_setup:capture_decode_graph", "model_runner"),
    Hook(f"{EXECUTION}.runner.decode_cuda_graph_runner:get_batch_sizes_to_capture", "model_runner"),
    Hook(f"{EXECUTION}.runner.decode_cuda_graph_runner:DecodeCudaGraphRunner", "capture_bs capture_num_tokens max_bs"),
    Hook(
        "sglang.srt.layers.attention.base_attn_backend:AttentionBackend",
        "prefill_attention_backend_str decode_attention_backend_str",
    ),
    Hook("sglang.srt.mem_cache.kv.alloc.runner_ids:RunnerIds", "bind_and_verify_backends space"),
    Hook("sglang.srt.lora.lora_manager:LoRAManager", "lora_backend init_decode_cuda_graph_batch_info"),
    Hook("sglang.srt.lora.backend.base_backend:BaseLoRABackend", "init_decode_cuda_graph_batch_info"),
    Hook("sglang.srt.speculative.dflash_utils:resolve_dflash_verify_mask_policy", "attn_backend"),
    Hook(WORKER, "verify_num_draft_tokens _block_pos_offsets _verify_executor _kv_injector"),
    Hook(EXECUTOR, "verify_num_draft_tokens gamma kv_injector _tp_sync verify_epilogue"),
    Hook(PLANNER, "verify_num_draft_tokens _uniform_layout_cache"),
    Hook(INJECTOR, "verify_num_draft_tokens _block_pos_offsets"),
)

logger = logging.getLogger(__name__)

Swaps = tuple[tuple[Any, str, Any], ...]
"""Each is an object, the name of an attribute, and a value for it."""


@contextmanager
def all_swapped(swaps: Swaps) -> Iterator[None]:
    with ExitStack() as stack:
        for swap in swaps:
            stack.enter_context(swapped(*swap))
        yield


@dataclass(frozen=True, kw_only=True)
class Width:
    tokens: int
    """For each request, anchor included."""
    attention: Any
    ragged: bool
    """It takes requests of any lengths up to that."""
    max_requests: float
    graphs: Any
    swaps: Swaps
    """All that differs in such a step from SGLang's own."""

    @property
    def request_sizes(self) -> tuple[int, ...]:
        return tuple(getattr(self.graphs, "capture_bs", ()))

    @functools.cached_property
    def buckets(self) -> tuple[int, ...]:
        """The token counts of its graphs, if they are ragged."""
        return tuple(getattr(self.graphs, "capture_num_tokens", None) or ()) if self.ragged else ()

    @functools.cached_property
    def most_padding(self) -> int:
        return int(max(np.diff([0, *self.buckets]), default=0))

    def in_place(self) -> AbstractContextManager[None]:
        return all_swapped(self.swaps)


class Widths(dict[int, Width]):
    """By their tokens, a launch's widths beside SGLang's own. It is the target runner's `dspark` attribute."""

    def __init__(self, worker: Any, wanted: Sequence[int]) -> None:
        self._worker = worker
        self.trees: dict[int, Width] = {}
        """By their nodes, those whose attention takes a tree's mask."""
        self.build(wanted)

    def build(self, wanted: Sequence[int]) -> None:
        """Every rank must call this. A width that fails on any of them is left out on all."""
        group = get_parallel().tp_group  # it spans data-parallel ranks that step together
        for tokens in wanted:
            try:
                self[tokens] = together(functools.partial(self._build, tokens), group.cpu_group)
            except RankFailure:
                logger.warning("dspark-plugin goes without steps of %d tokens a request.", tokens, exc_info=True)
            if tokens not in self:
                gc.collect()  # out here, the error no longer holds the memory of the frames that it passed through
        self._list_graphs()

    def drop(self, *widths: int) -> None:
        for tokens in widths:
            self.pop(tokens, None)
        self._list_graphs()

    def build_trees(self, wanted: Sequence[int]) -> None:
        """Every rank must call this, with the numbers of nodes."""
        for nodes in wanted:
            try:
                build = functools.partial(self._build_for_blocks, nodes + 1, is_tree=True)
                self.trees[nodes] = together(build, get_parallel().tp_group.cpu_group)
            except RankFailure:
                logger.warning("dspark-plugin goes without trees of %d nodes.", nodes, exc_info=True)

    def _build(self, tokens: int) -> Width:
        return self._build_for_blocks(tokens, is_tree=False)

    def _build_for_blocks(self, tokens: int, *, is_tree: bool) -> Width:
        worker = self._worker
        executor, planner, epilogue = worker._verify_executor, worker._verify_planner, worker._verify_epilogue
        ragged = tokens > worker.gamma + 1 and planner.is_compact_mode and not is_tree
        offsets = torch.arange(tokens).to(worker._block_pos_offsets)
        swaps: Swaps = ((executor, "verify_num_draft_tokens", tokens), (executor, "gamma", tokens - 1))
        for owner in filter(None, (worker, ragged and worker._kv_injector)):
            swaps += (owner, "verify_num_draft_tokens", tokens), (owner, "_block_pos_offsets", offsets)
        if ragged:
            swaps += (
                (planner, "gamma", tokens - 1),
                (planner, "verify_num_draft_tokens", tokens),
                (
                    planner,
                    "_schedule_cfg",
                    msgspec.structs.replace(planner._schedule_cfg, gamma=tokens - 1, survival_eps=0.0),
                ),
                (planner, "_uniform_layout_cache", {}),
                (executor, "verify_epilogue", None),
            )
        runner = worker.model_runner
        tail_hooks = [hook for hook in runner.capture_tail_hooks if epilogue is None or hook != epilogue.capture_hook]
        with swapped(runner, "capture_tail_hooks", tail_hooks):
            if not is_tree:
                return build_width(worker, tokens, swaps, ragged=ragged)
            # Any number of branches over 1 has a back end read the mask, which a block's graphs are captured without.
            with (
                get_spec().override(speculative_eagle_topk=2),
                swapped(dflash_utils, "resolve_dflash_verify_mask_policy", lambda attention: ("", True)),
            ):
                return build_width(worker, tokens, swaps, is_tree=True)

    def _list_graphs(self) -> None:
        target, drafter = self._worker.model_runner, self._worker.draft_model_runner
        whole = tuple(getattr(target.decode_cuda_graph_runner, "capture_bs", ()))
        sizes = {key: own.request_sizes for key, own in sorted(self.items()) if own.request_sizes and not own.ragged}
        buckets = tuple(ragged_capture_num_tokens(model_runner=target) or ())
        self.most_padding = int(max(np.diff([whole[-1], *buckets]))) if buckets else 0
        """In SGLang's own ragged graphs, for a batch that fills their rows."""
        if buckets:
            buckets += tuple(size for own in self.values() for size in own.buckets if size > buckets[-1])
        self.graphs = Graphs(
            buckets=buckets,
            bucket_requests=whole[-1] if buckets else None,
            widths=sizes if buckets or not whole else sizes | {self._worker.gamma + 1: whole},
            draft_requests=max(getattr(drafter and drafter.decode_cuda_graph_runner, "capture_bs", ()), default=None),
        )


@contextmanager
def capture_kept_open() -> Iterator[None]:
    """SGLang would register the user's forward hooks before the widths are captured, and so trace them into those."""
    finalize = cuda_graph_setup.finalize_cuda_graph_capture
    targets: list[Any] = []

    def put_off(runner: Any) -> None:
        if runner.is_draft_worker:
            finalize(runner)
        else:
            targets.append(runner)

    with swapped(cuda_graph_setup, "finalize_cuda_graph_capture", put_off):
        yield
    for runner in targets:
        finalize(runner)


def build_width(worker: Any, tokens: int, swaps: Swaps, *, ragged: bool = False, is_tree: bool = False) -> Width:
    """The target's part of a width. `swaps` are those of the rest of the worker."""
    runner, wide = worker.model_runner, tokens > worker.gamma + 1
    stock_sizes = decode_cuda_graph_runner.get_batch_sizes_to_capture

    def sizes(*given: Any, **more: Any) -> tuple[list[int], list[int]]:
        captured, compiled = stock_sizes(*given, **more)
        own = tree_request_sizes(tokens - 1, captured) if is_tree else request_sizes(tokens, captured, worker.gamma)
        return own, compiled

    with (
        get_spec().override(speculative_num_draft_tokens=tokens),
        envs.SGLANG_RAGGED_VERIFY_MODE.override("compact" if ragged else "static"),
        swapped(decode_cuda_graph_runner, "get_batch_sizes_to_capture", sizes),
        _own_lora_buffers(runner.lora_manager) as lora,
    ):
        attention, graphs = own_attention_and_graphs(runner, captures=uses_graphs())
    return Width(
        tokens=tokens,
        attention=attention,
        graphs=graphs,
        swaps=(
            *swaps,
            (runner, "attn_backend", attention),
            (runner, "decode_cuda_graph_runner", graphs),
            *((runner.lora_manager.lora_backend, *each) for each in lora.items()),
        ),
        ragged=ragged,
        max_requests=min(wide_requests(worker.gamma, tokens), graphs.max_bs if uses_graphs() else math.inf)
        if wide
        else math.inf,
    )


def own_attention_and_graphs(runner: Any, *, captures: bool) -> tuple[Any, Any]:
    """Another attention back end for that runner, by SGLang's settings as they stand, and graphs on it."""
    attention = runner._get_attention_backend()  # no two of a runner's run at once, so they share a workspace
    for name in ("prefill_attention_backend_str", "decode_attention_backend_str"):
        setattr(attention, name, getattr(runner.attn_backend, name))
    runner.runner_ids.bind_and_verify_backends([attention])
    if not captures:
        return attention, runner.decode_cuda_graph_runner
    with swapped(runner, "attn_backend", attention), torch.no_grad():
        return attention, cuda_graph_setup.capture_decode_graph(model_runner=runner).runner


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


@hook(f"{RUNNER}.init_decode_cuda_graph")
def recapture(original: Callable[[Any], None], runner: Any) -> None:
    """New weights may lie elsewhere, so no graph from before may run again."""
    if (widths := vars(runner).get("dspark")) is None:
        return original(runner)
    wanted, trees = list(widths), list(widths.trees)
    widths.clear()
    widths.trees.clear()
    original(runner)
    widths.build(wanted)
    return widths.build_trees(trees)
