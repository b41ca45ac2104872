"""Keys that change what a drafter computes, and that only one engine's classes honour.

A test walks both engines' drafter classes, and fails on any key that is neither here nor read in `_dialects.py`.
"""

from collections.abc import Callable
from typing import Any

from dspark_plugin.support import InputError

ENGINE_KEYS: dict[str, dict[str, Any]] = {
    "vLLM": {"logit_scale": 1, "use_aux_hidden_state": True, "attn_logit_softcapping": 0},
    "SGLang": {
        **dict.fromkeys(("clip_attn_output", "clip_mlp_output", "conv_kernel_size", "selector_rank"), 0),
        **dict.fromkeys(("use_hc", "use_attn_output_gate", "use_final_hc_mixer", "mtp_t1_residual"), False),
        **dict.fromkeys(("attention_modes", "corrector", "layer_fusion", "zero_centered_gamma")),
        "output_multiplier": 1,
    },
}
"""By engine, each key with the value at which it changes nothing."""


class LeftToEngine(InputError):
    """A drafter that the plugin does not define, and that one engine can run."""

    def __init__(self, message: str, engine: str) -> None:
        super().__init__(message)
        self.engine = engine


def refuse_engine_keys(value_of: Callable[[str], Any], source: object) -> None:
    for engine, neutral_values in ENGINE_KEYS.items():
        for key, neutral in neutral_values.items():
            if (value := value_of(key)) not in (None, neutral, [], {}):
                raise LeftToEngine(f"{source} sets {key!r} to {value!r:.40}, which only {engine} computes", engine)
