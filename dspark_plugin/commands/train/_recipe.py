"""What a run is: the user's choices, and the drafter that follows from them and from the target."""

from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict

from dspark_plugin.support import InputError

_PUBLISHED_WIDTH = 2048  # from here up, a target gets the published drafter


class Recipe(BaseModel):
    """All that decides the result. None is derived from the target, or taken from `init`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    target: str
    target_revision: str | None = None
    lora: str | None = None
    prompts: str
    """A digest of them."""
    init: str | None = None
    steps: int | None = None
    minutes: float | None = None
    seed: int = 0

    block_size: int | None = None
    head: Literal["vanilla", "gated", "rnn", "none"] | None = None
    markov_rank: int | None = None
    layers: int | None = None
    taps: list[int] | None = None
    draft_vocab_size: int | None = None
    pad_vocab: bool | None = None
    """Save a reduced vocabulary as a full one, in which the Markov head's last column holds the other tokens down."""

    logged_answers: bool | None = None
    temperature: float = 0.7
    max_new_tokens: int = 256
    answers_per_prompt: int = 4
    batch_size: int = 8
    """Answers in a step, over all processes."""
    anchors: int = 128
    """In each answer, at most."""
    learning_rate: float | None = None

    @property
    def shape_flags(self) -> list[str]:
        shape = ("block_size", "head", "markov_rank", "layers", "taps", "draft_vocab_size", "pad_vocab")
        return [flag(name) for name in shape if getattr(self, name) is not None]


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def drafter_config(recipe: Recipe, target: Any, mask_token_id: int) -> dict[str, Any]:
    """In DeepSpec's format, for a target's text config. Qwen3's layers suit any target, and both engines have them."""
    width, layers = target.hidden_size, target.num_hidden_layers
    large, head = width >= _PUBLISHED_WIDTH, recipe.head or "vanilla"
    if head == "none" and recipe.markov_rank:
        raise InputError("--markov-rank has no effect with --head none: leave one of them out")
    if (recipe.draft_vocab_size or 0) >= target.vocab_size:
        raise InputError(f"--draft-vocab-size must be under the target's {target.vocab_size}, or left out")
    rank = 0 if head == "none" else recipe.markov_rank or (256 if large else 64)
    if recipe.pad_vocab:
        if head != "vanilla" or rank < 2 or not recipe.draft_vocab_size:
            raise InputError("--pad-vocab needs --draft-vocab-size, and a vanilla head of rank 2 or more")
        rank -= 1  # the column is added when the drafter is saved
    depth, uniform = recipe.layers or (5 if large else 2), target.to_dict()
    config = {
        "architectures": ["Qwen3DSparkModel"],
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "block_size": recipe.block_size or 7,
        "target_layer_ids": _taps(recipe.taps, layers, 5 if large else 3),
        "num_target_layers": layers,
        "mask_token_id": mask_token_id,
        "markov_rank": rank,
        **({"markov_head_type": head} if rank else {}),
        "enable_confidence_head": True,
        "confidence_head_with_markov": bool(rank),
        "num_anchors": recipe.anchors,
        "vocab_size": target.vocab_size,
        **({"draft_vocab_size": recipe.draft_vocab_size} if recipe.draft_vocab_size else {}),
        "hidden_size": width,
        "intermediate_size": (3 if large else 2) * width,
        "num_hidden_layers": depth,
        "layer_types": ["full_attention"] * depth,
        **_attention_shape(uniform, width, getattr(target, "num_attention_heads", None)),
        "hidden_act": "silu",
        "attention_bias": False,
        "rms_norm_eps": uniform.get("rms_norm_eps") or 1e-6,
        "rope_parameters": {"rope_type": "default", "rope_theta": _rope_theta(uniform)},
        "max_position_embeddings": uniform.get("max_position_embeddings") or 32768,
        "sliding_window": None,
        "use_sliding_window": False,
        "tie_word_embeddings": False,
    }
    return config | {key: uniform.get(key) for key in ("bos_token_id", "eos_token_id")}


def _attention_shape(target: dict[str, Any], width: int, heads: int | None) -> dict[str, int]:
    """The target's own, unless its attention is latent. Those heads would give a drafter a huge KV cache."""
    if heads and not (target.get("kv_lora_rank") or target.get("q_lora_rank")):
        kv_heads, size = target.get("num_key_value_heads") or heads, target.get("head_dim") or width // heads
    else:
        size = 128 if width >= _PUBLISHED_WIDTH else 64
        heads = 2 ** max(width // size, 1).bit_length() // 2  # a power of two, which any number of ranks can share
        kv_heads = min(heads, 8)
    return {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": size}


def _rope_theta(target: dict[str, Any]) -> float:
    rope = target.get("rope_parameters") or {}
    return float((rope.get("full_attention") or rope).get("rope_theta") or 1e6)


def _taps(given: list[int] | None, layers: int, count: int) -> list[int]:
    """By default they end evenly spaced stretches of the target, the last just short of its last layer."""
    if given is None:
        count = min(count, layers - 1)
        given = sorted({round(tap) for tap in (np.arange(1, count + 1) * (layers - 1) / count - 1).tolist()})
    if not given or given != sorted(set(given)) or given[0] < 0 or given[-1] >= layers - 1:
        raise InputError(
            f"--taps {given} must rise, from 0 to at most {layers - 2}. SGLang refuses -1, the embedding; and the last "
            "layer's states come after the final norm in training, but before it in the engines"
        )
    return given


def mask_token(tokenizer: Any, vocab_size: int, stop_tokens: set[int]) -> int:
    """One that no text holds: a spare row of the embedding, or an added token that the chat template does not use."""
    if len(tokenizer) < vocab_size:
        return len(tokenizer)
    if tokenizer.mask_token_id is not None:
        return tokenizer.mask_token_id
    named, template = stop_tokens | {tokenizer.bos_token_id, tokenizer.pad_token_id}, str(tokenizer.chat_template)
    added = tokenizer.added_tokens_decoder.items()
    spare = [token for token, text in added if token not in named and str(text) not in template]
    return max(spare, default=vocab_size - 1)
