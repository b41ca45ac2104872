"""A cost profile for a user's own target, worked out from its config at the priced clock's prices."""

from dataclasses import replace

from dspark_plugin.drafter import Checkpoint, dialect_of, engine_family, text_config
from dspark_plugin.priced import MACHINES, Machine, with_target
from dspark_plugin.scheduler.cost import CostModel, Curve, Profile
from dspark_plugin.support import InputError, read_object

_TOKENS = (1, 2, 4, 8, 16, 32, 48, 64, *(2**power for power in range(7, 17)))
_REQUESTS = tuple(2**power for power in range(13))
_KERNELS_OF_A_STEP, _KERNELS_OF_A_SLOT, _KERNELS_TO_TRIM, _KERNELS_FOR_TREES = 60, 6, 20, 120
"""Beside the layers': for sampling and bookkeeping, for the sequential head, and what a ragged step or a tree adds."""


def modelled_profile(target: str, gpu: str, gpus: int, *, context: int, block_size: int) -> Profile:
    config = text_config(read_object(path := Checkpoint(target).config_path()))
    if dialect_of(config) not in (None, "deepseek-v4") or engine_family(config):
        raise InputError(f"{target} is a drafter. Give the target's config")
    one = MACHINES[gpu]
    speeds = {name: gpus * getattr(one, name) for name in ("bytes_per_second", "flops_per_second", "memory_bytes")}
    try:
        machine = with_target(replace(one, **speeds), config, context)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    layers, head = machine.target, machine.vocab_size * machine.hidden_size
    tables = head * (1 if config.get("tie_word_embeddings") else 2)
    total, active = (
        layers.count * (layers.weights + count * layers.expert_weights)
        for count in (layers.experts, layers.active_experts)
    )
    origin = f"{(total + tables) / 1e9:.3g} billion weights of {8 * layers.bytes_per_weight:g} bits"
    origin += f", of which a token uses {(active + tables) / 1e9:.3g}" * (layers.experts > 1)
    origin += f", with a drafter of {machine.drafter.count} layers, on {f'{gpus} times ' * (gpus > 1)}{one.hardware}"
    if total * layers.bytes_per_weight + 2 * tables > machine.memory_bytes:
        origin += ", WHICH THEY DO NOT FIT: raise --gpus"
    return Profile.of(_costs(machine, block_size), origin=origin, modelled=True)


def _costs(machine: Machine, block_size: int) -> CostModel:
    target, drafter, head = machine.target, machine.drafter, machine.vocab_size * machine.hidden_size

    def verify(tokens: int) -> float:
        return machine.pass_seconds(target, rows=tokens, kv_tokens=0, pairs=0) + machine.product_seconds(tokens, head)

    def draft(requests: int) -> float:
        rows = requests * block_size
        slot = machine.product_seconds(requests, machine.vocab_size * machine.markov_rank)
        slots = block_size * (slot + _KERNELS_OF_A_SLOT * machine.kernel_seconds)
        upkeep = machine.product_seconds(
            rows, machine.taps * machine.hidden_size**2 + drafter.count * drafter.kv_weights
        )
        layers = machine.pass_seconds(drafter, rows=rows, kv_tokens=0, pairs=0)
        return layers + machine.product_seconds(rows, head) + slots + upkeep

    return CostModel(
        fixed_seconds=_KERNELS_OF_A_STEP * machine.kernel_seconds,
        verify=Curve(_TOKENS, tuple(map(verify, _TOKENS))),
        draft=Curve(_REQUESTS, tuple(map(draft, _REQUESTS))),
        kv_seconds_per_token=target.count * target.kv_bytes / machine.bytes_per_second,
        attention_seconds_per_pair=target.count * target.flops_per_pair / machine.flops_per_second,
        draft_kv_seconds_per_token=drafter.count * drafter.kv_bytes / machine.bytes_per_second,
        ragged_seconds=_KERNELS_TO_TRIM * machine.kernel_seconds,
        tree_seconds=_KERNELS_FOR_TREES * machine.kernel_seconds,
    )
