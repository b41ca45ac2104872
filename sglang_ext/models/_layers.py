"""What SGLang's DSpark classes leave out of a drafter's layers: the scale of values, the mask's file, and updates."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from dspark_plugin.drafter import Checkpoint, Description
from dspark_plugin.runtime import Hook
from sglang_ext._paths import DRAFTER

RELIES_ON = (
    Hook("sglang.srt.models.dflash:DFlashAttention", "v_scale qkv_proj q_size kv_size"),
    Hook("sglang.srt.models.dflash:DFlashAttention.apply_attention_output", "attn_output hidden_states"),
    Hook(DRAFTER, "_stacked_ctx_kv_cache _stacked_ctx_kv_params _fused_kv_write_cache _fused_k_norm_weights"),
)


def scale_values(drafter: Any, description: Description) -> None:
    """SGLang scales a block's values, and not those that it makes for the context. Scaling the output covers both."""
    assert description.backbone is not None
    if (scale := description.backbone.value_scale) != 1:
        for layer in drafter.layers:
            layer.self_attn.v_scale = None
            layer.self_attn.apply_attention_output = lambda output, hidden_states: output * scale


def refill_copies(drafter: Any) -> None:
    """SGLang stacks the weights for the context's keys and values once. Graphs hold those, so they change in place."""
    if stacked := getattr(drafter, "_stacked_ctx_kv_cache", None):
        drafter._stacked_ctx_kv_cache = False
        fresh, drafter._stacked_ctx_kv_cache = drafter._stacked_ctx_kv_params(), stacked
        for name in ("weight", "bias", "k_norm_weight"):
            if fresh[name] is not None:
                stacked[name].data.copy_(fresh[name])
    if bundle := drafter._fused_kv_write_cache and drafter._fused_kv_write_cache[1]:
        attentions = [layer.self_attn for layer in drafter.layers]
        weights = [each.qkv_proj.weight[each.q_size :][: 2 * each.kv_size] for each in attentions]
        inspect.getclosurevars(bundle.project).nonlocals["w_all"].data.copy_(torch.cat(weights))
        bundle.k_norm_weights.data.copy_(torch.stack(drafter._fused_k_norm_weights()))


class _MaskedEmbedding(nn.Module):
    """Stock DFLASH writes the mask's vector into the target's own table, which changes the target."""

    vector: Tensor

    def __init__(self, table: Any, token: int, vector: Tensor) -> None:
        super().__init__()
        self.table, self._token = table, token
        self.register_buffer("vector", vector.to(table.weight.device), persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        rows = self.table(ids)
        return self.vector.to(rows.dtype).where(ids[..., None] == self._token, rows)


def use_mask_file(drafter: Any) -> None:
    """Call once the drafter has the target's embedding."""
    if described := getattr(drafter.config, "dspark_plugin_description", None):
        description = Description.model_validate_json(described)
        if description.has_mask_file:
            vector = Checkpoint(*drafter.config.dspark_plugin_checkpoint).mask_vector(description)
            drafter.embed_tokens = _MaskedEmbedding(drafter.embed_tokens, description.mask_token_id, vector)
