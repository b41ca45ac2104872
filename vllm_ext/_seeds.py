"""A seeded request gets plain decoding's text, whatever was drafted and however its blocks were cut.

Plain decoding draws each token with noise that is keyed by the seed and the position. Rejection sampling has the same
law, but spends other noise. So for such a request every verified position is drawn as plain decoding would draw it,
and a draft is accepted only if it is that token.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.sample import gumbel
from vllm.v1.worker.gpu.spec_decode import rejection_sampler

from dspark_plugin.runtime import swapped
from vllm_ext._launch import EXACT_REJECTION


def create_sampler(
    original: Callable[..., None], verifier: Any, sampler: Any, spec_config: Any, *rest: Any, **kwargs: Any
) -> None:
    original(verifier, sampler, spec_config, *rest, **kwargs)
    # A watermark has noise of its own, and the other rules accept what plain decoding would not draw.
    exact = spec_config.rejection_sample_method in EXACT_REJECTION and verifier.watermark_key is None
    verifier.dspark_keeps_seeds = exact and hasattr(spec_config, "dspark_launch")


def verify(original: Callable[..., Any], verifier: Any, *arguments: Any) -> Any:
    idx_mapping_np = arguments[6]
    states = verifier.sampler.sampling_states
    if not (verifier.dspark_keeps_seeds and states.any_explicit_seed(idx_mapping_np)):
        return original(verifier, *arguments)
    seeded = async_tensor_h2d(states.seeds_set[idx_mapping_np], device=arguments[0].device)
    by_seed = functools.partial(_sample, rejection_sampler.rejection_sample, seeded)
    with swapped(rejection_sampler, "rejection_sample", by_seed):
        return original(verifier, *arguments)


def _sample(
    reject: Callable[..., tuple[Tensor, Tensor]], seeded: Tensor, *arguments: Any, **options: Any
) -> tuple[Tensor, Tensor]:
    """[requests, block_size + 1] tokens, and how many of each request's count."""
    logits, _, inputs, starts, positions, _, states, _, temperatures, seeds = arguments[:10]
    tokens, counts = reject(*arguments, **options)
    noise = {"apply_temperature": False, "is_drafting": False, "use_fp64": options["use_fp64"]}
    drawn = gumbel.gumbel_sample(logits, states, temperatures, seeds, positions, **noise)
    rows = starts[:-1, None] + torch.arange(tokens.shape[1], device=starts.device)
    verified, rows = rows < starts[1:, None], rows.clamp_(max=len(drawn) - 1)
    # Each row's input is the draft for the row before it.
    accepted = ((drawn[rows[:, :-1]] == inputs[rows[:, 1:]]) & verified[:, 1:]).cumprod(dim=1).sum(dim=1)
    return torch.where(seeded[:, None], drawn[rows], tokens), torch.where(seeded, accepted + 1, counts).to(counts.dtype)


def note_seeds(
    original: Callable[..., None], speculator: Any, input_batch: Any, num_sampled: Any, num_rejected: Any, sampler: Any
) -> None:
    original(speculator, input_batch, num_sampled, num_rejected, sampler)
    if (seeded := getattr(speculator, "dspark_seeded", None)) is not None:
        async_tensor_h2d(sampler.sampling_states.seeds_set.astype("int64"), out=seeded)


def draft_slot(
    original: Callable[..., Tensor],
    speculator: Any,
    logits: Tensor,
    idx_map: Tensor,
    sample_pos: Tensor,
    step: int,
    *rest: Any,
) -> Tensor:
    """A sampled draft that shares the target's noise is mostly the target's token. No output depends on this.

    vLLM keeps the two apart by moving a draft's position and mixing its slot into the seed. Both are undone here.
    """
    if (seeded := getattr(speculator, "dspark_seeded", None)) is None:
        return original(speculator, logits, idx_map, sample_pos, step, *rest)
    positions = sample_pos - seeded[idx_map] * gumbel._DRAFT_NOISE_SALT.value
    with swapped(speculator, "seeds", speculator.seeds ^ seeded * (step << 32)):
        return original(speculator, logits, idx_map, positions, step, *rest)


def share_noise(speculator: Any) -> None:
    """Before the drafter's graphs are captured, since they read this buffer."""
    exact = speculator.speculative_config.rejection_sample_method in EXACT_REJECTION
    if exact and speculator.draft_logits is not None and speculator.draft_watermarker is None:
        speculator.dspark_seeded = torch.zeros_like(speculator.seeds)
