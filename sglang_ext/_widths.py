"""Steps that verify fewer tokens than a block for every request, down to the plain step's one.

An attention back end and its graphs are built for one width. So each width gets its own, as in SGLang's adaptive EAGLE,
and a step swaps them in.
"""

import gc
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.model_executor.model_runner_components import cuda_graph_setup
from sglang.srt.model_executor.runner import decode_cuda_graph_runner
from sglang.srt.runtime_context import get_spec
from sglang.srt.speculative.dspark_components.dspark_planner import ragged_capture_num_tokens

from dspark_plugin.runtime import swapped
from dspark_plugin.runtime.serving import thinned
from dspark_plugin.scheduler.cost import Graphs
from sglang_ext._modes import uses_graphs

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Width:
    tokens: int
    """For each request, anchor included."""
    attention: Any
    graphs: Any
    lora: dict[str, Any]
    """The buffers of the LoRA back end that those graphs read."""

    @property
    def request_sizes(self) -> tuple[int, ...]:
        return tuple(getattr(self.graphs, "capture_bs", ()))

    @contextmanager
    def in_place(self, worker: Any) -> Iterator[None]:
        runner, executor = worker.model_runner, worker._verify_executor
        swaps = [
            (runner, "attn_backend", self.attention),
            (runner, "decode_cuda_graph_runner", self.graphs),
            (worker, "verify_num_draft_tokens", self.tokens),
            (worker, "_block_pos_offsets", worker._block_pos_offsets[: self.tokens]),
            (executor, "verify_num_draft_tokens", self.tokens),
            (executor, "gamma", self.tokens - 1),
            *((runner.lora_manager.lora_backend, *each) for each in self.lora.items()),
        ]
        with ExitStack() as stack:
            for swap in swaps:
                stack.enter_context(swapped(*swap))
            yield


def captured(worker: Any, widths: dict[int, Width]) -> Graphs:
    target, drafter = worker.model_runner, worker.draft_model_runner
    whole = tuple(getattr(target.decode_cuda_graph_runner, "capture_bs", ()))
    sizes = {tokens: width.request_sizes for tokens, width in sorted(widths.items()) if width.request_sizes}
    buckets = tuple(ragged_capture_num_tokens(model_runner=target) or ())
    return Graphs(
        buckets=buckets,
        bucket_requests=whole[-1] if buckets else None,
        widths=sizes if buckets or not whole else sizes | {worker.gamma + 1: whole},
        draft_requests=max(getattr(drafter.decode_cuda_graph_runner, "capture_bs", ()), default=None),
    )


def request_sizes(tokens: int, stock: Sequence[int]) -> list[int]:
    """A plain step must keep up with plain decoding, so it has all of SGLang's sizes. The others have half."""
    return list(stock) if tokens == 1 else thinned(list(stock), -(-len(stock) // 2))


def build_widths(worker: Any, wanted: Sequence[int]) -> dict[int, Width]:
    """Every rank must call this. A width that fails on any of them is left out on all."""
    built, group = {}, worker._tp_sync._tp_group
    for tokens in wanted:
        width = None
        try:
            width = _build(worker, tokens)
        except Exception:
            logger.warning("dspark-plugin goes without steps of %d tokens a request.", tokens, exc_info=True)
        if on_any_rank(width is None, group):
            gc.collect()
        else:
            assert width is not None
            built[tokens] = width
    return built


def on_any_rank(happened: bool, group: Any) -> bool:
    count = torch.tensor(int(happened), device="cpu")
    if group.world_size > 1:
        torch.distributed.all_reduce(count, group=group.cpu_group)
    return bool(count)


def _build(worker: Any, tokens: int) -> Width:
    runner, epilogue = worker.model_runner, worker._verify_epilogue
    stock_sizes = decode_cuda_graph_runner.get_batch_sizes_to_capture

    def sizes(*given: Any, **more: Any) -> tuple[list[int], list[int]]:
        captured, compiled = stock_sizes(*given, **more)
        return request_sizes(tokens, captured), compiled

    tail_hooks = [hook for hook in runner.capture_tail_hooks if epilogue is None or hook != epilogue.capture_hook]
    with (
        get_spec().override(speculative_num_draft_tokens=tokens),
        envs.SGLANG_RAGGED_VERIFY_MODE.override("static"),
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
    return Width(tokens=tokens, attention=attention, graphs=graphs, lora=lora)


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
