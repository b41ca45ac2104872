"""The memory that a longer window costs a target with recurrent layers. An engine keeps a state for each slot."""

from collections.abc import Mapping
from typing import Any

_SPARE_SHARE = 1 / 16
"""Of a device's memory, what the slots past the block may take. It would otherwise hold more requests."""
_BYTES_PER_NUMBER = 4


def block_for_copies(has_room: bool) -> int:
    """The slots of a step that is not wide, in a launch with no drafter. `has_room` is for a whole copy's states.

    Attention kernels treat up to eight tokens of a request alike.
    """
    return 7 if has_room else 3


def has_room_for_states(target: Mapping[str, Any], *, states: int, device_bytes: float) -> bool:
    """Whether so many more `states` fit, over all requests. `target` is a text config, whose family may be unknown."""
    if "linear_num_value_heads" in target:  # gated delta-net
        numbers = target["linear_num_value_heads"] * target["linear_key_head_dim"] * target["linear_value_head_dim"]
    elif "mamba_num_heads" in target and "ssm_state_size" in target:  # Mamba-2
        numbers = target["mamba_num_heads"] * target["mamba_head_dim"] * target["ssm_state_size"]
    else:
        return False
    kinds = target.get("layer_types") or target.get("layers_block_type") or target.get("hybrid_override_pattern")
    recurrent = sum(kind in ("linear_attention", "mamba", "M") for kind in kinds or ())
    layers = recurrent or target["num_hidden_layers"]
    return bool(states * layers * numbers * _BYTES_PER_NUMBER <= _SPARE_SHARE * device_bytes)
