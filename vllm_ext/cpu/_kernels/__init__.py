"""Torch versions of the Triton kernels that run on every step.

Interpreted, those kernels cost more than a small model's forward pass. A torch version takes its original's
parameters by name and gives the same results, random draws included. It returns `NotImplemented` for
a case that it leaves to the original.
"""

import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

from dspark_plugin.cpu import kernel_with_result
from vllm_ext.cpu._kernels import _batch, _blocks, _drafting, _lookup, _sampling

_RUNNER = "vllm.v1.worker.gpu."

TORCH_KERNELS: dict[str, Callable[..., Any]] = {
    "input_batch:prepare_prefill_inputs": _batch.prepare_prefill_inputs,
    "input_batch:prepare_pos_seq_lens": _batch.prepare_pos_seq_lens,
    "input_batch:combine_sampled_and_draft_tokens": _batch.combine_sampled_and_draft_tokens,
    "input_batch:expand_idx_mapping": _batch.expand_idx_mapping,
    "input_batch:get_num_sampled_and_rejected": _batch.get_num_sampled_and_rejected,
    "input_batch:post_update": _batch.post_update,
    "block_table:BlockTables.gather_block_tables": _blocks.gather_block_tables,
    "block_table:BlockTables.compute_slot_mappings": _blocks.compute_slot_mappings,
    "buffer_utils:StagedWriteTensor.apply_write": _blocks.apply_write,
    "buffer_utils:FusedStagedWriter.apply": _blocks.apply_writes,
    "sample.gumbel:apply_temperature": _sampling.apply_temperature,
    "sample.gumbel:gumbel_sample": _sampling.gumbel_sample,
    "sample.greedy_argmax:greedy_argmax": _sampling.greedy_argmax,
    "spec_decode.rejection_sampler:gather_draft_sampled": _sampling.gather_draft_sampled,
    "spec_decode.rejection_sampler_utils:rejection_sample": _sampling.rejection_sample,
    "spec_decode.dflash.speculator:prepare_dflash_inputs": _drafting.prepare_dflash_inputs,
    "spec_decode.adaptive_verification:assign_draft_token_budget": _drafting.assign_draft_token_budget,
    "spec_decode.ngram.speculator:NgramGPUSpeculator.propose": _lookup.ngram,
    "spec_decode.suffix.speculator:SuffixSpeculator.propose": _lookup.suffixes,
}


class Switch:
    """Stands in for one function of the engine, and calls it or its torch version."""

    def __init__(self, original: Callable[..., Any], in_torch: Callable[..., Any]) -> None:
        self.original, self.in_torch, self.on = original, in_torch, False
        self.parameters = tuple(inspect.signature(original).parameters)

    @property
    def fits(self) -> bool:
        """A release that adds a parameter may have changed the kernel, and keeps its own."""
        own = inspect.signature(self.in_torch).parameters
        return "more" in own or set(self.parameters) <= set(own)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        if self.on:
            result = self.in_torch(**dict(zip(self.parameters, args, strict=False)), **kwargs)
            if result is not NotImplemented:
                return result
        return self.original(*args, **kwargs)


def use_torch_kernels(on: bool) -> None:
    for switch in switches().values():
        switch.on = on and switch.fits


@functools.cache
def switches() -> dict[str, Switch]:
    """Put a switch in front of each function, once."""
    return {name: _install(_RUNNER + name, in_torch) for name, in_torch in TORCH_KERNELS.items()}


def _install(target: str, in_torch: Callable[..., Any]) -> Switch:
    switch = Switch(pkgutil.resolve_name(target), in_torch)

    @kernel_with_result
    @functools.wraps(switch.original)
    def switched(*args: Any, **kwargs: Any) -> Any:
        return switch.call(*args, **kwargs)

    owner, _, name = target.replace(":", ".").rpartition(".")
    importers = [module for path, module in list(sys.modules.items()) if path.startswith("vllm.")]
    for holder in (pkgutil.resolve_name(owner), *importers):
        if vars(holder).get(name) is switch.original:
            setattr(holder, name, switched)
    return switch
