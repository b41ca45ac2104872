"""The drafter's decoder layers: Qwen3's or Gemma 4's, with the target's context injected as keys and values.

Norms, MLPs and rotary embeddings are Transformers' own. Tensor names are DeepSpec's.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Qwen3Config
from transformers.models.gemma4.modeling_gemma4 import Gemma4RMSNorm
from transformers.models.phi3.modeling_phi3 import Phi3RotaryEmbedding, apply_rotary_pos_emb
from transformers.models.qwen3.modeling_qwen3 import Qwen3MLP, Qwen3RMSNorm

from dspark_plugin.drafter._description import Backbone

KeysValues = tuple[Tensor, Tensor]  # each [batch, kv_heads, positions, head_dim]
Rotation = tuple[Tensor, Tensor]  # cos and sin, each [batch, positions, the part of a head that turns]


def _config(backbone: Backbone, hidden_size: int) -> Any:
    """Gemma 4's MLP and rotary embedding are Qwen3's with other settings."""
    return Qwen3Config(
        hidden_size=hidden_size,
        intermediate_size=backbone.intermediate_size,
        hidden_act=backbone.hidden_act,
        num_attention_heads=backbone.num_attention_heads,
        num_key_value_heads=backbone.num_key_value_heads,
        head_dim=backbone.head_dim,
        max_position_embeddings=backbone.max_position_embeddings,
        rope_parameters=dict(backbone.rope_parameters),
    )


def rotary_embedding(backbone: Backbone, hidden_size: int) -> nn.Module:
    """Phi-3's is Qwen3's, except that it may turn only a part of each head."""
    return Phi3RotaryEmbedding(_config(backbone, hidden_size))


def norm(backbone: Backbone, size: int) -> nn.Module:
    return (Gemma4RMSNorm if backbone.family == "gemma4" else Qwen3RMSNorm)(size, eps=backbone.rms_norm_eps)


def decoder_layer(backbone: Backbone, hidden_size: int) -> "Qwen3Layer":
    return (Gemma4Layer if backbone.family == "gemma4" else Qwen3Layer)(backbone, hidden_size)


class Attention(nn.Module):
    def __init__(self, backbone: Backbone, hidden_size: int) -> None:
        super().__init__()
        gemma, size, bias = backbone.family == "gemma4", backbone.head_dim, backbone.attention_bias
        self._head_dim, self._scale = size, 1.0 if gemma else size**-0.5
        self.interleaved = not backbone.is_neox_style
        self.q_proj = nn.Linear(hidden_size, backbone.num_attention_heads * size, bias=bias)
        self.k_proj = nn.Linear(hidden_size, backbone.num_key_value_heads * size, bias=bias)
        self.v_proj = None if backbone.attention_k_eq_v else nn.Linear(hidden_size, self.k_proj.out_features, bias=bias)
        self.o_proj = nn.Linear(self.q_proj.out_features, hidden_size, bias=bias)
        self.q_norm, self.k_norm = norm(backbone, size), norm(backbone, size)
        self.v_norm = Gemma4RMSNorm(size, eps=backbone.rms_norm_eps, with_scale=False) if gemma else nn.Identity()
        self._value_scale = backbone.value_scale
        self.attention_sink_bias = (
            nn.Parameter(torch.zeros(backbone.num_attention_heads)) if backbone.attention_sinks else None
        )

    def keys_values(self, states: Tensor, rotation: Rotation) -> KeysValues:
        """The same projections serve the context and the block."""
        keys = self._heads(self.k_proj(states))
        values = keys if self.v_proj is None else self._heads(self.v_proj(states))
        return self._rotate(self.k_norm(keys), rotation), self.v_norm(values)

    def forward(self, states: Tensor, rotation: Rotation, context: KeysValues, visible: Tensor) -> Tensor:
        """`visible` is [batch, 1, block rows, context positions + block rows]."""
        queries = self._rotate(self.q_norm(self._heads(self.q_proj(states))), rotation)
        keys, values = (
            torch.cat(pair, dim=2) for pair in zip(context, self.keys_values(states, rotation), strict=True)
        )
        if (
            sinks := self.attention_sink_bias
        ) is not None:  # one more key and value of zeros, with a bias for each head
            keys, values = (F.pad(each, (0, 0, 0, 1)) for each in (keys, values))
            biases = torch.where(visible, 0.0, -torch.inf).expand(-1, len(sinks), -1, -1)
            visible = torch.cat([biases, sinks[:, None, None].expand(*biases.shape[:3], 1)], dim=-1).to(queries.dtype)
        mixed = F.scaled_dot_product_attention(queries, keys, values, visible, scale=self._scale, enable_gqa=True)
        mixed = mixed if self._value_scale == 1 else mixed * self._value_scale
        return self.o_proj(mixed.transpose(1, 2).flatten(2))

    def _heads(self, projected: Tensor) -> Tensor:
        return projected.unflatten(-1, (-1, self._head_dim)).transpose(1, 2)

    def _rotate(self, heads: Tensor, rotation: Rotation) -> Tensor:
        if self.interleaved:  # queries and keys are reordered alike, which leaves their products as they were
            turned = rotation[0].shape[-1]
            heads = torch.cat([heads[..., :turned:2], heads[..., 1:turned:2], heads[..., turned:]], dim=-1)
        return apply_rotary_pos_emb(heads, heads[:, :0], *rotation)[0]


class Qwen3Layer(nn.Module):
    def __init__(self, backbone: Backbone, hidden_size: int) -> None:
        super().__init__()
        self.self_attn = Attention(backbone, hidden_size)
        self.mlp = Qwen3MLP(_config(backbone, hidden_size))
        self.input_layernorm = norm(backbone, hidden_size)
        self.post_attention_layernorm = norm(backbone, hidden_size)

    def forward(self, states: Tensor, rotation: Rotation, context: KeysValues, visible: Tensor) -> Tensor:
        states = states + self.self_attn(self.input_layernorm(states), rotation, context, visible)
        return states + self.mlp(self.post_attention_layernorm(states))


class Gemma4Layer(Qwen3Layer):
    layer_scalar: Tensor

    def __init__(self, backbone: Backbone, hidden_size: int) -> None:
        super().__init__(backbone, hidden_size)
        self.pre_feedforward_layernorm = norm(backbone, hidden_size)
        self.post_feedforward_layernorm = norm(backbone, hidden_size)
        self.register_buffer("layer_scalar", torch.ones(1))

    def forward(self, states: Tensor, rotation: Rotation, context: KeysValues, visible: Tensor) -> Tensor:
        attended = self.self_attn(self.input_layernorm(states), rotation, context, visible)
        states = states + self.post_attention_layernorm(attended)
        states = states + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(states)))
        return states * self.layer_scalar
