"""A seeded request gets plain decoding's text, whatever was drafted and however its blocks were cut.

Plain decoding draws each token with noise that is keyed by the seed and the position. Rejection sampling has the same
law, but spends other noise. So for such a request every verified position is drawn as plain decoding would draw it,
and a draft is accepted only if it matches that token. That is also what rejection sampling comes to for a lookup,
whose law is all on one token. So a lookup's slots take the same path, and need no logits.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from vllm.v1.worker.gpu.sample import gumbel
from vllm.v1.worker.gpu.spec_decode import rejection_sampler

from dspark_plugin.runtime import Hook, hook, swapped
from dspark_plugin.runtime.device import copy_to_device, kernels
from vllm_ext._names import GPU, VERIFIER
from vllm_ext.launch import EXACT_REJECTION

RELIES_ON = (
    Hook(
        f"{GPU}.spec_decode.rejection_sampler:rejection_sample",
        "target_logits draft_logits_cache draft_sampled cu_num_logits pos idx_mapping expanded_idx_mapping "
        "expanded_local_pos temperature seed num_speculative_steps",
    ),
    Hook(
        f"{GPU}.sample.gumbel:gumbel_sample",
        "logits expanded_idx_mapping temperature seed pos apply_temperature is_drafting",
    ),
    Hook(f"{GPU}.sample.gumbel:_DRAFT_NOISE_SALT.__index__"),
    Hook(VERIFIER, "sampler watermark_key"),
    Hook(f"{GPU}.sample.sampler:Sampler", "sampling_states"),
    Hook(f"{GPU}.sample.states:SamplingStates", "seeds seeds_set temperature"),
)


class Matcher:
    """A step takes its three launches only if a request samples, and has a seed or may hold a lookup's block."""

    def __init__(self, states: Any, block_size: int) -> None:
        self._states = states
        self.drafter_slots = np.full(len(states.seeds_set), block_size, np.int32)
        self.may_hold_lookup = np.zeros_like(states.seeds_set)
        self.drawn_slots: Tensor | None = None
        """A worker that runs lookups puts its own in place of these three."""

    def is_needed(self, rows: NDArray[np.integer], has_draft_logits: bool) -> bool:
        """With no logits, rejection sampling already takes every draft's law to be on one token."""
        asks = self._states.seeds_set[rows] | (self.may_hold_lookup[rows] & has_draft_logits)
        return bool(self._states.temperature.np[rows][asks].any())

    def sample(self, reject: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[Tensor, Tensor]:
        """[requests, slots + 1] tokens, and how many of each request's count. Each path skips the other's requests."""
        logits, draft_logits, inputs, starts, positions, rows, row_of_token, _, temperatures, seeds = arguments[:10]
        launch, slots_with_a_law = kernels.for_device(logits.device), torch.empty_like(temperatures, dtype=torch.int32)
        copy_to_device(slots_with_a_law, self.drafter_slots * ~self._states.seeds_set)
        drawn_slots = slots_with_a_law.float() if self.drawn_slots is None else self.drawn_slots
        to_reject, to_match = torch.empty_like(inputs), torch.empty_like(temperatures)
        launch.hide_matched_drafts(
            inputs, starts, rows, temperatures, slots_with_a_law, drawn_slots, to_reject, to_match
        )
        tokens, counts = reject(logits, draft_logits, to_reject, *arguments[3:], **options)
        noise = {"apply_temperature": False, "is_drafting": False, "use_fp64": options["use_fp64"]}
        drawn = gumbel.gumbel_sample(logits, row_of_token, to_match, seeds, positions, **noise)
        launch.accept_matches(inputs, starts, rows, to_match, slots_with_a_law, drawn, tokens, counts)
        return tokens, counts


@hook(f"{VERIFIER}.__init__", "sampler spec_config")
def create_verifier(
    original: Callable[..., None], verifier: Any, sampler: Any, spec_config: Any, *rest: Any, **kwargs: Any
) -> None:
    original(verifier, sampler, spec_config, *rest, **kwargs)
    # A watermark has noise of its own, and the other rules accept what plain decoding would not draw.
    is_exact = spec_config.rejection_sample_method in EXACT_REJECTION and verifier.watermark_key is None
    launch = getattr(spec_config, "dspark_launch", None)
    verifier.dspark = Matcher(sampler.sampling_states, launch.block_size) if launch and is_exact else None


@hook(f"{VERIFIER}._verify", "logits draft_logits draft_sampled pos cu_num_logits idx_mapping idx_mapping_np")
def verify(original: Callable[..., Any], verifier: Any, *arguments: Any) -> Any:
    matcher, reject = verifier.dspark, rejection_sampler.rejection_sample
    if matcher is None or not matcher.is_needed(rows=arguments[6], has_draft_logits=arguments[1] is not None):
        return original(verifier, *arguments)
    with swapped(rejection_sampler, "rejection_sample", functools.partial(matcher.sample, reject)):
        return original(verifier, *arguments)


class SharedNoise:
    """Has a seeded request's drafts drawn with the target's noise, so that most of them match. No output depends on it.

    vLLM keeps the two apart by moving a draft's position and mixing its slot into the seed. These undo both.
    """

    def __init__(self, seeds: Tensor, block_size: int) -> None:
        """Make it before the drafter's graphs are captured, since they read `seeds_by_slot`."""
        self._table = seeds.new_zeros(block_size + 1, len(seeds))
        self.seeds_by_slot, self.position_salts = self._table[:-1], self._table[-1]
        self.is_allowed, self.is_in_use = True, False
        self._sent_seeds = b""

    def follow(self, states: Any, rows: NDArray[np.integer]) -> None:
        """Call before each draft pass. It copies to the device only when a request has joined."""
        seeded, seeds = states.seeds_set & self.is_allowed, states.seeds.np
        self.is_in_use = bool(seeded[rows].any())
        if (now := seeds.tobytes() + seeded.tobytes()) != self._sent_seeds:
            slots = np.arange(len(self.seeds_by_slot))[:, None]
            copy_to_device(
                self._table, np.vstack([seeds ^ seeded * (slots << 32), seeded * gumbel._DRAFT_NOISE_SALT.value])
            )
            self._sent_seeds = now
