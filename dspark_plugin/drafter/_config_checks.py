"""What the two configs tell, with no weights and no torch."""

from collections.abc import Iterator, Mapping
from typing import Any

from dspark_plugin.drafter._description import Description, size_misfits
from dspark_plugin.drafter._findings import Finding

Config = Mapping[str, Any]

OWN_TARGET = (
    "Use the target that it was trained for, or make a drafter for this one with `dspark train`, or serve with "
    "copies alone (method copy in vLLM, algorithm COPY in SGLang)"
)
_DEEP = 12  # layers
_ROPE_OF_ANY_LENGTH = ("default", "linear", "llama3", "ntk", "proportional")  # as vLLM judges


def text_config(config: Config) -> Config:
    """A multimodal model keeps its language model's keys one level down."""
    inner = config.get("text_config")
    return {**config, **inner} if isinstance(inner, Mapping) else config


def token_ids(config: Config, key: str) -> set[int]:
    stated = config.get(key)
    return {token for token in (stated if isinstance(stated, list) else [stated]) if type(token) is int}


def check_configs(
    description: Description, drafter: Config, target: Config, *, dtype: str | None, block_size: int | None
) -> Iterator[Finding]:
    """`target` is its text config, or empty. `dtype` and `block_size` are those to be served, if they are known."""
    for misfit in (misfits := size_misfits(description, target)).values():
        yield Finding("fault", "sizes", f"The drafter {misfit}", OWN_TARGET)
    layers = target["num_hidden_layers"] if type(target.get("num_hidden_layers")) is int else None
    if layers and not misfits and description.num_target_layers not in (None, layers):
        cause = f"The drafter is for a target of {description.num_target_layers} layers; this one has {layers}"
        yield Finding("fault", "sizes", cause, OWN_TARGET)
    yield from _taps(description, description.num_target_layers or layers)
    yield from _tokens(description, drafter, target)

    saved_in = drafter.get("dtype") or drafter.get("torch_dtype")
    served_in = str(dtype or target.get("dtype") or target.get("torch_dtype") or saved_in).removeprefix("torch.")
    if served_in == "float16":
        cause = "The drafter is to run in float16, where the target's hidden states can overflow it to NaN"
        yield Finding("warning", "dtype", cause, "Serve with --dtype bfloat16")
    if block_size and block_size > description.block_size:
        cause = (
            f"Blocks are to hold {block_size} speculative tokens, but the drafter was trained on "
            f"{description.block_size}. The rest are seldom accepted, and they can spoil the first ones"
        )
        fix = f"Draft {description.block_size}, unless the model's own recipe asks for more, as DeepSeek-V4's does"
        yield Finding("warning", "block size", cause, fix)


def check_length_limit(description: Description, target: Config) -> Iterator[Finding]:
    backbone, theirs = description.backbone, target.get("max_position_embeddings")
    if backbone and type(theirs) is int and (ours := backbone.max_position_embeddings) < theirs:
        fixed = backbone.rope_parameters.get("rope_type", "default") not in _ROPE_OF_ANY_LENGTH
        in_vllm = "serves nothing longer than the drafter allows" if fixed else "raises the drafter's limit to match"
        cause = (
            f"The drafter's 'max_position_embeddings' is {ours} and the target's {theirs}. vLLM {in_vllm}. SGLang does "
            f"not start unless --context-length is at most {ours}, or SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN is 1"
        )
        fix = f"Set it to {theirs} in the drafter's config.json, and check acceptance on long text with --context"
        yield Finding("warning", "length limit", cause, fix)


def _taps(description: Description, layers: int | None) -> Iterator[Finding]:
    taps = list(description.target_layer_ids)
    as_trained = "Set 'target_layer_ids' to the list that it was trained with, counting from 0"
    if taps != sorted(set(taps)):
        cause = f"The taps {taps} do not rise, but the engines hand over each layer once, and in order"
        yield Finding("fault", "taps", cause, as_trained)
    if -1 in taps:
        cause = f"The taps {taps} hold -1, which is the target's embedding and not its last layer. SGLang refuses it"
        yield Finding("warning", "taps", cause, "If a layer was meant, give its number from 0")
    if layers and layers - 1 in taps and description.dialect != "deepseek-v4":
        cause = (
            f"The taps {taps} hold the target's last layer, which Transformers gives after the final norm and "
            "the engines before it. A drafter that was trained on the one fails on the other"
        )
        fix = f"{as_trained}. If this is that list, use a drafter that taps no layer after {layers - 2}"
        # speculators takes its features from an engine.
        yield Finding("warning" if description.dialect == "speculators" else "fault", "taps", cause, fix)
    if layers and layers >= _DEEP and max(taps) < layers // 4:
        cause = f"The taps {taps} are all in the first quarter of {layers} layers; trainers spread them to the end"
        yield Finding("warning", "taps", cause, as_trained)


def _tokens(description: Description, drafter: Config, target: Config) -> Iterator[Finding]:
    ours, theirs = token_ids(drafter, "eos_token_id"), token_ids(target, "eos_token_id")
    if ours and theirs and not ours & theirs:
        cause = (
            f"The drafter's 'eos_token_id' is {sorted(ours)} and the target's {sorted(theirs)}, "
            "so it was trained with another tokenizer, or for another variant such as the base model"
        )
        yield Finding("warning", "tokenizer", cause, OWN_TARGET)
    if description.mask_token_id in (theirs or ours):
        cause = f"The mask token {description.mask_token_id} is also the token that ends a text"
        yield Finding("warning", "mask token", cause, "Set 'mask_token_id' to the one that it was trained with")


def other_rope_keys(description: Description, target: Config) -> dict[str, float]:
    """Other likely values of its RoPE keys. Trainers take the target's, or turn whole heads, and exports lose that."""
    rope = target.get("rope_parameters")
    theirs = {**target, **(rope if isinstance(rope, Mapping) else {})}
    ours = {"partial_rotary_factor": 1, **(description.backbone.rope_parameters if description.backbone else {})}
    likely: dict[str, Any] = {"rope_theta": theirs.get("rope_theta"), "partial_rotary_factor": 1}
    if ours["partial_rotary_factor"] == 1:
        likely["partial_rotary_factor"] = theirs.get("partial_rotary_factor")
    return {
        key: value for key, value in likely.items() if type(value) in (int, float) and ours.get(key, value) != value
    }
