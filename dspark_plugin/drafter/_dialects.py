"""From the config of each trainer to one description.

| Dialect | Its keys | Taps | `block_size` counts |
|---|---|---|---|
| DeepSpec | flat | from 0 | drafts |
| SpecForge | under `dflash_config` | from 0 | drafts; in plain DFlash, the anchor too |
| Model Optimizer | as SpecForge's, with other names for some | from 0 | drafts |
| speculators | layers under `transformer_layer_config` | from 1 | the anchor too, unless it predicts |
| DeepSeek-V4 | `dspark_*`, in the target's config | from 0 | drafts |
"""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from dspark_plugin.drafter._description import Description, Dialect
from dspark_plugin.drafter._engine_keys import refuse_engine_keys
from dspark_plugin.drafter._families import architecture_of, engine_family, other_method, own_head
from dspark_plugin.drafter._tensor_keys import ALIASES, places_in
from dspark_plugin.support import InputError, describe

Config = Mapping[str, Any]

_DEEPSPEC_ARCHITECTURES = {"Qwen3DSparkModel", "Gemma4DSparkModel"}
_SPECFORGE_ARCHITECTURES = {"DSparkDraftModel", "DFlashDraftModel"}
_REQUIRED: Any = object()
_MOST_LAYERS = 4096


class _Keys:
    """The places where a dialect may state a key. Where several do, they must agree."""

    def __init__(self, config: Config, *nested: str) -> None:
        self._places = {"": config}
        for name in nested:
            if not isinstance(place := config.get(name) or {}, Mapping):
                raise InputError(f"{name!r} must be an object")
            self._places[f"{name}."] = place

    def __call__(self, key: str, default: Any = _REQUIRED) -> Any:
        stated = [
            (prefix + name, place[name])
            for prefix, place in self._places.items()
            for name in (key, *ALIASES.get(key, ()))
            if place.get(name) is not None
        ]
        for name, value in stated:
            if isinstance(value, list) and len(value) > _MOST_LAYERS:  # each list in a config is of layers
                raise InputError(f"{name!r} lists {len(value):,} values, where at most {_MOST_LAYERS:,} make sense")
        for name, value in stated[1:]:
            if value != stated[0][1]:
                raise InputError(
                    f"{stated[0][0]!r} is {stated[0][1]!r:.60}, but {name!r} is {value!r:.60}; remove the wrong one"
                )
        if not stated and default is _REQUIRED:
            raise InputError(f"{key!r} is missing")
        return stated[0][1] if stated else default

    def typed(self, kind: Any, key: str, default: Any = _REQUIRED) -> Any:
        """For a value that is computed with before the description validates it."""
        value = self(key, default)
        if value is not default and type(value) is not kind:
            raise InputError(f"{key!r} is {value!r:.60}, where a value of type {kind.__name__} is needed")
        return value


def dialect_of(config: Config) -> Dialect | None:
    """None for a config that is not of a drafter known here."""
    architecture = architecture_of(config)
    # The first test must come first: speculators and SpecForge use the same architecture names.
    if "speculators_config" in config or "speculators_model_type" in config:
        known = config.get("speculators_model_type") in ("dspark", "dflash") and "Omni" not in architecture
        return "speculators" if known else None
    if str(model_type := config.get("model_type")).startswith("deepseek"):
        return "deepseek-v4" if model_type == "deepseek_v4" and "dspark_block_size" in config else None
    if architecture in _DEEPSPEC_ARCHITECTURES | _SPECFORGE_ARCHITECTURES:
        nested = "dflash_config" in config or "dspark_config" in config
        return "specforge" if nested or architecture == "DFlashDraftModel" else "deepspec"
    return None


def describe_config(config: Config, source: object) -> Description:
    """`source` names the config in errors."""
    if (dialect := dialect_of(config)) is None:
        if family := engine_family(config):
            raise InputError(f"{source} {family}. Serve it, and measure it with `dspark bench`")
        if kind := other_method(config) or own_head(config):
            raise InputError(f"{source} {kind}")
        raise InputError(
            f"{source} is not a DSpark or DFlash drafter in DeepSpec's, SpecForge's, speculators' or DeepSeek-V4's "
            f"format (its 'architectures' are {config.get('architectures')!r:.80}). Is it the target?"
        )
    read = {"speculators": _speculators, "deepseek-v4": _deepseek_v4}.get(dialect, _flat_or_nested)
    if dialect != "deepseek-v4":
        for place in places_in(config):
            refuse_engine_keys(place.get, source)
    try:
        return Description.model_validate({"dialect": dialect, **read(config)})
    except ValidationError as error:
        raise InputError(f"{source}: {describe(error, ())}") from None
    except InputError as error:
        raise InputError(f"{source}: {error}") from None


