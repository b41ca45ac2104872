"""Light draft passes in SGLang: with fewer slots, over the shortlist, or with the search for a tree's nodes.

Each is SGLang's own pass. Like a width, it has an attention back end and graphs of its own, which a step swaps in.
"""

import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.model_executor.runner import decode_cuda_graph_runner
from sglang.srt.runtime_context import get_parallel, get_spec
from sglang.srt.speculative.draft_worker_common import make_draft_block_spec_info
from sglang.srt.speculative.dspark_components.dspark_worker_v2 import draft_pp_context
from torch import Tensor

from dspark_plugin.runtime import Hook, swapped
from dspark_plugin.runtime.device import MOST_SHORTLIST_RANKS, Beam, FullHeads, RankFailure, ShortlistHeads, together
from dspark_plugin.runtime.serving import light_pass_sizes
from dspark_plugin.scheduler import DraftPass
from sglang_ext._paths import DSPARK, WORKER
from sglang_ext.worker._drafting import can_leave_requests_out
from sglang_ext.worker._searching import searching
from sglang_ext.worker._widths import own_attention_and_graphs

logger = logging.getLogger(__name__)

RELIES_ON = (
    Hook(WORKER, "_draft_sampler _maybe_build_draft_sampler"),
    Hook(f"{DSPARK}.dspark_draft:DraftBlockProposer", "query_token_num _draft_block_spec_info _draft_block_ids_buf"),
    Hook(f"{DSPARK}.dspark_draft_sampler:DsparkDraftSampler", "step_logits _markov_walker max_bs"),
    Hook("sglang.srt.speculative.draft_worker_common:make_draft_block_spec_info", "draft_token_num device"),
    Hook("sglang.srt.models.dspark:VanillaMarkov", "project_bias greedy_w2_weight vocab_shard _w2_rows"),
)
_DESCRIBED_CLASSES = "DSparkDraftModel", "Qwen3DSparkModel"


@dataclass(frozen=True)
class _Built:
    runner: dict[str, Any]
    proposer: dict[str, Any]
    """The attributes that each of the two has in this pass."""


