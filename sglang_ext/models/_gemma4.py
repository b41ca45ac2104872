"""The Gemma 4 drafter, which SGLang lacks: its Qwen3 drafter with the parts that differ put in.

The embedding is the target's, which scales its own output.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from sglang.srt.layers.activation import GeluAndMul
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.layers.rotary_embedding import get_rope
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead
from sglang.srt.models.dflash import DFlashAttention, DFlashDecoderLayer, DFlashDraftModel
from sglang.srt.models.dspark import DSparkDraftModel
from torch import Tensor, nn
from transformers import Qwen3Config

from dspark_plugin.drafter import Description
from dspark_plugin.runtime import Hook
from dspark_plugin.support import InputError
from sglang_ext._paths import DRAFTER

RELIES_ON = (
    Hook(DRAFTER, "_build_fused_kv_write_bundle _stacked_ctx_kv_params lm_head markov_head"),
    Hook("sglang.srt.layers.vocab_parallel_embedding:VocabParallelEmbedding", "quant_method tp_size shard_indices"),
    Hook("sglang.srt.models.dflash:DFlashAttention", "kv_proj_only apply_k_norm qkv_proj save_kv_cache"),
    Hook("sglang.srt.models.dflash:DFlashDecoderLayer.forward", "positions hidden_states forward_batch residual"),
)

_ACTIVATIONS = {"gelu_pytorch_tanh": "tanh", "gelu": "none"}
_SAME_KEYS = (
    "num_hidden_layers",
    "intermediate_size",
    "num_attention_heads",
    "rms_norm_eps",
    "max_position_embeddings",
)


def gemma4_config(description: Description, raw: dict[str, Any], source: object) -> Any:
    """Qwen3's, so that SGLang sizes one KV pool for layers that are all of global attention."""
    from sglang.srt.models.registry import ModelRegistry  # it imports every model, so only a launch that needs it does

    backbone = description.backbone
    assert backbone is not None
    if raw.get("quantization_config") or backbone.hidden_act not in _ACTIVATIONS or any(backbone.windows):
        raise InputError(f"{source} is a Gemma 4 drafter that is quantised, slides or lacks GELU. Serve it with vLLM")
    ModelRegistry.models[PluginGemma4Drafter.__name__] = PluginGemma4Drafter
    return Qwen3Config(
        architectures=[PluginGemma4Drafter.__name__],
        hidden_size=description.hidden_size,
        vocab_size=description.vocab_size,
        **{key: getattr(backbone, key) for key in (*_SAME_KEYS, "num_key_value_heads", "head_dim", "attention_bias")},
        **{key: raw[key] for key in ("dtype", "torch_dtype", "num_target_layers") if key in raw},
    )


def _backbone(config: Any) -> Any:
    return Description.model_validate_json(config.dspark_plugin_description).backbone


class _Attention(DFlashAttention):
    def __init__(self, config: Any, **given: Any) -> None:
        super().__init__(config, **given)
        rope = _backbone(config).rope_parameters
        self.rotary_emb = get_rope(
            self.head_dim,
            rotary_dim=self.head_dim,
            max_position=config.max_position_embeddings,
            base=rope["rope_theta"],
            rope_scaling=dict(rope),
            partial_rotary_factor=rope.get("partial_rotary_factor", 1.0),
        )
        self.scaling = self.attn.scaling = 1.0

    def forward(self, positions: Tensor, hidden_states: Tensor, forward_batch: Any) -> Tensor:
        queries, keys, values = self.qkv_proj(hidden_states)[0].split([self.q_size, self.kv_size, self.kv_size], -1)
        queries = self.q_norm(queries.reshape(-1, self.head_dim)).view_as(queries)
        queries, keys = self.rotary_emb(positions, queries, self.apply_k_norm(keys))
        mixed = self.attn(queries, keys, self._normed(values), forward_batch, save_kv_cache=self.save_kv_cache)
        return self.o_proj(mixed)[0]

    def kv_proj_only(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = super().kv_proj_only(hidden_states)
        return keys, self._normed(values)

    def _normed(self, values: Tensor) -> Tensor:
        heads = values.unflatten(-1, (-1, self.head_dim)).float()
        return nn.functional.rms_norm(heads, (self.head_dim,), eps=self.k_norm.variance_epsilon).flatten(-2).to(values)


class _Layer(DFlashDecoderLayer):
    attention_cls = _Attention

    def __init__(self, config: Any, **given: Any) -> None:
        super().__init__(config, **given)
        self.mlp.act_fn = GeluAndMul(_ACTIVATIONS[_backbone(config).hidden_act])
        self.pre_feedforward_layernorm = RMSNorm(config.hidden_size, eps=config.rms_norm_eps)
        self.post_feedforward_layernorm = RMSNorm(config.hidden_size, eps=config.rms_norm_eps)
        self.layer_scalar = nn.Parameter(torch.ones(1), requires_grad=False)

    def forward(self, positions: Tensor, states: Tensor, forward_batch: Any, *_: Any) -> tuple[Tensor, None, None]:
        if states.numel():
            attended = self.self_attn(positions, self.input_layernorm(states), forward_batch)
            states = states + self.post_attention_layernorm(attended)
            states = states + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(states)))
        return states * self.layer_scalar, None, None


class PluginGemma4Drafter(DSparkDraftModel):
    decoder_layer_cls = _Layer
    supports_fused_context_kv = False

    def __init__(self, config: Any, quant_config: Any = None, prefix: str = "") -> None:
        super().__init__(config, quant_config, prefix)
        self._backbone = _backbone(config)

    def _build_fused_kv_write_bundle(self, pool: Any) -> None:
        """Neither of SGLang's short cuts to the context's keys and values has a norm on the values."""

    def _stacked_ctx_kv_params(self) -> None:
        return None

    def attach_shared_modules(self, *, embed_tokens: Any, lm_head: Any) -> None:
        tied = isinstance(lm_head, nn.Embedding)
        super().attach_shared_modules(embed_tokens=embed_tokens, lm_head=_split(lm_head.weight) if tied else lm_head)

    def compute_base_logits(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        (logits, features), cap = super().compute_base_logits(hidden), self._backbone.final_logit_softcapping
        return logits if cap is None else logits.where(logits.isneginf(), torch.tanh(logits / cap) * cap), features

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        super().load_weights(tensors := dict(weights).items())
        if self._backbone.attention_k_eq_v:
            DFlashDraftModel.load_weights(self, _as_values(tensors))


def _split(whole: Tensor) -> Any:
    """Each rank holds all of a tied head, and the drafter expects its own rows. Unless padded, they are a view."""
    with torch.device("meta"):
        head = ParallelLMHead(*whole.shape)
    rows = whole.data[head.shard_indices.org_vocab_start_index : head.shard_indices.org_vocab_end_index]
    padding = len(head.weight) - len(rows)
    head.weight = nn.Parameter(nn.functional.pad(rows, (0, 0, 0, padding)) if padding else rows, requires_grad=False)
    return head


def _as_values(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    return ((name.replace(".k_proj.", ".v_proj."), tensor) for name, tensor in tensors if ".k_proj." in name)
