"""What a checkpoint's tensors say of the keys that its config leaves out."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

Shapes = Mapping[str, Sequence[int]]

_NESTED = ("dflash_config", "dspark_config", "transformer_layer_config")
HEAD_TENSORS = {"gated": "markov_head.gate_proj.weight", "rnn": "markov_head.joint_proj.weight"}
_HEAD_KEYS = ("markov_rank", "markov_head_type", "enable_confidence_head", "confidence_head_with_markov")


def with_omitted_keys(config: Mapping[str, Any], shapes: Callable[[bool], Shapes]) -> dict[str, Any]:
    """`shapes` is told whether the weights are worth fetching for this. A key that is stated is never changed."""
    places = [config, *(config[name] for name in _NESTED if isinstance(config.get(name), Mapping))]
    stated = {key: value for place in places for key, value in place.items() if value is not None}
    found = shapes(not stated.keys() >= {*_HEAD_KEYS})
    matrices = {name.removeprefix("model."): shape for name, shape in found.items() if all(shape) and len(shape) < 3}
    return {**config, **{key: value for key, value in _settled(matrices, stated) if key not in stated}}


def _settled(shapes: Shapes, stated: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    if table := shapes.get("markov_head.markov_w1.weight"):
        yield "markov_rank", table[-1]
        yield "markov_head_type", next((head for head, name in HEAD_TENSORS.items() if name in shapes), "vanilla")
    if confidence := shapes.get("confidence_head.proj.weight"):
        yield "enable_confidence_head", True
        yield "confidence_head_with_markov", bool(table) and confidence[-1] != stated.get("hidden_size")
    if (kept := shapes.get("d2t")) and kept[0] != stated.get("vocab_size"):
        yield "draft_vocab_size", kept[0]
    if "layers.0.self_attn.q_proj.bias" in shapes:
        yield "attention_bias", True
    head, keys = shapes.get("layers.0.self_attn.k_norm.weight"), shapes.get("layers.0.self_attn.k_proj.weight")
    if head and keys and "gemma" not in str(stated.get("architectures")).lower():
        yield "head_dim", head[0]
        yield "num_key_value_heads", keys[0] // head[0]
