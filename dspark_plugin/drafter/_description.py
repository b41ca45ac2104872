"""One typed description of a drafter, whichever dialect its config was written in."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

Dialect = Literal["deepspec", "specforge", "speculators", "deepseek-v4"]
Head = Literal["vanilla", "gated", "rnn", "none"]


class Backbone(BaseModel):
    """The decoder layers. For Gemma 4, the geometry is that of the target's global attention."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    family: Literal["qwen3", "gemma4"]
    num_hidden_layers: PositiveInt
    intermediate_size: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt
    hidden_act: str
    rms_norm_eps: PositiveFloat
    attention_bias: bool
    max_position_embeddings: PositiveInt
    rope_parameters: dict[str, Any]
    windows: tuple[PositiveInt | None, ...]
    """For each layer, its sliding window; None for full attention."""
    causal: tuple[bool, ...]
    """For each layer, whether a slot is blind to the later slots of its block."""
    window_from_anchor: bool = False
    """The window reaches back from the anchor for the whole block, not from each slot."""
    is_neox_style: bool = True
    """RoPE turns each head's two halves. If not, it is interleaved, and turns neighbouring pairs."""
    value_scale: PositiveFloat = 1.0
    """Attention's values are multiplied by it."""
    attention_sinks: bool = False
    """Each head has a learned logit that takes part of its attention, and adds no value."""
    zero_centred_norms: bool = False
    """The checkpoint holds each norm's weight less one, as Gemma's do."""
    attention_k_eq_v: bool = False
    final_logit_softcapping: PositiveFloat | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(self.windows) != self.num_hidden_layers:
            raise ValueError(
                f"'layer_types' lists {len(self.windows)} layers, but 'num_hidden_layers' is {self.num_hidden_layers}"
            )
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("'num_attention_heads' is not a multiple of 'num_key_value_heads'")
        return self


class TrainedFor(BaseModel):
    """The target, as `dspark train` records it."""

    model_config = ConfigDict(frozen=True)

    name: str
    weights: str | None = None
    """Their fingerprint, if they were in safetensors."""


class Description(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    dialect: Dialect
    block_size: PositiveInt
    """Drafts in a block (γ), in either layout."""
    sample_from_anchor: bool
    """True: the anchor and γ − 1 masks all predict. False: the anchor is followed by γ masks, which do."""
    target_layer_ids: tuple[int, ...] = Field(min_length=1)
    """In DeepSpec's numbering: i is the output of the target's layer i, and -1 its embedding."""
    mask_token_id: NonNegativeInt
    head: Head
    markov_rank: NonNegativeInt
    enable_confidence_head: bool
    confidence_head_with_markov: bool
    hidden_size: PositiveInt
    target_hidden_size: PositiveInt
    vocab_size: PositiveInt
    draft_vocab_size: PositiveInt
    num_target_layers: PositiveInt | None
    trained_length: PositiveInt | None = None
    """The context within which nearly all of its training lay, where the checkpoint says."""
    trained_for: TrainedFor | None = None
    has_mask_file: bool = False
    """The mask's vector is in a file of its own, and not the embedding's row."""
    backbone: Backbone | None
    """None for DeepSeek-V4, whose MoE layers only the engines define."""

    @property
    def head_reads_anchor(self) -> bool:
        """speculators runs a recurrent head over the anchor's own row, even where that row predicts nothing."""
        return self.dialect == "speculators" and self.head == "rnn" and not self.sample_from_anchor

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.mask_token_id >= self.vocab_size:
            raise ValueError(f"'mask_token_id' is {self.mask_token_id}, outside a 'vocab_size' of {self.vocab_size}")
        if self.draft_vocab_size > self.vocab_size:
            raise ValueError(
                f"'draft_vocab_size' is {self.draft_vocab_size}, above a 'vocab_size' of {self.vocab_size}"
            )
        if self.confidence_head_with_markov and not self.markov_rank:
            raise ValueError("'confidence_head_with_markov' is true, but 'markov_rank' is 0; one of them is wrong")
        if min(self.target_layer_ids) < -1:
            raise ValueError(f"'target_layer_ids' {list(self.target_layer_ids)} go below -1, the embedding")
        if self.num_target_layers and max(self.target_layer_ids) >= self.num_target_layers:
            raise ValueError(
                f"'target_layer_ids' {list(self.target_layer_ids)} count from 0, "
                f"but 'num_target_layers' is {self.num_target_layers}"
            )
        return self


def size_misfits(description: Description, target: Mapping[str, Any]) -> dict[str, str]:
    """How a drafter cannot be for the target with this text config, by the target's key. Each follows a name."""
    ours = {"hidden_size": description.target_hidden_size, "vocab_size": description.vocab_size}
    misfits = {
        key: f"is for a target with a {what} of {ours[key]}; this one's is {target[key]}"
        for key, what in (("hidden_size", "hidden size"), ("vocab_size", "vocabulary size"))
        if target.get(key) not in (None, ours[key])
    }
    if isinstance(layers := target.get("num_hidden_layers"), int) and max(description.target_layer_ids) >= layers:
        misfits["num_hidden_layers"] = f"taps layers {list(description.target_layer_ids)}, but the target has {layers}"
    return misfits