def backbone_keys(description: Description) -> dict[str, Any]:
    """Those that a config may have left to its tensors or spelt otherwise, as both engines read them."""
    if (backbone := description.backbone) is None or backbone.family != "qwen3":
        return {}
    keys = {key: getattr(backbone, key) for key in ("head_dim", "num_key_value_heads", "attention_bias")}
    reduced = description.draft_vocab_size < description.vocab_size
    keys |= {"draft_vocab_size": description.draft_vocab_size} if reduced else {}
    if (share := backbone.rope_parameters.get("partial_rotary_factor")) is not None:
        keys |= {"rope_parameters": dict(backbone.rope_parameters), "partial_rotary_factor": share}
    keys["use_gemma_norm"] = False  # the one is added to the norms' weights as they are loaded
    return keys | dict.fromkeys(("is_neox_style", "rope_is_neox_style"), backbone.is_neox_style)


def attention_keys(description: Description) -> dict[str, Any]:
    """Those that both engines read only under `dflash_config`, wherever the checkpoint states them."""
    assert description.backbone is not None
    scale, sinks = description.backbone.value_scale, description.backbone.attention_sinks
    return ({"attention_value_scale": scale} if scale != 1 else {}) | ({"attention_sink_bias": True} if sinks else {})


def _flat_or_nested(config: Config) -> dict[str, Any]:
    keys = _Keys(config, "dflash_config", "dspark_config", "eagle_config")
    for key, known in (("projector_type", "dspark"), ("attention_mode", "gqa")):
        if str(keys(key, known)).lower() != known:
            raise InputError(f"{key!r} is {keys(key)!r}; only {known!r} is supported")
    dflash = config["architectures"][0] == "DFlashDraftModel" and not keys("projector_type", None)
    from_anchor = keys("sample_from_anchor", not dflash)
    return {
        "block_size": keys.typed(int, "block_size") - (dflash and not from_anchor),
        "sample_from_anchor": from_anchor,
        "target_layer_ids": _taps(keys),
        **_heads_and_sizes(keys),
        "backbone": _backbone(keys, "gemma4" if config["architectures"][0].startswith("Gemma4") else "qwen3"),
    }


def _speculators(config: Config) -> dict[str, Any]:
    keys = _Keys(config, "transformer_layer_config")
    positions, proposed = keys.typed(int, "block_size"), _proposed_tokens(keys)
    # Releases from before the key existed drafted from the masks alone, and so proposed a token fewer.
    from_anchor = keys("sample_from_anchor", proposed == positions)
    if not from_anchor and proposed == positions:
        raise InputError(
            f"'sample_from_anchor' is false, so a 'block_size' of {positions} drafts {positions - 1} tokens, "
            f"but 'speculative_tokens' is {proposed}; one of them is wrong"
        )
    return {
        "block_size": positions - (not from_anchor),
        "sample_from_anchor": from_anchor,
        "target_layer_ids": _taps(keys),
        **_heads_and_sizes(keys),
        "backbone": _backbone(keys, "qwen3") | {"window_from_anchor": True},
    }


def _proposed_tokens(keys: _Keys) -> Any:
    try:
        return keys("speculators_config", {})["proposal_methods"][0]["speculative_tokens"]
    except (LookupError, TypeError):
        return None


def _deepseek_v4(config: Config) -> dict[str, Any]:
    prefixed = {key.removeprefix("dspark_"): value for key, value in config.items() if key.startswith("dspark_")}
    keys = _Keys({"enable_confidence_head": True, "confidence_head_with_markov": True, **config, **prefixed})
    return {
        "block_size": keys("dspark_block_size"),
        "sample_from_anchor": keys("sample_from_anchor", True),
        "target_layer_ids": keys("dspark_target_layer_ids"),
        **_heads_and_sizes(keys),
        "num_target_layers": keys("num_hidden_layers"),
        "backbone": None,
    }


def _taps(keys: _Keys) -> list[int]:
    from_zero = keys.typed(list, "target_layer_ids", None)
    if (from_one := keys.typed(list, "aux_hidden_state_layer_ids", None)) is None:
        return keys("target_layer_ids")
    if not all(type(layer) is int for layer in from_one):
        raise InputError(f"'aux_hidden_state_layer_ids' is {from_one!r:.60}, where whole numbers are needed")
    taps = [layer - 1 for layer in from_one]
    if from_zero not in (None, taps):
        raise InputError(
            f"'target_layer_ids' {from_zero} contradicts 'aux_hidden_state_layer_ids' {from_one}, which counts from "
            f"one higher. Set 'target_layer_ids' to {taps}, or remove it"
        )
    return taps


def _heads_and_sizes(keys: _Keys) -> dict[str, Any]:
    rank, confidence = keys("markov_rank", 0), keys("enable_confidence_head", False)
    head = str(keys("markov_head_type", "vanilla")).lower()
    if rank and head not in ("vanilla", "gated", "rnn"):
        raise InputError(f"'markov_head_type' is {head!r}; with a 'markov_rank' it must be vanilla, gated or rnn")
    return {
        "mask_token_id": keys("mask_token_id"),
        "head": head if rank else "none",
        "markov_rank": rank,
        "enable_confidence_head": confidence,
        "confidence_head_with_markov": confidence and keys("confidence_head_with_markov", False),
        "hidden_size": keys("hidden_size"),
        "target_hidden_size": keys("target_hidden_size", keys("hidden_size")),
        "vocab_size": keys("vocab_size"),
        "draft_vocab_size": keys("draft_vocab_size", keys("vocab_size")),
        "num_target_layers": keys("num_target_layers", None),
        "trained_length": keys("trained_length", None),
        "trained_for": keys("trained_for", None),
        "has_mask_file": keys("has_mask_file", False),
    }


