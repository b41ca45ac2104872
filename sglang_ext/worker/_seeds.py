"""A request with a seed gets the text that plain decoding gives it, whatever is drafted and however blocks are cut.

Plain decoding keys its noise by seed and position. So each of that request's tokens is drawn from the target by
SGLang's own sampler, and a draft is accepted only if it is that token. Its neighbours keep rejection sampling.
"""

import functools
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import msgspec
import torch
from sglang.kernels.ops.speculative.dspark.dspark_accept import AcceptGreedy
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.runtime_context import get_server_args
from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo
from sglang.srt.sampling.sampling_params import TOP_K_ALL
from sglang.srt.speculative.dspark_components import dspark_verify
from sglang.srt.utils.device import async_h2d
from torch import Tensor

from dspark_plugin.runtime import Hook, hook, swapped
from sglang_ext._paths import DSPARK, RUNNER, WORKER
from sglang_ext.launch import launch_of

_SAMPLER = "sglang.srt.layers.sampler:Sampler"
RELIES_ON = (
    Hook(
        f"{DSPARK}.dspark_verify:accept_draft_tokens",
        "candidates target_logits draft_block sampling_info draft_input gamma verify_num_draft_tokens",
    ),
    Hook(
        "sglang.srt.sampling.sampling_batch_info:SamplingBatchInfo",
        "temperatures top_ps top_ks min_ps sampling_seeds sampling_mask_batch_indices grammars greedy facts "
        "vocab_size copy_for_forward",
    ),
    Hook("sglang.srt.sampling.sampling_batch_info:SamplingFacts", "all_greedy any_greedy"),
    Hook(RUNNER, "sampling_pipeline"),
    Hook("sglang.srt.sampling.sampling_pipeline:SamplingPipeline", "sampler"),
    Hook(_SAMPLER, "enable_deterministic"),
    Hook(
        f"{_SAMPLER}.forward",
        "logits_output sampling_info return_logprob top_logprobs_nums token_ids_logprobs positions",
    ),
)

_honours_seeds = True
_settings_of = attrgetter(*(f"sampling_params.{name}" for name in ("temperature", "top_p", "top_k", "min_p")))


def drop_seeds() -> None:
    """For the rest of this process, seeds get what stock SGLang gives them."""
    global _honours_seeds
    _honours_seeds = False


def _is_ours() -> bool:
    return _honours_seeds and launch_of(get_server_args()) is not None


@hook("sglang.srt.sampling.sampling_params_pool:_any_row_with_seed", "has_seed top_ks")
def any_seed(original: Callable[..., bool], has_seed: Any, top_ks: Any) -> bool:
    """Under speculation SGLang would drop the seeds, unless all of its inference is deterministic."""
    return bool((has_seed & (top_ks > 1)).any()) if _is_ours() else original(has_seed, top_ks)


def _has_seeds(info: Any) -> bool:
    draws = info is not None and info.sampling_seeds is not None and not info.facts.all_greedy
    return draws and _is_ours()


@hook(f"{WORKER}._forward_decode", "batch")
def decode(original: Callable[..., Any], worker: Any, batch: Any, *rest: Any, **kwargs: Any) -> Any:
    if not _has_seeds(batch.sampling_info):
        return original(worker, batch, *rest, **kwargs)
    sampler = worker.model_runner.sampling_pipeline.sampler
    seeded = [
        row
        for row, params in enumerate(request.sampling_params for request in batch.reqs)
        if params.top_k > 1 and (sampler.enable_deterministic or params.sampling_seed is not None)
    ]
    rows = async_h2d(seeded, dtype=torch.int64, device=batch.seq_lens.device)
    accept = functools.partial(_accept, dspark_verify.accept_draft_tokens, sampler, rows, batch.seq_lens)
    with (
        swapped(worker._proposer, "propose", functools.partial(propose_greedily, worker._proposer.propose)),
        swapped(dspark_verify, "accept_draft_tokens", accept),
    ):
        return original(worker, batch, *rest, **kwargs)


def propose_greedily(propose: Callable[..., Any], *, sampling_info: Any, **given: Any) -> Any:
    """The drafter's noise is unrelated to the seed's, so its likeliest token is its best guess.

    Its graph has one switch for that, for the whole batch.
    """
    greedy, nobody = _greedy_batch(given["bs"], sampling_info.vocab_size, given["device"])
    proposal = propose(sampling_info=greedy, **given)
    is_greedy = sampling_info.top_ks <= 1 if sampling_info.facts.any_greedy else nobody
    block = msgspec.structs.replace(proposal.draft_block, greedy_mask=is_greedy, greedy_draft=True, vocab_shard=None)
    return msgspec.structs.replace(proposal, draft_block=block)


@functools.cache
def _greedy_batch(requests: int, vocab_size: int, device: Any) -> tuple[Any, Tensor]:
    """Its settings, and a mask that holds none of its requests. They are kept, since each tensor takes a launch."""
    greedy = SamplingBatchInfo.greedy(requests, vocab_size=vocab_size, device=device)
    return greedy, greedy.top_ks > 1


