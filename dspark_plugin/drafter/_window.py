"""Limiting a drafter to recent context. Far past the lengths that it was trained on, it then drafts better."""

from typing import Literal

from dspark_plugin.drafter._description import Description
from dspark_plugin.support import InputError

WindowOption = Literal["auto", "off"] | int


def added_window(description: Description | None, option: WindowOption) -> int | None:
    """The window that all of the drafter's layers get. With None they stay as the checkpoint has them.

    `auto` takes the trained length where the checkpoint states it. That changes no draft within that length.
    """
    backbone = description and description.backbone
    if option == "off":
        return None
    if option == "auto":
        plain = description and backbone and backbone.family == "qwen3" and not any(backbone.windows + backbone.causal)
        return description.trained_length if description and plain else None
    if not backbone or backbone.family != "qwen3":
        raise InputError("'draft_window' cannot be set for this family of drafters: leave it out")
    if len({*backbone.causal}) > 1:
        raise InputError("'draft_window' cannot be set for a drafter with both causal and other layers: leave it out")
    return option


def with_window(description: Description, window: int | None) -> Description:
    if window is None or (backbone := description.backbone) is None:
        return description
    windows = (window,) * backbone.num_hidden_layers
    return description.model_copy(update={"backbone": backbone.model_copy(update={"windows": windows})})


def window_keys(description: Description, window: int) -> dict[str, object]:
    """What both engines read it from, in a config."""
    assert description.backbone is not None
    return {
        "layer_types": ["sliding_attention"] * description.backbone.num_hidden_layers,
        "use_sliding_window": True,
        "sliding_window": window,
        "is_causal": description.backbone.causal[0],
    }


def length_limit(description: Description | None) -> tuple[int, str] | None:
    """The context past which this drafter is untrained, and what to tell an operator whose request gets there."""
    if description is None or (backbone := description.backbone) is None:
        return None
    length = description.trained_length or backbone.max_position_embeddings
    passed = f"A request's context has passed {length:,} tokens, the length that the drafter was trained for."
    if all(backbone.windows):
        return length, f"{passed} It drafts from the last {backbone.windows[0]:,} tokens. Output is unaffected."
    advice = "`dspark eval --context N --draft-window off,W` shows whether option draft_window would help"
    return length, f"{passed} Output is unaffected, but fewer drafts may be accepted. {advice}."
