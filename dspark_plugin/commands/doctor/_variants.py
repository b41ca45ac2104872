"""The usual mistakes in a config, each as the description that would be right if it had been made."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dspark_plugin.commands.doctor._acceptance import measure
from dspark_plugin.decoding import Target
from dspark_plugin.drafter import Description, other_rope_keys
from dspark_plugin.drafter.model import Drafter

AS_GIVEN, OTHER_LAYOUT, OTHER_ROPE = "as given", "the other layout", "the other RoPE style"
_ADDED_FROM_EACH_END = 8
_SCREENED_TEXTS, _SCREENED_TOKENS = 2, 32


def variants_of(description: Description, target: Any) -> dict[str, Description]:
    """`target` is its text config in Transformers."""
    layers = target.num_hidden_layers
    own, count = np.array(description.target_layer_ids), len(description.target_layer_ids)
    spreads = np.linspace(1, layers - 3, count), np.arange(1, count + 1) * (layers - 1) / count - 1
    flipped = description.model_copy(update={"sample_from_anchor": not description.sample_from_anchor})
    variants = {AS_GIVEN: description, OTHER_LAYOUT: flipped}
    if (backbone := description.backbone) and backbone.family == "qwen3":
        turned = backbone.model_copy(update={"is_neox_style": not backbone.is_neox_style})
        variants[OTHER_ROPE] = description.model_copy(update={"backbone": turned})
        for key, value in other_rope_keys(description, target.to_dict()).items():
            changed = backbone.model_copy(update={"rope_parameters": backbone.rope_parameters | {key: value}})
            variants[f"{key} {value:.10g}"] = description.model_copy(update={"backbone": changed})
    for taps in (np.round(each).astype(int).tolist() for each in (own - 1, own + 1, *spreads)):
        if taps != own.tolist() and taps == sorted(set(taps)) and taps[0] >= -1 and taps[-1] < layers - 1:
            variants[f"taps {taps}"] = description.model_copy(update={"target_layer_ids": tuple(taps)})
    return variants


def other_mask(
    target: Target, drafter: Drafter, texts: Sequence[tuple[list[int], list[int]]]
) -> dict[str, Description]:
    """Of the tokens that trainers take for a mask, the one that does best on a little of the text."""
    own = drafter.description
    tokens = [token for token in _masks(target.tokenizer, own.vocab_size) if token != own.mask_token_id]
    variants = {f"mask token {token}": own.model_copy(update={"mask_token_id": token}) for token in tokens}
    longest = sorted(texts, key=lambda text: -len(text[1]))[:_SCREENED_TEXTS]
    measured = measure(target, drafter, [(prompt, answer[:_SCREENED_TOKENS]) for prompt, answer in longest], variants)
    return {name: variants[name] for name in sorted(measured, key=lambda name: -measured[name].accepted.sum())[:1]}


def _masks(tokenizer: Any, vocab_size: int) -> list[int]:
    """A token that is named for it, the first or last row that no token has, or a reserved one."""
    added = sorted(tokenizer.get_added_vocab().items(), key=lambda item: item[1])
    named = [token for text, token in added if "mask" in text.lower()][:_ADDED_FROM_EACH_END]
    ends = [token for _, token in added[:_ADDED_FROM_EACH_END] + added[-_ADDED_FROM_EACH_END:]]
    likely = [*named, len(tokenizer), vocab_size - 1, tokenizer.pad_token_id, tokenizer.unk_token_id, *ends]
    return [token for token in dict.fromkeys(likely) if token is not None and token < vocab_size]