def _accept(
    reject: Callable[..., tuple[Tensor, ...]], sampler: Any, rows: Tensor, anchor_positions: Tensor, **given: Any
) -> tuple[Tensor, ...]:
    """Three figures for each request. For those in `rows` they come from matching, and for the rest from `reject`."""
    candidates, logits, layout = given["candidates"], given["target_logits"], given["cutoff_layout"]
    requests, width = candidates.shape
    slots = max((layout and layout.verify_lens_cpu) or [width])
    drawn = draw_each_slot(sampler, logits, given["sampling_info"], rows, anchor_positions, width=width, slots=slots)
    matched = AcceptGreedy.execute(
        candidates=candidates,
        target_logits=logits,
        verify_num_draft_tokens=width,
        cutoff_verify_lens=layout and layout.verify_lens,
        target_predict=drawn,
    )
    if len(rows) == requests:
        return matched
    pairs = zip(reject(**given), matched, strict=True)
    return tuple(others.index_copy(0, rows, ours[rows].to(others)) for others, ours in pairs)


def draw_each_slot(
    sampler: Any, logits: Tensor, sampling_info: Any, rows: Tensor, anchor_positions: Tensor, *, width: int, slots: int
) -> Tensor:
    """[requests * width]: plain decoding's token for the first `slots` of each request in `rows`, and elsewhere -1."""
    requests = len(anchor_positions)
    places = (rows[:, None] * width + torch.arange(slots, device=rows.device)).flatten()
    drawn = rows.new_full((requests * width,), -1)
    # The sampler keeps several float64 copies of its logits, so it gets no more rows at once than in plain decoding.
    for part in places.split(max(requests, width)):
        owners = part // width
        output = LogitsProcessorOutput(next_token_logits=logits[part])
        positions = anchor_positions[owners] + part % width
        drawn[part] = sampler(output, _of_rows(sampling_info, owners), False, None, None, positions).to(drawn)
    return drawn


class NodeSampler:
    """Draws plain decoding's token from each row, at that row's position. Every request has as many rows."""

    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self._last: tuple[object, Any] = None, None
        """The requests' settings, and the same for each row. Spreading them takes six launches."""

    def draw(self, logits: Tensor, batch: Any, sampling_info: Any, positions: Tensor) -> Tensor:
        """It overwrites the `logits`."""
        sampler, width = self._runner.sampling_pipeline.sampler, len(logits) // len(batch.reqs)

        def owners() -> Tensor:
            return torch.arange(len(logits), device=logits.device) // width

        def drawn(rows: Tensor, info: Any, own_positions: Tensor) -> Tensor:
            return sampler(LogitsProcessorOutput(rows), info, False, None, None, own_positions)

        if sampling_info.sampling_seeds is not None:
            # The sampler then keeps several float64 copies of its logits, so it gets one request at a time.
            parts = zip(*(each.split(width) for each in (logits, owners(), positions)), strict=True)
            return torch.cat([drawn(rows, _of_rows(sampling_info, own), at) for rows, own, at in parts])
        settings = width, sampling_info.facts, [*map(_settings_of, batch.reqs)]
        if settings != self._last[0]:
            self._last = settings, _of_rows(sampling_info, owners())
        return drawn(logits, self._last[1], positions)


def draw_plainly(runner: Any, logits: Tensor, sampling_info: Any, positions: Tensor) -> Tensor:
    """A token from each row, by plain decoding's sampler."""
    info = sampling_info.copy_for_forward()
    info.sampling_mask_batch_indices = info.grammars = None  # the worker sees to both
    # The sampler turns logits into probabilities in place, and the worker reads them again.
    output = LogitsProcessorOutput(next_token_logits=logits if info.facts.all_greedy else logits.clone())
    return runner.sampling_pipeline.sampler(output, info, False, None, None, positions)


def _of_rows(sampling_info: Any, rows: Tensor) -> Any:
    info = sampling_info.copy_for_forward()
    for name in ("temperatures", "top_ps", "top_ks", "min_ps", "sampling_seeds"):
        if (values := getattr(info, name)) is not None:
            setattr(info, name, values[rows])
    info.sampling_mask_batch_indices = info.grammars = None  # the worker sees to both
    return info


@hook(f"{_SAMPLER}._sample_from_probs", "probs sampling_info positions simple_sampling_case")
def draw(
    original: Callable[..., Any], sampler: Any, probs: Tensor, info: Any, positions: Tensor, unfiltered: bool
) -> Any:
    """One filter in a batch makes SGLang key all its noise by rank. A request with none draws as it would alone."""
    tokens, capture = original(sampler, probs, info, positions, unfiltered)
    if unfiltered or not _has_seeds(info):
        return tokens, capture
    has_no_filter = (info.top_ks >= TOP_K_ALL) & (info.top_ps >= 1) & (info.min_ps <= 0)
    tokens = torch.where(has_no_filter, original(sampler, probs, info, positions, True)[0], tokens)
    return tokens, capture and capture._replace(selected_weight=None)
