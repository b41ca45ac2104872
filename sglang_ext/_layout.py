"""Laying out a planned step: it verifies what was planned, in a graph or past the largest, and the host never waits.

SGLang's own planner still ranks the slots and picks the graph. It only no longer chooses the budget.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
from sglang.srt.runtime_context import get_schedule
from sglang.srt.speculative.dspark_components.dspark_planner import ragged_capture_max_slots, ragged_capture_num_tokens
from sglang.srt.speculative.ragged_verify import RaggedVerifyLayout

from dspark_plugin.runtime import swapped
from dspark_plugin.scheduler.cost import StepSample, Timing
from sglang_ext._widths import Width
from sglang_ext._worker import Step, accept_anchors, step_of


def prepare_budget(original: Callable[..., None], planner: Any, batch: Any, future_map: Any) -> None:
    """SGLang would send each step's confidences to the host and wait for them, and a planned budget needs none.

    It calls this before every step, and only where it has that relay. So the switch holds for the whole step.
    """
    future_map.needs_confidence_relay = step_of(planner) is None
    return original(planner, batch, future_map)


def budget(original: Callable[..., int | None], planner: Any, **given: Any) -> int | None:
    """SGLang offers confidences here, without overlap the very ones being cut. The budget never reads them."""
    return step.budget if (step := step_of(planner)) else original(planner, **given)


def layout(original: Callable[..., Any], planner: Any, **given: Any) -> Any:
    if (step := step_of(planner)) is None:
        return original(planner, **given)
    if (step.width and not step.width.ragged) or not planner.schedules_verify_budget:
        return None
    given["confidence"] = given["confidence"] if step.confidences is None else step.confidences
    requests, known = len(step.kinds), planner.dspark.plain_layouts
    anchors_only = not (step.draft or step.budget)
    if anchors_only and requests in known:
        return known[requests]
    whole = planner.is_compact_mode and step.budget == requests * planner.gamma
    in_graph = requests <= (ragged_capture_max_slots(model_runner=planner.model_runner) or 0)
    # Data-parallel ranks must agree on a shape, so theirs is always SGLang's to choose.
    if whole or not planner._dynamic_graph_tier:
        # For whole blocks SGLang has a cache of its own.
        with swapped(planner, "_is_verify_all", whole and given.get("dp_tier_num_tokens") is None):
            made = original(planner, **given)
    elif in_graph:
        # SGLang would verify every draft whenever that takes the same graph, which the controller has already weighed.
        with swapped(planner, "_is_verify_all", False), swapped(planner, "_plan_verifies_every_draft", _never):
            made = original(planner, **given)
    else:
        made = _unpadded(planner, step, given)
    if (sample := planner.dspark.sample) and _ran_otherwise(made, sample, planner):
        planner.dspark.sample = dataclasses.replace(sample, timing=Timing.OTHER)
    if made is not None and made.verify_lens_cpu is None:
        made = _with_what_the_host_knows(made, planner, step, given)
    if anchors_only and planner._dynamic_graph_tier:
        known[requests] = made
    return made


def pads_past_the_context(planner: Any, requests: list[Any], budget: int, copy_size: int) -> bool:
    """A batch that fills its graph's rows has its padding added to its last request, whose page table may end first."""
    runner = planner.model_runner
    if not planner.is_compact_mode or len(requests) != ragged_capture_max_slots(model_runner=runner):
        return False
    tokens = len(requests) + budget
    padding = min(size for size in ragged_capture_num_tokens(model_runner=runner) if size >= tokens) - tokens
    # With overlap, the host's length of a request is a block behind.
    window = planner.gamma + max(planner.gamma, copy_size) + 2
    return padding > 0 and requests[-1].seqlen + padding + window > runner.model_config.context_len


def has_room_for(width: Width, planner: Any, requests: list[Any]) -> bool:
    """A wide step stays clear of the context's end, with its padding and the round that the host has not yet seen."""
    buckets = getattr(width.graphs, "capture_num_tokens", None) or ()
    margin = 2 * width.tokens + max(np.diff([0, *buckets]), default=0)
    longest = max(request.seqlen for request in requests)
    return len(requests) <= width.max_requests and longest + margin <= planner.model_runner.model_config.context_len


def _never(**_: Any) -> bool:
    return False


def _unpadded(planner: Any, step: Step, given: dict[str, Any]) -> Any:
    """Past its largest graph SGLang would verify whole blocks, and with no graphs read the lengths on the host."""
    lengths = planner._schedule_verify_lens(
        **{name: given[name] for name in ("req_pool_indices", "prefix_lens", "device", "confidence", "budget")}
    )
    return RaggedVerifyLayout.from_verify_lens_device(
        verify_lens=lengths, graph_num_tokens=len(step.kinds) + step.budget
    )


def _with_what_the_host_knows(made: Any, planner: Any, step: Step, given: dict[str, Any]) -> Any:
    """SGLang leaves the total out of a layout that is made on the device, and FlashInfer sizes a buffer by it."""
    requests = len(step.kinds)
    drafts = planner._budget_aligned_to_graph_tier(
        **{name: given.get(name) for name in ("req_pool_indices", "budget", "global_num_reqs", "dp_tier_num_tokens")}
    )
    return msgspec.structs.replace(
        made, total_verify_tokens=requests + drafts, verify_lens_cpu=None if drafts else [1] * requests
    )


def _ran_otherwise(made: Any, sample: StepSample, planner: Any) -> bool:
    """With no layout it verifies whole blocks. And data-parallel ranks all take the largest one's graph."""
    if not planner.is_compact_mode:
        return False
    tokens = sample.requests * (planner.gamma + 1) if made is None else made.graph_num_tokens
    return tokens > planner.dspark.graphs.padded(sample.tokens, sample.requests)


def run_ragged(original: Callable[..., Any], executor: Any, *, batch: Any, layout: Any, **given: Any) -> Any:
    """Whenever the host holds the requests' lengths, SGLang waits to add the layout's, even if nothing reads them.

    It holds them without overlap, and for a drafter on FlashInfer.
    """
    if layout.verify_lens_cpu is not None or executor.model_runner.attn_backend.needs_cpu_seq_lens:
        return original(executor, batch=batch, layout=layout, **given)
    with swapped(batch, "seq_lens_cpu", None), swapped(batch, "seq_lens_sum", None):
        return original(executor, batch=batch, layout=layout, **given)


def begin_step(original: Callable[..., None], epilogue: Any, verify_lens: Any, armed: bool) -> None:
    """A batch past the largest graph does not fit the graphs' buffers, and has no use for them."""
    fits = verify_lens is not None and len(verify_lens) <= epilogue.max_bs
    return original(epilogue, verify_lens if fits else None, armed=armed and fits)


def accept(original: Callable[..., Any], executor: Any, **given: Any) -> Any:
    """Without overlap the batch keeps these lengths, and reads them after the next replay has overwritten its own."""
    if (step := step_of(executor)) and step.width and step.width.tokens == 1:
        return accept_anchors(executor, **given)
    accepted = original(executor, **given)
    if not given["folded_accept"] or get_schedule().launches_before_result:
        return accepted
    return msgspec.structs.replace(accepted, new_seq_lens=accepted.new_seq_lens.clone())
