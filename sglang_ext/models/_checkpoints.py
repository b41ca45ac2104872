"""Putting a drafter's config, in any dialect, into the keys that SGLang's DSpark classes read."""

import logging
from collections.abc import Callable
from typing import Any

from sglang.srt.environ import envs
from transformers import PretrainedConfig, Qwen3Config

from dspark_plugin.drafter import (
    Checkpoint,
    Description,
    WindowOption,
    added_window,
    attention_keys,
    backbone_keys,
    describe_for,
    window_keys,
    with_window,
)
from dspark_plugin.runtime import hook
from dspark_plugin.scheduler import Options
from sglang_ext._flags import in_flags
from sglang_ext.models._selector import as_dspark, is_dflash2

logger = logging.getLogger(__name__)

# SGLang insists on a sequential head. One of zeros adds nothing, and this is the least rank that its kernels take.
_ZERO_HEAD_RANK = 16
_served: dict[str, tuple[int | None, WindowOption]] = {}
"""The drafters that DSpark launches have named, each with the verify window that was typed and its `draft_window`."""


def serve_drafter_of(args: Any) -> None:
    typed = {name: value for name, value in vars(args).get("_dspark_typed", {}).items() if name == "draft_window"}
    with in_flags():
        window = Options.parse(typed).draft_window
    _served[str(args.speculative_draft_model_path)] = args.speculative_num_draft_tokens, window


def description_in(config: Any) -> Description | None:
    """With the window that it is served with."""
    text = getattr(config, "dspark_plugin_description", None)
    return Description.model_validate_json(text) if text else None


@hook("sglang.srt.hf_transformers.config:HfModelConfigParser.parse", "model trust_remote_code revision")
def parse_config(original: Callable[..., Any], parser: Any, model: Any, *rest: Any, **kwargs: Any) -> Any:
    raw = PretrainedConfig.get_config_dict(model, revision=kwargs.get("revision"))[0] if str(model) in _served else {}
    if is_dflash2(raw):
        as_dspark(config := original(parser, model, *rest, **kwargs), model)
        return config
    description = describe_for(
        "SGLang", Checkpoint(str(model), kwargs.get("revision")).settled(raw), model, logger.warning
    )
    verify_window, draft_window = _served.get(str(model), (None, "off"))
    with in_flags():
        window = added_window(description, draft_window)
    if not description:
        return original(parser, model, *rest, **kwargs)
    backbone = description.backbone
    assert backbone is not None
    if backbone.family == "gemma4":
        from sglang_ext.models._gemma4 import gemma4_config

        config = gemma4_config(description, raw, model)
    elif description.dialect == "speculators":
        layers = raw.get("transformer_layer_config") or raw
        kept = {key: value for key, value in layers.items() if key not in ("model_type", "auto_map")}
        config = Qwen3Config(**kept | {key: raw[key] for key in ("quantization_config", "dtype") if key in raw})
    else:
        config = original(parser, model, *rest, **kwargs)
    keys = _flat_keys(description) | (window_keys(description, window) | {"swa_window_size": window} if window else {})
    if raw.get("block_size") == (verify_window or 0) - 1:  # a window typed to suit stock's reading
        keys["block_size"] = raw["block_size"]
    for nested in ("dflash_config", "dspark_config"):
        if isinstance(stated := getattr(config, nested, None), dict):
            stated |= {key: value for key, value in keys.items() if key in stated}
    if nested_keys := attention_keys(description):
        keys["dflash_config"] = (getattr(config, "dflash_config", None) or {}) | nested_keys
    keys["dspark_plugin_checkpoint"] = [str(model), kwargs.get("revision")]
    config.update(keys | {"dspark_plugin_description": with_window(description, window).model_dump_json()})
    if description.dialect == "speculators" or config.architectures == ["DFlashDraftModel"]:
        config.architectures = ["Qwen3DSparkModel"]
    if any(backbone.windows) and not any(backbone.causal):  # by default SGLang makes a sliding layer causal
        config.is_causal = False
    return config


def _flat_keys(description: Description) -> dict[str, Any]:
    same = ("block_size", "sample_from_anchor", "mask_token_id", "confidence_head_with_markov")
    return (
        {key: getattr(description, key) for key in same}
        | backbone_keys(description)
        | {
            "target_layer_ids": list(description.target_layer_ids),
            "markov_rank": description.markov_rank or _ZERO_HEAD_RANK,
            "markov_head_type": description.head if description.markov_rank else "vanilla",
            # The estimator cannot score a greedy draft. A head of zeros leaves each position's rate to the calibration.
            "enable_confidence_head": description.enable_confidence_head or envs.SGLANG_DSPARK_USE_GREEDY_DRAFT.get(),
        }
    )