def _backbone(keys: _Keys, family: str) -> dict[str, Any]:
    heads = keys.typed(int, "num_attention_heads")
    head_dim = keys.typed(int, "head_dim", keys.typed(int, "hidden_size") // max(heads, 1))
    backbone = {
        "family": family,
        "num_hidden_layers": keys("num_hidden_layers"),
        "intermediate_size": keys("intermediate_size"),
        "num_attention_heads": heads,
        "num_key_value_heads": keys("num_key_value_heads", heads),
        "head_dim": head_dim,
        "hidden_act": keys("hidden_act", "silu"),
        "rms_norm_eps": keys("rms_norm_eps", 1e-6),
        "attention_bias": keys("attention_bias", False),
        "max_position_embeddings": keys("max_position_embeddings", 32768),
        "rope_parameters": _rope(keys, head_dim),
        "is_neox_style": keys("is_neox_style", True),
        "value_scale": keys("attention_value_scale", 1.0),
        "attention_sinks": keys("attention_sink_bias", False),
        "zero_centred_norms": keys("use_gemma_norm", False),
        **_attention(keys),
    }
    if family == "gemma4":
        for key, neutral in (("attention_value_scale", 1), ("attention_sink_bias", False), ("use_gemma_norm", False)):
            if keys(key, neutral) != neutral:
                raise InputError(f"{key!r} is set, which no engine computes in Gemma 4's layers; remove it")
        shared = keys("attention_k_eq_v", False)
        # Newer Transformers writes the global geometry per layer.
        layer: Any = next(iter(keys.typed(dict, "per_layer_config", {}).values()), {})
        layer = layer if isinstance(layer, dict) else {}
        kv_heads = layer.get("num_key_value_heads", backbone["num_key_value_heads"])
        backbone |= {
            "head_dim": keys("global_head_dim", layer.get("head_dim", 512)),
            "num_key_value_heads": keys("num_global_key_value_heads", kv_heads) if shared else kv_heads,
            "hidden_act": keys("hidden_activation", "gelu_pytorch_tanh"),
            "attention_k_eq_v": shared,
            "final_logit_softcapping": keys("final_logit_softcapping", None),
        }
    return backbone


def _rope(keys: _Keys, head_dim: int) -> dict[str, Any]:
    rope = keys.typed(dict, "rope_parameters", None) or keys.typed(dict, "rope_scaling", {})
    if isinstance(rope.get("full_attention"), dict):  # by layer type, perhaps among stray flat keys
        return rope["full_attention"]
    flat = {key: value for key, value in rope.items() if value is not None}
    theta = _Keys({"rope_theta": keys("rope_theta", None), "rope_parameters": flat}, "rope_parameters")
    # As in both engines, a stated width wins over a share, and the share among the RoPE keys over one beside them.
    share = flat.pop("partial_rotary_factor", None) or keys("partial_rotary_factor", 1)
    if type(width := flat.pop("rope_dim", None)) is int:
        share = width / max(head_dim, 1)
    if type(share) not in (int, float) or not 0 < share <= 1:
        raise InputError(f"'partial_rotary_factor' or 'rope_dim' gives a share of {share!r:.20}, outside 0 to 1")
    flat |= {"partial_rotary_factor": share} if share < 1 else {}
    return {"rope_type": flat.pop("type", "default"), **flat, "rope_theta": theta("rope_theta", 10000.0)}


def _attention(keys: _Keys) -> dict[str, Any]:
    """A sliding layer is causal within the block, and a full one is not, unless the config says otherwise."""
    kinds = keys.typed(list, "layer_types", None) or ["full_attention"] * min(
        keys.typed(int, "num_hidden_layers"), _MOST_LAYERS
    )
    kinds = [str(kind).lower() for kind in kinds]
    if unknown := [kind for kind in kinds if kind not in ("full_attention", "sliding_attention")]:
        raise InputError(
            f"'layer_types' holds {unknown[0]!r:.60}; only full_attention and sliding_attention are supported"
        )
    sliding = [kind == "sliding_attention" for kind in kinds]
    stated = keys("is_causal", None)
    causal = [
        slides and not keys("sliding_window_non_causal", False) if stated is None else stated for slides in sliding
    ]
    if keys("use_swa", False) and not any(sliding):
        sliding = [True] * len(kinds)
    window = (keys("swa_window_size", None) or keys("sliding_window")) if any(sliding) else None
    return {"windows": [window if slides else None for slides in sliding], "causal": causal}