class LightPasses(dict[DraftPass, _Built]):
    """It is the draft runner's `dspark` attribute."""

    def __init__(self, worker: Any, wanted: Sequence[DraftPass], rows: int) -> None:
        """Every rank must call this. SGLang has so many `rows` for requests."""
        self._worker, self._rows = worker, rows
        self.heads: ShortlistHeads | None = None
        self.beam: Beam | None = None
        self.searching: dict[DraftPass, _Built] = {}
        """Whole passes that also fill the `beam`, for as many requests as a step with trees can have."""
        self._searching_sizes: Sequence[int] = ()
        if not (wanted and _may_have_light_passes(worker)):
            return
        if any(each.shortlisted for each in wanted) and (full := _full_heads(worker)):
            self.heads = self._on_all_ranks(lambda: ShortlistHeads(full, rows), "a shortlist")
        self.build([each for each in wanted if self.heads or not each.shortlisted])

    def build(self, wanted: Sequence[DraftPass]) -> None:
        for each in wanted:
            if built := self._on_all_ranks(functools.partial(self._build, each), f"the draft pass {each}"):
                self[each] = built

    def build_searching(self, request_sizes: Sequence[int]) -> None:
        """Every rank must call this. Afterwards there is such a pass for each kind of heads, or none at all."""
        worker, self._searching_sizes = self._worker, request_sizes
        if not request_sizes:
            return
        device = torch.empty(0, device=worker.device).device
        self.beam = self.beam or self._on_all_ranks(lambda: Beam(request_sizes[-1], worker.gamma, device), "trees")
        for shortlisted in {False, DraftPass(worker.gamma, True) in self} if self.beam else ():
            each = DraftPass(worker.gamma, shortlisted)
            self.searching[each] = self._on_all_ranks(functools.partial(self._build, each, searches=True), "trees")
        if not all(self.searching.values()):
            self.searching.clear()

    @contextmanager
    def in_place(self, light_pass: DraftPass, request_rows: Tensor, anchors: Tensor | None = None) -> Iterator[None]:
        """With `anchors`, the pass also searches."""
        built, runner = (self if anchors is None else self.searching)[light_pass], self._worker.draft_model_runner
        with ExitStack() as stack:
            if light_pass.slots < self._worker.gamma:
                stack.enter_context(get_spec().override(speculative_num_draft_tokens=light_pass.slots + 1))
            for owner, attributes in ((runner, built.runner), (self._worker._proposer, built.proposer)):
                for name, value in attributes.items():
                    stack.enter_context(swapped(owner, name, value))
            if light_pass.shortlisted:
                assert self.heads is not None
                self.heads.prepare()
            if len(request_rows) > getattr(runner.decode_cuda_graph_runner, "max_bs", 0) or not self._folds():
                stack.enter_context(self._own_heads(light_pass, request_rows, anchors))
            yield

    @contextmanager
    def _own_heads(self, light_pass: DraftPass, request_rows: Tensor, anchors: Tensor | None) -> Iterator[None]:
        with ExitStack() as stack:
            logits_of_slot = stack.enter_context(self._shortlisting(request_rows)) if light_pass.shortlisted else None
            if anchors is not None:
                assert self.beam is not None
                stack.enter_context(searching(self._worker.draft_model, self.beam, anchors, logits_of_slot))
            yield

    def _folds(self) -> bool:
        """Whether the heads are in the graphs."""
        return self._worker._draft_sampler is not None

    @contextmanager
    def _shortlisting(self, request_rows: Tensor) -> Iterator[Callable[[int, Tensor], Tensor]]:
        """SGLang adds a bias to base logits in each slot. Here those are zero, and the bias is the slot's logits."""
        model, heads, markov = self._worker.draft_model, self.heads, self._worker.draft_model.markov_head
        assert heads is not None
        slots, logits_of_slot = itertools.count(), None

        def begin_block(hidden: Tensor) -> tuple[Tensor, Tensor]:
            nonlocal logits_of_slot
            by_slot = hidden.view(len(request_rows), -1, hidden.shape[-1])
            logits_of_slot = heads.begin_block(by_slot, request_rows, markov.step_logits_dtype(hidden.dtype))
            return hidden.new_zeros(len(by_slot), 1, markov.vocab_size).expand(-1, by_slot.shape[1], -1), hidden

        def logits_of(slot: int, markov_input: Tensor) -> Tensor:
            assert logits_of_slot is not None
            return logits_of_slot(slot, markov_input)

        with (
            swapped(model, "compute_base_logits", begin_block),
            swapped(markov, "project_bias", lambda markov_input: logits_of(next(slots), markov_input)),
            swapped(markov, "greedy_w2_weight", lambda: None),  # its fused kernel would read the whole head
            swapped(markov, "vocab_shard", None),
            swapped(markov, "_w2_rows", None),
        ):
            yield logits_of

    def _build(self, light_pass: DraftPass, *, searches: bool = False) -> _Built:
        worker, runner, proposer = self._worker, self._worker.draft_model_runner, self._worker._proposer
        rows = light_pass.slots + (not proposer.sample_from_anchor)
        sampler, stock_sizes = self._sampler(light_pass.slots), decode_cuda_graph_runner.get_batch_sizes_to_capture

        def sizes(*given: Any, **more: Any) -> tuple[list[int], list[int]]:
            captured, compiled = stock_sizes(*given, **more)
            if searches:
                return list(self._searching_sizes), compiled
            return light_pass_sizes(light_pass, worker.gamma, captured) or captured[-1:], compiled

        def sample(graphs: Any, output: Any, batch: Any, tokens: int) -> None:
            anchors = batch.input_ids[:tokens:rows] if searches else None
            with self._own_heads(light_pass, batch.req_pool_indices[: tokens // rows], anchors):
                sampler(output.hidden_states, batch.input_ids, batch.req_pool_indices)

        if self.heads is not None:
            self.heads.prepare()
        with (
            draft_pp_context(),
            worker._draft_context(),
            get_spec().override(speculative_num_draft_tokens=light_pass.slots + 1),
            swapped(runner, "capture_tail_hooks", [sample] * self._folds()),
            swapped(decode_cuda_graph_runner, "get_batch_sizes_to_capture", sizes),
        ):
            has_graphs = hasattr(runner.decode_cuda_graph_runner, "capture_bs")
            attention, graphs = own_attention_and_graphs(runner, captures=has_graphs)
        on_runner = {"attn_backend": attention, "decode_cuda_graph_runner": graphs}
        if light_pass.slots == worker.gamma:
            return _Built(on_runner, {})
        block_ids = torch.full((self._rows, rows), proposer._mask_token_id, dtype=torch.int64, device=worker.device)
        return _Built(
            on_runner,
            {
                "gamma": light_pass.slots,
                "query_token_num": rows,
                "_draft_sampler": sampler,
                "_draft_block_spec_info": make_draft_block_spec_info(draft_token_num=rows, device=worker.device),
                "_draft_block_ids_buf": block_ids,
            },
        )

    def _sampler(self, slots: int) -> Any:
        """No two passes run at once, so a short one keeps its logits in the memory of SGLang's own."""
        worker, whole = self._worker, self._worker._draft_sampler
        if whole is None or slots == worker.gamma:
            return whole
        with swapped(worker, "gamma", slots), swapped(worker, "_verify_epilogue", None):
            short = worker._maybe_build_draft_sampler()
        if whole.step_logits is not None:
            requests, _, vocab_size = whole.step_logits.shape
            short.step_logits = whole.step_logits.view(-1)[: requests * slots * vocab_size].view(requests, slots, -1)
        return short

    def _on_all_ranks(self, work: Any, what: str) -> Any:
        try:
            return together(work, self._worker._tp_sync._tp_group.cpu_group)
        except RankFailure:
            logger.warning("dspark-plugin goes without %s.", what, exc_info=True)
            return None


def can_search(worker: Any) -> bool:
    """Whether this drafter's pass can give the nodes of a tree."""
    return can_leave_requests_out(worker) and _may_have_light_passes(worker)


def _may_have_light_passes(worker: Any) -> bool:
    """Only SGLang's own loop over the slots is known to follow their number."""
    model, sampler = worker.draft_model, worker._draft_sampler
    has_one_temperature = model.confidence_head is None or model.confidence_head.sts_temperatures.numel() == 1
    is_described = hasattr(model.config, "dspark_plugin_description")
    return is_described and has_one_temperature and (sampler is None or sampler._markov_walker is None)


def _full_heads(worker: Any) -> FullHeads | None:
    """A quantised head is left to SGLang's own kernels, and a reduced vocabulary as it is."""
    model, lm_head, markov = worker.draft_model, worker.draft_model.lm_head, worker.draft_model.markov_head
    is_plain = type(model).__name__ in _DESCRIBED_CLASSES and not model.logits_mup_width_multiplier
    is_unquantised = (
        type(getattr(lm_head, "quant_method", None)).__name__ == "UnquantizedEmbeddingMethod"
        and type(markov.markov_w2) is torch.nn.Linear
        and get_spec().speculative_dspark_lm_head_dtype is None
    )
    reads_anchor = getattr(markov, "dspark_reads_anchor", False)  # unset with dummy weights
    if not (is_plain and is_unquantised) or hasattr(model, "dspark_vocabulary") or reads_anchor:
        return None
    if lm_head.org_vocab_size != markov.vocab_size or lm_head.tp_size > MOST_SHORTLIST_RANKS:
        return None
    held = lm_head.shard_indices
    return FullHeads(
        lm_head=lm_head,
        markov_w2=markov.markov_w2,
        vocab_size=markov.vocab_size,
        lm_tokens=range(held.org_vocab_start_index, held.org_vocab_end_index),
        all_reduce=get_parallel().tp_group.all_reduce,
    )
