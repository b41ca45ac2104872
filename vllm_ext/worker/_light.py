"""Light draft passes in vLLM: with fewer slots, or over the shortlist. Each is vLLM's own pass, with its own graphs."""

import functools
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from vllm.distributed.parallel_state import get_tp_group
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.v1.worker.gpu.spec_decode.dflash.cudagraph import DFlashCudaGraphManager

from dspark_plugin.runtime import Hook, swapped
from dspark_plugin.runtime.device import MOST_SHORTLIST_RANKS, FullHeads, RankFailure, ShortlistHeads, together
from dspark_plugin.runtime.serving import light_pass_sizes, light_passes
from dspark_plugin.scheduler import DraftPass
from vllm_ext._names import GPU, SPECULATOR
from vllm_ext.launch import ANY_LENGTH_ATTENTION

logger = logging.getLogger("vllm.dspark_plugin")

RELIES_ON = (
    Hook(SPECULATOR, "num_speculative_steps num_query_per_req _anchor_idx _draft_topk _sharded_sequential_comm"),
    Hook(SPECULATOR, "attn_groups input_buffers max_num_reqs dcp_size _markov_step use_confidence_head"),
    Hook(
        f"{GPU}.cudagraph_utils:CudaGraphManager.__init__",
        "vllm_config device cudagraph_mode decode_query_lens lora_capture_cases varlen_decode ubatch_runner "
        "decode_request_sizes",
    ),
    Hook("vllm.model_executor.layers.vocab_parallel_embedding:VocabParallelEmbedding", "shard_indices tp_size"),
    Hook("vllm.distributed.parallel_state:GroupCoordinator", "all_reduce"),
)
_DESCRIBED_CLASSES = "Qwen3DSparkForCausalLM", "Qwen3Drafter"


class LightPasses:
    """Make it with the drafter's weights, so that vLLM counts the shortlist when it sizes the KV cache."""

    def __init__(self, speculator: Any) -> None:
        self._speculator, self._block_size = speculator, speculator.num_speculative_steps
        self._anchor_indices: dict[int, Tensor] = {}
        self.passes: list[DraftPass] = []
        self.heads: ShortlistHeads | None = None
        self.is_shortlisting = False
        if speculator.launch.settings.options.shortlist and (full := _full_heads(speculator)):
            self.heads = _on_all_ranks(lambda: ShortlistHeads(full, speculator.max_num_reqs), "a shortlist")

    def plan_graphs(self) -> None:
        """Once the drafter's attention and its own graphs are settled."""
        speculator, own = self._speculator, self._speculator.query_cudagraph_manager
        back_ends = {group.backend.get_name() for groups in speculator.attn_groups for group in groups}
        able = {"shortlist": self.heads is not None, "short": back_ends <= {*ANY_LENGTH_ATTENTION, "CUSTOM"}}
        options, most = speculator.launch.settings.options, speculator.max_num_reqs
        self.passes = light_passes(options, self._block_size, most, **able)
        stock_sizes = [min(size, most) for size in own.compilation_config.decode_cudagraph_capture_request_sizes or ()]
        for light_pass in self.passes:
            rows = self._rows_per_request(light_pass)
            sizes = light_pass_sizes(light_pass, self._block_size, stock_sizes)
            manager = DFlashCudaGraphManager(
                own.vllm_config, own.device, own.cudagraph_mode, {rows: most}, decode_request_sizes=sizes
            )
            # vLLM releases the graphs of every manager that it finds among the speculator's attributes.
            setattr(speculator, _manager_name(light_pass), manager)
            self._anchor_indices[rows] = torch.arange(most, device=own.device) * rows

    def capture(self, capture: Any) -> None:
        """`capture` is vLLM's. A pass that fails on any rank is left out on all."""

        def captured(light_pass: DraftPass) -> bool:
            with self.in_place(light_pass):
                capture()
            return True

        self.passes = [
            each for each in self.passes if _on_all_ranks(functools.partial(captured, each), f"the draft pass {each}")
        ]

    @contextmanager
    def in_place(self, light_pass: DraftPass) -> Iterator[None]:
        speculator, slots, rows = self._speculator, light_pass.slots, self._rows_per_request(light_pass)
        if light_pass.shortlisted:
            assert self.heads is not None
            self.heads.prepare()
        with ExitStack() as stack:
            own = {"query_cudagraph_manager": getattr(speculator, _manager_name(light_pass))}
            if slots < self._block_size:
                own |= {"num_speculative_steps": slots, "num_query_per_req": rows}
                own["_anchor_idx"] = self._anchor_indices[rows]
                own["draft_tokens"] = speculator.draft_tokens[:, :slots]
                own["draft_token_confidence_probs"] = speculator.draft_token_confidence_probs[:, :slots]
                if hasattr(speculator.model, "drafts_per_block"):
                    stack.enter_context(swapped(speculator.model, "drafts_per_block", slots))
            for name, value in own.items():
                stack.enter_context(swapped(speculator, name, value))
            stack.enter_context(swapped(self, "is_shortlisting", light_pass.shortlisted))
            yield

    def sample_from_shortlist(self, requests: int, head_hidden: Tensor) -> None:
        """In place of vLLM's loop over the slots."""
        speculator, model, slots = self._speculator, self._speculator.model, self._speculator.num_speculative_steps
        assert self.heads is not None
        hidden = head_hidden[speculator.sample_indices[: requests * slots]].view(requests, slots, -1)
        rows = speculator.sample_idx_mapping[: requests * slots].view(requests, slots)
        positions = speculator.sample_pos[: requests * slots].view(requests, slots)
        dtype = hidden.dtype if speculator.draft_logits is None else speculator.draft_logits.values.dtype
        logits_of_slot = self.heads.begin_block(hidden, rows[:, 0], dtype)
        tokens, state, embeddings = [speculator.input_buffers.input_ids[speculator._anchor_idx[:requests]]], None, []
        rank = model.model.markov_head.markov_w1.embedding_dim
        for slot in range(slots):
            embedding, state = speculator._markov_step(tokens[-1], hidden[:, slot], state)
            embeddings.append(embedding)
            logits = logits_of_slot(slot, embedding[:, -rank:])  # a gated or recurrent head puts its own features last
            tokens.append(speculator._sample_logits(logits, rows[:, slot], positions[:, slot], slot))
        torch.stack(tokens[1:], dim=1, out=speculator.draft_tokens[:requests])
        confidences = model.compute_confidence(hidden.flatten(0, 1), torch.stack(embeddings, dim=1).flatten(0, 1))
        speculator.draft_token_confidence_probs[:requests] = confidences.view(requests, slots)

    def _rows_per_request(self, light_pass: DraftPass) -> int:
        return light_pass.slots + (not self._speculator.sample_from_anchor)


def may_have_light_passes(speculator: Any) -> bool:
    """Only vLLM's own loop over the slots is known to follow their number, on every rank and for every request."""
    is_split = speculator._sharded_sequential_comm is not None or speculator.dcp_size > 1
    is_split = is_split or (speculator.draft_logits is not None and speculator.draft_logits.row_mapping is not None)
    is_fused = any(hasattr(speculator.model, name) for name in ("sample_sequential", "sample_markov_chain"))
    is_described = hasattr(speculator.speculative_config, "dspark_description")
    is_plain = speculator.use_confidence_head and speculator.draft_watermarker is None
    return is_described and is_plain and not (is_split or is_fused)


def _full_heads(speculator: Any) -> FullHeads | None:
    """A quantised head is left to vLLM's own kernels, and a reduced vocabulary or `dspark_draft_topk` as it is."""
    model, ranks = speculator.model, get_tp_group()
    if type(model).__name__ not in _DESCRIBED_CLASSES or model.model.markov_head is None:
        return None
    heads, processor = (model.lm_head, model.model.markov_head.markov_w2), model.logits_processor
    is_whole = model.draft_id_to_target_id is None and processor.org_vocab_size == speculator.vocab_size
    is_unquantised = all(type(getattr(head, "quant_method", None)) is UnquantizedEmbeddingMethod for head in heads)
    if not (is_whole and is_unquantised) or speculator._draft_topk or model.lm_head.tp_size > MOST_SHORTLIST_RANKS:
        return None
    held = model.lm_head.shard_indices
    return FullHeads(
        lm_head=heads[0],
        markov_w2=heads[1],
        vocab_size=speculator.vocab_size,
        scale=processor.scale,
        lm_tokens=range(held.org_vocab_start_index, held.org_vocab_end_index),
        all_reduce=ranks.all_reduce,
    )


def _manager_name(light_pass: DraftPass) -> str:
    return f"dspark_graphs_of_{light_pass.slots}_slots" + "_shortlisted" * light_pass.shortlisted


def _on_all_ranks(work: Any, what: str) -> Any:
    try:
        return together(work, get_tp_group().cpu_group)
    except RankFailure:
        logger.warning("dspark-plugin goes without %s.", what, exc_info=True)
        return None
